"""Speed yardstick: Algorithm 2 on the paper's pendulum in NumPy + Numba, every derivative written out.

Usage: python numba_algorithm2.py [TRIALS] [HORIZON]. Needs numba and scipy. Prints one JSON line.
Run it with OPENBLAS_NUM_THREADS=1: NumPy's and SciPy's thread pools otherwise fight, and it is 6 times slower.
"""

import json
import sys
import time

import numpy as np
from numba import njit
from scipy.linalg import solve_triangular

TRIALS = int(sys.argv[1]) if len(sys.argv) > 1 else 500
T = int(sys.argv[2]) if len(sys.argv) > 2 else 10_000
DT, NOISE, NOVELTY = 1e-3, 1e-5, 1e-10
PRECISION = np.array([1e-4, 10, 1e-4])
Q, QF, R = np.array([10.0, 1]), np.array([10.0, 100]), 1e-3
X_REF = np.zeros((T + 1, 2))
X_REF[T // 2 :, 0] = np.pi / 6
U_REF = 9.81 * np.sin(X_REF[:-1, 0])


@njit
def experiment(u):
    """States, and the residuals that the nominal model leaves."""
    x, y = np.zeros((len(u) + 1, 2)), np.zeros((len(u), 2))
    for t in range(len(u)):
        angle, rate = x[t]
        y[t, 1] = -DT * (37.5 * rate + 30 * rate**3)
        x[t + 1] = angle + DT * rate, rate + DT * (u[t] - 9.81 * np.sin(angle) - 0.5 * rate) + y[t, 1]
    return x, y


@njit
def descent(x, slope, a, b, costate):
    p, q = costate
    direction = np.empty(len(b))
    for t in range(len(b) - 1, -1, -1):
        s = slope[t]
        direction[t] = -s[0, 2] * p - (DT + s[1, 2]) * q - b[t]
        p, q = (
            (1 + s[0, 0]) * p + (s[1, 0] - DT * 9.81 * np.cos(x[t, 0])) * q + a[t, 0],
            (DT + s[0, 1]) * p + (1 - 0.5 * DT + s[1, 1]) * q + a[t, 1],
        )
    return direction


def kernel(a, b):
    a, b = a * PRECISION**0.5, b * PRECISION**0.5
    return np.exp(a @ b.T - 0.5 * (a * a).sum(1)[:, None] - 0.5 * (b * b).sum(1))


rng, u, times = np.random.default_rng(0), np.zeros(T), []
basis, chol, gram, moment = np.zeros((1, 3)), np.eye(1), np.zeros((1, 1)), np.zeros((1, 2))
for k in range(1, TRIALS + 1):
    start = time.perf_counter()
    x, y = experiment(u)
    y += NOISE * rng.standard_normal((T, 2))
    ran, z, error = time.perf_counter(), np.c_[x[:-1], u], x - X_REF
    cost = (error[:-1] ** 2 @ Q).sum() + error[-1] ** 2 @ QF + R * ((u - U_REF) ** 2).sum()
    K = kernel(basis, z)
    F = solve_triangular(chol, K, lower=True, check_finite=False)
    novelty = 1 - (F * F).sum(0)
    while novelty[i := novelty.argmax()] > NOVELTY:
        row, pivot = kernel(z[i][None], z)[0], novelty[i] ** 0.5
        f = (row - F[:, i] @ F) / pivot
        chol = np.vstack([np.pad(chol, ((0, 0), (0, 1))), np.r_[F[:, i], pivot]])
        basis, K, F, novelty = np.vstack([basis, z[i]]), np.vstack([K, row]), np.vstack([F, f]), novelty - f * f
        gram, moment = np.pad(gram, (0, 1)), np.pad(moment, ((0, 1), (0, 0)))
    gram, moment = gram + F @ F.T, moment + F @ y
    alpha = solve_triangular(chol.T, np.linalg.solve(gram + NOISE**2 * np.eye(len(basis)), moment))
    lifted = (alpha[:, :, None] * basis[:, None]).reshape(-1, 6)
    slope = ((K.T @ lifted).reshape(T, 2, 3) - (K.T @ alpha)[:, :, None] * z[:, None]) * PRECISION
    u = u + 0.1 / k**0.009 * descent(x, slope, 2 * Q * error[:-1], 2 * R * (u - U_REF), 2 * QF * error[-1])
    times.append((ran - start, time.perf_counter() - ran))
experiment_s, learn_s = np.median(times, axis=0)
print(json.dumps({"experiment_s": experiment_s, "learn_s": learn_s, "basis": len(basis), "cost": cost}))
