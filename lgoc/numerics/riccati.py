"""Linear-quadratic sweeps over time, and the interior-point method that adds inequalities to them.

The problem: minimise Σ_t ½ z_tᵀ H_t z_t + g_tᵀ z_t subject to x_{t+1} = F_t z_t + c_t and x_0 = 0.
F is (T, nx, nz), c (T, nx) and g (T+1, nz). H is (T+1, nz, nz), or (2, nz, nz) for one stage and one terminal weight.
Compiled functions that call each other share a file, because Numba's cache sees changes only within one.
"""

import numpy as np
from numpy import ndarray as Array

from lgoc.numerics.arrays import compiled, fused, on_tensors
from lgoc.numerics.lanes import WIDTH, add_product, add_row, set_row, splat, store, workspace


@fused
def _stage(H: Array, t: int, T: int) -> int:
    return len(H) - 1 if t == T else min(t, len(H) - 2)


@compiled
def _weigh(H: Array, z: Array) -> Array:
    """H_t z_t for each row of z (T+1, nz)."""
    product = np.empty(z.shape)
    for t in range(len(z)):
        h = _stage(H, t, len(z) - 1)
        for i in range(z.shape[1]):
            total = 0.0
            for j in range(z.shape[1]):
                total += H[h, i, j] * z[t, j]
            product[t, i] = total
    return product


@compiled
def _dot(a: Array, b: Array) -> float:
    total, left, right = 0.0, a.ravel(), b.ravel()
    for i in range(len(left)):
        total += left[i] * right[i]
    return total


@compiled
def _energy(H: Array, z: Array) -> float:
    """½ Σ z_tᵀ H_t z_t: the size of a change of path in units of cost, whatever the units of the signals."""
    return 0.5 * _dot(_weigh(H, z), z)


@compiled
def _entries(A: Array, blank: float) -> tuple:
    """The rows and the columns in which A is not blank, and how many of them count."""
    rows, columns, count = np.zeros(A.size, np.uint32), np.zeros(A.size, np.uint32), 0
    for i in range(A.shape[0]):
        for j in range(A.shape[1]):
            rows[count], columns[count] = i, j
            count += A[i, j] != blank
    return rows, columns, count


@compiled
def _push(G: Array, multipliers: Array, g: Array) -> Array:
    """Add Gᵀ multipliers_t to each row of g (T+1, nz), for sparse rows G."""
    for m in range(len(G)):
        for j in range(g.shape[1]):
            for t in range(len(g) if G[m, j] else 0):
                g[t, j] += G[m, j] * multipliers[t, m]
    return g


@compiled
def _riccati(F: Array, c: Array, H: Array, g: Array, G: Array, w: Array, view: Array, first: int) -> tuple:
    """Gains K (T, nu, nx) and offsets k (T, nu) of the optimal u = K x + k.

    Rows G (m, nz) with weights w (T+1, m) add Gᵀ diag(w_t) G to H_t. Unless it is empty, view (T, nx, nx) is the best
    guess of x from what the sensors see, and K acts through it. Inputs before step `first` stay zero.
    """
    T, nx, nz = F.shape
    nu = nz - nx
    K, k = np.zeros((T, nu, nx)), np.zeros((T, nu))
    # A last column holds what is affine: Q is [Q q], `step` is [F c], and S ends as [K · k].
    Q, P, step, PF = workspace(nz, nz + 1), workspace(nx, nx), workspace(nx, nz + 1), workspace(nx, nz + 1)
    U, S = workspace(nu, nz + 1), workspace(nu, nz + 1)
    (rows, columns, count), limits = _entries(G, 0.0), workspace(len(G), nz + 1)
    for e in range(count):
        limits[rows[e], columns[e]] = G[rows[e], columns[e]]
    for t in range(T, -1, -1):
        h = _stage(H, t, T)
        for i in range(nz):
            for j in range(nz):
                Q[i, j] = H[h, i, j]
            Q[i, nz] = g[t, i]
        for e in range(count):
            m, i = rows[e], columns[e]
            add_row(Q, i, w[t, m] * G[m, i], limits, m)
        if t < T:
            for i in range(nx):
                for j in range(nz):
                    step[i, j] = F[t, i, j]
                step[i, nz] = c[t, i]
            add_product(PF, P, step, nx, nx)
            add_product(Q, step, PF, nz, nx)
        if first <= t < T:
            # Gauss-Jordan on the inputs' rows; an input with neither cost nor effect is left alone.
            for a in range(nu):
                set_row(U, a, 1.0, Q, nx + a)
                set_row(S, a, -1.0, Q, nx + a)
            for a in range(nu):
                pivot = -S[a, nx + a]
                set_row(S, a, 1 / pivot if pivot > 1e-14 * Q[nx + a, nx + a] else 0.0, S, a)
                for b in range(nu):
                    if b != a:
                        add_row(S, b, S[b, nx + a], S, a)
            for a in range(nu):
                k[t, a] = S[a, nz]
                for j in range(nx):
                    if len(view):
                        for m in range(nx):
                            K[t, a, j] += S[a, m] * view[t, m, j]
                    else:
                        K[t, a, j] = S[a, j]
                for j in range(nx if len(view) else 0):
                    S[a, j] = K[t, a, j]
            # Substitute u = K x + k on both sides; this form holds for any K, optimal or not.
            add_product(Q, U, S, nz, nu)
            for a in range(nu):
                set_row(U, a, 1.0, Q, nx + a)
            add_product(Q, S, U, nx, nu)
        for i in range(nx):
            for j in range(0, nz + 1, WIDTH):
                store(PF, i, j, splat(0.0))
            PF[i, nz] = Q[i, nz]
            for j in range(nx):
                P[i, j] = 0.5 * (Q[i, j] + Q[j, i])
    return K, k


@compiled
def _forward(F: Array, c: Array, K: Array, k: Array) -> Array:
    """The path (T+1, nz) from x_0 = 0 under u = K x + k."""
    T, nx, nz = F.shape
    z = np.zeros((T + 1, nz))
    for t in range(T):
        for a in range(nz - nx):
            total = k[t, a]
            for j in range(nx):
                total += K[t, a, j] * z[t, j]
            z[t, nx + a] = total
        for i in range(nx):
            total = c[t, i]
            for j in range(nz):
                total += F[t, i, j] * z[t, j]
            z[t + 1, i] = total
    return z


@compiled
def _costate(F: Array, g: Array, K: Array) -> Array:
    """Rows (λ_t, −v_t) of the adjoint system (7), as (T+1, nz), with the loop closed by the gains K."""
    T, nx, nz = F.shape
    adjoint, closed = np.empty(g.shape), _dot(K, K) != 0
    for j in range(nz):
        adjoint[T, j] = g[T, j]
    for t in range(T - 1, -1, -1):
        for j in range(nz):
            total = g[t, j]
            for i in range(nx):
                total += F[t, i, j] * adjoint[t + 1, i]
            adjoint[t, j] = total
        for a in range(nz - nx if closed else 0):
            for j in range(nx):
                if K[t, a, j] != 0:
                    adjoint[t, j] += K[t, a, j] * adjoint[t, nx + a]
    return adjoint


@compiled
def _sensitivities(F: Array, K: Array, H: Array, g: Array, G: Array, multipliers: Array, z: Array) -> tuple:
    """At a solution z: the costates (T, nx) from λ_1 on, Gᵀ multipliers (T+1, nz), and the energy of z."""
    slope, push = _weigh(H, z), _push(G, multipliers, np.zeros(g.shape))
    energy, costates = 0.5 * _dot(slope, z), np.empty(F.shape[:2])
    for t in range(len(g)):
        for j in range(g.shape[1]):
            slope[t, j] += g[t, j] + push[t, j]
    adjoint = _costate(F, slope, K)
    for t in range(len(F)):
        for i in range(F.shape[1]):
            costates[t, i] = adjoint[t + 1, i]
    return costates, push, energy


@compiled
def _merit_terms(F: Array, K: Array, H: Array, costates: Array, push: Array, z: Array, c: Array) -> tuple:
    """costates · c, push · z, and the energy of the path on which the gains K absorb the defects c."""
    return _dot(costates, c), _dot(push, z), _energy(H, _forward(F, c, K, np.zeros(K.shape[:2])))


@compiled
def _interior_point(
    F: Array, c: Array, H: Array, g: Array, G: Array, b: Array, price: Array, warm: Array, first: int, start: float,
    end: float,
) -> tuple:  # fmt: skip
    """Add the limits G z_t ≤ b_t, which may be exceeded at a `price` (m,) per unit; b is (T+1, m), inf where free.

    Starts from the multipliers `warm` (T+1, m) at a duality gap of `start`, and stops below `end`.
    Returns the path, the multipliers of the limits, the gains and the duality gap reached.
    """
    T, _, nz = F.shape
    steps, rows, n = _entries(b, np.inf)
    z, no_view, columns = np.zeros((T + 1, nz)), np.zeros((0, 0, 0)), G.T.copy()
    w, table = np.zeros(b.shape), np.zeros(b.shape)  # by step and row; the flat arrays hold the finite limits only
    # Slack s and excess e, with multipliers λ and rest = price − λ, which as a difference could round to zero.
    level, lam, rest, s, e, dlam, ds, de, weight, primals, duals = np.zeros((11, n))
    mu = start / max(2 * n, 1)
    for i in range(n):
        level[i], top = b[steps[i], rows[i]], price[rows[i]]
        s[i] = max(level[i], mu / min(warm[steps[i], rows[i]], 0.5 * top))
        lam[i] = mu / s[i]
        rest[i] = top - lam[i]
        e[i] = mu / rest[i]
    left, alpha, gap, K = 1.0, 0.5, start, no_view
    for _ in range(100):
        mu = gap / max(2 * n, 1) * max(0.03, (1 - alpha) ** 2)
        for i in range(n):
            p, q = 1 / lam[i], 1 / rest[i]
            weight[i] = 1 / (s[i] * p + e[i] * q)
            dlam[i] = weight[i] * (mu * (p - q) - level[i])
        for i in range(n):
            w[steps[i], rows[i]], table[steps[i], rows[i]] = weight[i], lam[i] + dlam[i]
        K, k = _riccati(F, c, H, _push(G, table, g.copy()), G, w, no_view, first)
        target = _forward(F, c, K, k)
        values = _push(columns, target, np.zeros(b.shape))  # G z_t
        for i in range(n):
            dlam[i] += weight[i] * values[steps[i], rows[i]]
        for i in range(n):
            p, q = 1 / lam[i], 1 / rest[i]
            ds[i], de[i] = (mu - s[i] * dlam[i]) * p - s[i], (mu + e[i] * dlam[i]) * q - e[i]
            primals[i], duals[i] = max(-ds[i] / s[i], -de[i] / e[i]), max(-dlam[i] * p, dlam[i] * q)
        primal = dual = 0.995
        for i in range(n):
            primal, dual = max(primal, primals[i]), max(dual, duals[i])
        alpha, gap = 0.995 / max(primal, dual), 0.0
        # While steps are short, each side goes as far as it can. That saves sweeps, but leaves a new residual.
        primal, dual, left = (0.995 / primal, 0.995 / dual, 1.0) if alpha < 0.5 else (alpha, alpha, left * (1 - alpha))
        now, then = z.ravel(), target.ravel()
        for i in range(len(now)):
            now[i] += primal * (then[i] - now[i])
        for i in range(n):
            lam[i], rest[i] = lam[i] + dual * dlam[i], rest[i] - dual * dlam[i]
            s[i], e[i] = s[i] + primal * ds[i], e[i] + primal * de[i]
            gap += lam[i] * s[i] + rest[i] * e[i]
        if not (gap > end or left > 1e-4):
            break
    for i in range(n):
        table[steps[i], rows[i]] = lam[i]
    return z, table, K, gap


weigh = on_tensors(_weigh)
energy = on_tensors(_energy)
sensitivities = on_tensors(_sensitivities)
merit_terms = on_tensors(_merit_terms)
riccati = on_tensors(_riccati)
forward = on_tensors(_forward)
costate = on_tensors(_costate)
interior_point = on_tensors(_interior_point)
