"""Speed yardstick: Algorithm 2 on the paper's pendulum, hand-specialised in jitted JAX.

Usage: python jax_algorithm2.py [TRIALS] [HORIZON]. Needs jax. Prints one JSON line.
The GP keeps every measurement as running sums over a greedily grown basis.
"""

import json
import sys
import time

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_solve, solve_triangular

jax.config.update("jax_enable_x64", True)
TRIALS = int(sys.argv[1]) if len(sys.argv) > 1 else 500
T = int(sys.argv[2]) if len(sys.argv) > 2 else 10_000
DT, NOISE, CAPACITY, NOVELTY = 1e-3, 1e-5, 32, 1e-10
PRECISION = jnp.array([1e-4, 10, 1e-4])
Q, QF, R = jnp.array([10.0, 1]), jnp.array([10.0, 100]), 1e-3
X_REF = jnp.zeros((T + 1, 2)).at[T // 2 :, 0].set(jnp.pi / 6)
U_REF = 9.81 * jnp.sin(X_REF[:-1, :1])


def step(x, u, linear=0.5, cubic=0.0):
    return x + DT * jnp.array([x[1], u[0] - 9.81 * jnp.sin(x[0]) - linear * x[1] - cubic * x[1] ** 3])


def kernel(a, b):
    a, b = a * PRECISION**0.5, b * PRECISION**0.5
    return jnp.exp(a @ b.T - 0.5 * (a * a).sum(1)[:, None] - 0.5 * (b * b).sum(1))


def cost(x, u):
    e = (x - X_REF) ** 2
    return (e[:-1] @ Q).sum() + e[-1] @ QF + R * ((u - U_REF) ** 2).sum()


@jax.jit
def experiment(u, k):
    x = jax.lax.scan(lambda x, u: (step(x, u, 38.0, 30.0),) * 2, jnp.zeros(2), u)[1]
    noise = NOISE * jax.random.normal(jax.random.key(k), (T, 2))
    return jnp.vstack([jnp.zeros(2), x]), noise


@jax.jit
def learn(gp, x, u, noise, k):
    size, basis, chol, gram, moment = gp
    z, y = jnp.hstack([x[:-1], u]), x[1:] - jax.vmap(step)(x[:-1], u) + noise
    K = kernel(basis, z) * (jnp.arange(CAPACITY) < size)[:, None]
    F = solve_triangular(chol, K, lower=True)

    def grow(s):
        size, basis, chol, K, F, novelty = s
        i = novelty.argmax()
        row, pivot = kernel(z[i][None], z)[0], novelty[i] ** 0.5
        f = (row - F[:, i] @ F) / pivot
        return (
            size + 1,
            basis.at[size].set(z[i]),
            chol.at[size].set(F[:, i].at[size].set(pivot)),
            K.at[size].set(row),
            F.at[size].set(f),
            novelty - f * f,
        )

    size, basis, chol, K, F, _ = jax.lax.while_loop(
        lambda s: (s[0] < CAPACITY) & (s[5].max() > NOVELTY), grow, (size, basis, chol, K, F, 1 - (F * F).sum(0))
    )
    gram, moment = gram + F @ F.T, moment + F @ y
    weights = cho_solve((jnp.linalg.cholesky(gram + NOISE**2 * jnp.eye(CAPACITY)), True), moment)
    alpha = solve_triangular(chol.T, weights)
    lifted = (alpha[:, :, None] * basis[:, None]).reshape(CAPACITY, 6)
    slope = ((K.T @ lifted).reshape(T, 2, 3) - (K.T @ alpha)[:, :, None] * z[:, None]) * PRECISION
    A, B = jax.vmap(jax.jacfwd(step, (0, 1)))(x[:-1], u)
    a, b = jax.grad(cost, (0, 1))(x, u)
    costate = jax.lax.scan(
        lambda lam, s: ((s[0] * lam[:, None]).sum(0) + s[1], lam), a[-1], (A + slope[..., :2], a[:-1]), reverse=True
    )[1]
    direction = -((B + slope[..., 2:]) * costate[..., None]).sum(1) - b
    return (size, basis, chol, gram, moment), u + 0.1 / k**0.009 * direction


gp = (jnp.array(0), jnp.zeros((CAPACITY, 3)), jnp.eye(CAPACITY), jnp.zeros((CAPACITY,) * 2), jnp.zeros((CAPACITY, 2)))
u, times = jnp.zeros((T, 1)), []
for k in range(1, TRIALS + 1):
    start = time.perf_counter()
    x, noise = jax.block_until_ready(experiment(u, k))
    ran, last = time.perf_counter(), (x, u)
    gp, u = jax.block_until_ready(learn(gp, x, u, noise, k))
    times.append((ran - start, time.perf_counter() - ran))
experiment_s, learn_s = map(float, jnp.median(jnp.array(times), axis=0))
print(json.dumps({"experiment_s": experiment_s, "learn_s": learn_s, "basis": int(gp[0]), "cost": float(cost(*last))}))
