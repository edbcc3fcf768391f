"""Covariance sweeps: the Kalman smoother, and the spread of a closed loop."""

import numpy as np
from numpy import ndarray as Array

from lgoc.numerics.arrays import compiled, on_tensors


@compiled
def _sandwich(A: Array, P: Array, work: Array) -> None:
    """P ← A P Aᵀ for a symmetric P."""
    n = len(P)
    for i in range(n):
        for j in range(n):
            work[i, j] = 0.0
        for m in range(n):
            if A[i, m] != 0:
                for j in range(n):
                    work[i, j] += A[i, m] * P[m, j]
    for i in range(n):
        for j in range(i + 1):
            P[i, j] = 0.0
        for m in range(n):
            if A[i, m] != 0:
                for j in range(i + 1):
                    P[i, j] += A[i, m] * work[j, m]
        for j in range(i):
            P[j, i] = P[i, j]


@compiled
def _smooth(F: Array, c: Array, y: Array, sensors: Array, process: Array, noise: Array, start: Array) -> tuple:
    """Smooth x_{t+1} = A_t x_t + c_t + w_t from y_t = x_t[sensors] + v_t, skipping readings that are NaN.

    A_t is the left block of F (T, nx, nz). The variances of w, v and x_0 are `process` (nx,), `noise` (ny,) and
    `start` (nx,). Returns the states (T+1, nx), then a squared score and its expectation for each w (2, T, nx) and each
    v (2, T+1, ny). Half their difference, summed over time, is the log-likelihood's derivative by that variance.
    """
    T, nx, _ = F.shape
    ny = len(sensors)
    x, covariance = np.zeros((T + 1, nx)), np.zeros((T + 1, nx, nx))
    gain, surprise, precision = np.zeros((T + 1, ny, nx)), np.zeros((T + 1, ny)), np.zeros((T + 1, ny))
    P, A, work, a = np.zeros((nx, nx)), np.zeros((nx, nx)), np.zeros((nx, nx)), np.zeros(nx)
    for i in range(nx):
        P[i, i] = start[i]
    for t in range(T + 1):
        for i in range(nx):
            a[i] = x[t, i]
            for j in range(nx):
                covariance[t, i, j] = P[i, j]
        for m in range(ny):
            if y[t, m] == y[t, m]:
                s = sensors[m]
                variance = max(P[s, s], 0.0) + noise[m]
                precision[t, m], surprise[t, m] = 1 / variance, y[t, m] - a[s]
                for i in range(nx):
                    gain[t, m, i] = P[s, i] * precision[t, m]
                for i in range(nx):
                    a[i] += gain[t, m, i] * surprise[t, m]
                    for j in range(nx):
                        P[i, j] -= gain[t, m, i] * gain[t, m, j] * variance
        if t < T:
            for i in range(nx):
                total = c[t, i]
                for j in range(nx):
                    A[i, j] = F[t, i, j]
                    total += A[i, j] * a[j]
                x[t + 1, i] = total
            _sandwich(A, P, work)
            for i in range(nx):
                P[i, i] += process[i]

    of_w, of_v = np.zeros((2, T, nx)), np.zeros((2, T + 1, ny))
    r, N = np.zeros(nx), np.zeros((nx, nx))  # score and information of the predicted state
    for t in range(T, -1, -1):
        if t < T:
            for i in range(nx):
                of_w[0, t, i], of_w[1, t, i], a[i] = r[i] ** 2, N[i, i], r[i]
            for i in range(nx):
                total = 0.0
                for j in range(nx):
                    A[i, j] = F[t, j, i]
                    total += A[i, j] * a[j]
                r[i] = total
            _sandwich(A, N, work)
        for m in range(ny - 1, -1, -1):
            s = sensors[m]
            score, information = surprise[t, m] * precision[t, m], precision[t, m]
            for i in range(nx):
                total = 0.0
                for j in range(nx):
                    total += N[i, j] * gain[t, m, j]
                a[i] = total
                score -= gain[t, m, i] * r[i]
                information += gain[t, m, i] * total
            of_v[0, t, m], of_v[1, t, m] = score**2, information
            r[s] += score
            for i in range(nx):
                N[s, i] -= a[i]
                N[i, s] -= a[i]
            N[s, s] += information
        for i in range(nx):
            for j in range(nx):
                x[t, i] += covariance[t, i, j] * r[j]
    return x, of_w, of_v


@compiled
def _spread(F: Array, K: Array, sensors: Array, process: Array, noise: Array, start: Array) -> tuple:
    """Propagate the covariance of x under u = K (x + v), with variances as in the smoother.

    Returns view (T, nx, nx), which maps a state to its best guess from one reading, and the variances (T+1, nx).
    """
    T, nx, nz = F.shape
    view, variances = np.zeros((T, nx, nx)), np.zeros((T + 1, nx))
    P, A, work, gain = np.zeros((nx, nx)), np.zeros((nx, nx)), np.zeros((nx, nx)), np.zeros(nx)
    for i in range(nx):
        P[i, i] = variances[0, i] = start[i]
    for t in range(T):
        for i in range(nx):
            for j in range(nx):
                work[i, j] = P[i, j]
        for m in range(len(sensors)):
            s = sensors[m]
            variance = work[s, s] + noise[m] + 1e-9 * P[s, s] + 1e-300
            for i in range(nx):
                gain[i] = work[s, i] / variance
                A[0, i] = (i == s) - view[t, s, i]
            for i in range(nx):
                for j in range(nx):
                    view[t, i, j] += gain[i] * A[0, j]
                    work[i, j] -= gain[i] * gain[j] * variance
        for i in range(nx):
            for j in range(nx):
                A[i, j] = F[t, i, j]
            for a in range(nz - nx):
                for j in range(nx):
                    A[i, j] += F[t, i, nx + a] * K[t, a, j]
        _sandwich(A, P, work)
        for m in range(len(sensors)):
            for i in range(nx):
                gain[i] = A[i, sensors[m]] - F[t, i, sensors[m]]
            for i in range(nx):
                for j in range(nx):
                    P[i, j] += gain[i] * gain[j] * noise[m]
        for i in range(nx):
            P[i, i] += process[i]
            variances[t + 1, i] = P[i, i]
    return view, variances


smooth = on_tensors(_smooth)
spread = on_tensors(_spread)
