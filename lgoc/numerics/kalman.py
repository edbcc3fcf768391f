"""Covariance sweeps: the Kalman smoother, and the spread of a closed loop."""

import numpy as np
from numpy import ndarray as Array

from lgoc.numerics.arrays import compiled, fused, on_tensors
from lgoc.numerics.lanes import add_row, set_product, set_row, workspace


@fused
def _sandwich(A: Array, P: Array, work: Array, n: int) -> None:
    """P ← Aᵀ P A, for workspaces that hold n × n matrices and a symmetric P."""
    set_product(work, P, A, n, n)
    set_product(P, A, work, n, n)
    for i in range(n):  # unstable dynamics would magnify any asymmetry
        for j in range(i):
            P[j, i] = P[i, j]


@fused
def _set_transition(A: Array, F: Array, drifting: Array) -> None:
    """The transition of x and its drifts, from one step's F (nx, nz). The blocks of zeros stay as they are."""
    nx = len(F)
    for i in range(nx):
        for j in range(nx):
            A[i, j] = F[i, j]
    for k in range(len(drifting)):
        for i in range(nx):
            A[i, nx + k] = 0.5 * (F[i, drifting[k]] + (i == drifting[k]))
        A[nx + k, nx + k] = 1.0


@compiled
def _smooth(
    F: Array, c: Array, y: Array, sensors: Array, drifting: Array, process: Array, noise: Array, start: Array
) -> tuple:
    """Smooth x_{t+1} = A_t x_t + c_t + w_t from y_t = x_t[sensors] + v_t, skipping readings that are NaN.

    A_t is the left block of F (T, nx, nz). Each of the `drifting` states is also pushed by a random walk. That acts
    throughout the step, so through (I + A_t) / 2, and it joins x as a further state, which makes n in all.
    The variances of w, v and x_0 are `process` (n,), `noise` (ny,) and `start` (n,).
    Returns the states (T+1, n), then a squared score and its expectation for each w (2, T, n) and each v (2, T+1, ny).
    Half their difference, summed over time, is the log-likelihood's derivative by that variance.
    """
    T, nx, _ = F.shape
    n, ny = nx + len(drifting), len(sensors)
    x, covariance = np.zeros((T + 1, n)), np.zeros((T + 1, n, n))
    gain, surprise, precision = np.zeros((T + 1, ny, n)), np.zeros((T + 1, ny)), np.zeros((T + 1, ny))
    P, A, work, a = workspace(n, n), workspace(n, n), workspace(n, n), np.zeros(n)
    for i in range(n):
        P[i, i] = start[i]
    for t in range(T + 1):
        for i in range(n):
            a[i] = x[t, i]
            for j in range(n):
                covariance[t, i, j] = P[i, j]
        for m in range(ny):
            if y[t, m] == y[t, m]:
                s = sensors[m]
                precision[t, m], surprise[t, m] = 1 / (max(P[s, s], 0.0) + noise[m]), y[t, m] - a[s]
                set_row(work, 0, 1.0, P, s)
                for i in range(n):
                    gain[t, m, i] = work[0, i] * precision[t, m]
                    a[i] += gain[t, m, i] * surprise[t, m]
                    add_row(P, i, -gain[t, m, i], work, 0)
        if t < T:
            _set_transition(A.T, F[t], drifting)
            for i in range(n):
                total = c[t, i] if i < nx else 0.0
                for j in range(n):
                    total += A[j, i] * a[j]
                x[t + 1, i] = total
            _sandwich(A, P, work, n)
            for i in range(n):
                P[i, i] += process[i]

    of_w, of_v = np.zeros((2, T, n)), np.zeros((2, T + 1, ny))
    r, N, A = np.zeros(n), workspace(n, n), workspace(n, n)  # r, N: score and information of the predicted state
    for t in range(T, -1, -1):
        if t < T:
            _set_transition(A, F[t], drifting)
            for i in range(n):
                of_w[0, t, i], of_w[1, t, i], a[i] = r[i] ** 2, N[i, i], r[i]
            for i in range(n):
                total = 0.0
                for j in range(n):
                    total += A[j, i] * a[j]
                r[i] = total
            _sandwich(A, N, work, n)
        for m in range(ny - 1, -1, -1):
            s = sensors[m]
            score, information = surprise[t, m] * precision[t, m], precision[t, m]
            set_row(work, 0, gain[t, m, 0], N, 0)
            for i in range(1, n):
                add_row(work, 0, gain[t, m, i], N, i)
            for i in range(n):
                score -= gain[t, m, i] * r[i]
                information += gain[t, m, i] * work[0, i]
            of_v[0, t, m], of_v[1, t, m] = score**2, information
            r[s] += score
            add_row(N, s, -1.0, work, 0)
            for i in range(n):
                N[i, s] -= work[0, i]
            N[s, s] += information
        for i in range(n):
            for j in range(n):
                x[t, i] += covariance[t, i, j] * r[j]
    return x, of_w, of_v


@compiled
def _spread(F: Array, K: Array, sensors: Array, process: Array, noise: Array, start: Array) -> tuple:
    """Propagate the covariance of x under u = K (x + v), with variances as in the smoother.

    Returns view (T, nx, nx), which maps a state to its best guess from one reading, and the variances (T+1, nx).
    """
    T, nx, nz = F.shape
    view, variances = np.zeros((T, nx, nx)), np.zeros((T + 1, nx))
    P, A, work, rows = workspace(nx, nx), workspace(nx, nx), workspace(nx, nx), workspace(2, nx)
    for i in range(nx):
        P[i, i] = variances[0, i] = start[i]
    for t in range(T):
        for i in range(nx):  # the view grows in A, and the covariance that the readings leave in `work`
            set_row(work, i, 1.0, P, i)
            for j in range(nx):
                A[i, j] = 0.0
        for m in range(len(sensors)):
            s = sensors[m]
            variance = work[s, s] + noise[m] + 1e-9 * P[s, s] + 1e-300
            set_row(rows, 0, 1.0, work, s)
            set_row(rows, 1, -1.0, A, s)
            rows[1, s] += 1.0
            for i in range(nx):
                gain = rows[0, i] / variance
                add_row(A, i, gain, rows, 1)
                add_row(work, i, -gain, rows, 0)
        for i in range(nx):
            for j in range(nx):
                view[t, i, j] = A[i, j]
        for i in range(nx):
            for j in range(nx):
                total = F[t, i, j]
                for a in range(nz - nx):
                    total += F[t, i, nx + a] * K[t, a, j]
                A[j, i] = total
        _sandwich(A, P, work, nx)
        for m in range(len(sensors)):
            for i in range(nx):
                rows[0, i] = A[sensors[m], i] - F[t, i, sensors[m]]
            for i in range(nx):
                add_row(P, i, rows[0, i] * noise[m], rows, 0)
        for i in range(nx):
            P[i, i] += process[i]
            variances[t + 1, i] = P[i, i]
    return view, variances


smooth = on_tensors(_smooth)
spread = on_tensors(_spread)
