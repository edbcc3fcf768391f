"""Algebra on batches of matrices with few rows and many columns.

A CPU's BLAS spends most of such a call packing its operands. Working through the columns in tiles that stay in the
cache is several times as fast. Other shapes and devices go to torch.
"""

from typing import Any

import numpy as np
import torch
from numpy import ndarray as Array
from torch import Tensor

from lgoc.numerics.arrays import compiled, either, fused, on_tensors
from lgoc.numerics.lanes import WIDTH, lane_sum, load, plus_product, prefetch, splat, store, store_block, workspace

TILE = 64  # columns; the last tile overlaps the one before, so that each is whole
ROWS = (512, 128)  # with more, BLAS wins: on one thread, and on several


def _thin(X: Tensor) -> bool:
    return X.is_cpu and X.shape[1] <= ROWS[torch.get_num_threads() > 1] and X.shape[2] >= TILE


def product(W: Tensor, K: Tensor) -> Tensor:
    """W K for W (B, R, M) and K (B, M, n)."""
    if not _thin(K):
        return W @ K
    X = K.new_empty(*W.shape[:2], K.shape[2])
    on_tensors(_product)(W, K, X)
    return X


def solve_lower(L: Tensor, K: Tensor) -> Tensor:
    """L⁻¹ K for lower triangular L (B, M, M) and K (B, M, n)."""
    if not _thin(K):
        return torch.linalg.solve_triangular(L.mT, K.mT, upper=True, left=False).mT  # from the right suits the layout
    X = K.new_empty(K.shape)
    on_tensors(_solve_lower)(L, K, X)
    return X


def weighted_sums(L: Tensor, K: Tensor, Y: Tensor, prior: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Σ w φ φᵀ (B, M, M), Σ w y φᵀ (B, P, M) and what is missed (B, n), over the columns φ of L⁻¹ K and y of Y.

    A column misses its `prior` (B, n) less ‖φ‖². Its weight w is the inverse of its noise, given `noise` (B, 1).
    """
    if _thin(K):
        return on_tensors(_weighted_sums)(L, K, Y, prior.clone(), noise)
    F = solve_lower(L, K)
    missed = prior - F.square().sum(1)
    weighted = (F * _weight(noise, missed)[:, None]).mT
    return F @ weighted, Y @ weighted, missed


@either
def _weight(noise: Any, missed: Any) -> Any:
    """What a column misses acts as further noise on it, and ten times so since its neighbours share it."""
    return 1 / (noise + 5 * (missed + abs(missed)))


@compiled
def _product(W: Array, K: Array, X: Array) -> None:
    (B, R, M), n = W.shape, K.shape[2]
    A, zero = workspace(M, R), splat(0.0)
    for b in range(B):
        source, target = K[b], X[b]
        for i in range(R):
            for m in range(M):
                A[m, i] = W[b, i, m]
        for done in range(0, n, WIDTH):
            j = min(done, n - WIDTH)
            for m in range(M):
                prefetch(source, m, j + TILE)
            for i in range(R):
                prefetch(target, i, j + TILE)
            for i in range(0, R, 4):
                block = plus_product((zero, zero, zero, zero), A, i, source, j, M)
                for k in range(3, -1, -1):  # backwards, so that the last row overwrites those past it
                    store(target, min(i + k, R - 1), j, block[k])


@compiled
def _factors(L: Array) -> Array:
    """−Lᵀ with the inverses of L's diagonal. Their padding of zeros keeps the rows past the last at zero."""
    A = workspace(len(L), len(L))
    for i in range(len(L)):
        for m in range(i):
            A[m, i] = -L[i, m]
        A[i, i] = 1 / L[i, i]
    return A


@compiled
def _solve_tile(A: Array, K: Array, first: int, x: Array, norms: Array) -> None:
    """Put a tile of L⁻¹ K at the top of x, and its squared norms in the first row of `norms`."""
    last = len(K) - 1
    for j in range(0, TILE, WIDTH):
        store(norms, 0, j, splat(0.0))
    for i in range(0, len(K), 4):
        i1, i2, i3 = min(i + 1, last), min(i + 2, last), min(i + 3, last)
        for j in range(0, TILE, WIDTH):
            block = load(K, i, first + j), load(K, i1, first + j), load(K, i2, first + j), load(K, i3, first + j)
            for row in (i, i1, i2, i3):
                prefetch(K, row, first + j + TILE)
            c0, c1, c2, c3 = plus_product(block, A, i, x, j, i)
            c0 = A[i, i] * c0
            c1 = A[i + 1, i + 1] * (c1 + A[i, i + 1] * c0)
            c2 = A[i + 2, i + 2] * (c2 + A[i, i + 2] * c0 + A[i + 1, i + 2] * c1)
            c3 = A[i + 3, i + 3] * (c3 + A[i, i + 3] * c0 + A[i + 1, i + 3] * c1 + A[i + 2, i + 3] * c2)
            store_block(x, i, j, (c0, c1, c2, c3))
            store(norms, 0, j, load(norms, 0, j) + c0 * c0 + c1 * c1 + c2 * c2 + c3 * c3)


@fused
def _copy(source: Array, start: int, target: Array, row: int, column: int, rows: int) -> None:
    """Copy the first rows of the tile at `start` to (row, column)."""
    for i in range(rows):
        for j in range(0, TILE, WIDTH):
            store(target, row + i, column + j, load(source, i, start + j))


@compiled
def _solve_lower(L: Array, K: Array, X: Array) -> None:
    B, M, n = X.shape
    x, norms = workspace(M, TILE), workspace(1, TILE)
    for b in range(B):
        A = _factors(L[b])
        for done in range(0, n, TILE):
            first = min(done, n - TILE)
            _solve_tile(A, K[b], first, x, norms)
            _copy(x, 0, X[b], 0, first, M)


@compiled
def _weighted_sums(L: Array, K: Array, Y: Array, missed: Array, noise: Array) -> tuple:
    (B, M, n), P = K.shape, Y.shape[1]
    x, w = workspace(M + P, TILE), workspace(3, TILE)  # the weights, and two rows of x times them
    G = np.zeros((B, len(x), len(x)))
    for b in range(B):
        A, columns, targets, least = _factors(L[b]), K[b], Y[b], noise[b, 0]
        for done in range(0, n, TILE):
            first = min(done, n - TILE)
            _solve_tile(A, columns, first, x, w)
            _copy(targets, first, x, M, 0, P)
            left, fresh = missed[b, done : done + TILE], w[0, done - first :]
            for t in range(len(left)):
                left[t] -= fresh[t]
                fresh[t] = _weight(least, left[t])
            for t in range(done - first):
                w[0, t] = 0.0
            for i in range(0, M + P, 2):  # the lower triangle, in blocks of 2 × 2 that share their loads
                for t in range(0, TILE, WIDTH):
                    store(w, 1, t, load(w, 0, t) * load(x, i, t))
                    store(w, 2, t, load(w, 0, t) * load(x, i + 1, t))
                for j in range(0, min(i + 2, M), 2):
                    pr = ps = qr = qs = splat(0.0)
                    for t in range(0, TILE, WIDTH):
                        p, q, r, s = load(w, 1, t), load(w, 2, t), load(x, j, t), load(x, j + 1, t)
                        pr, ps, qr, qs = pr + p * r, ps + p * s, qr + q * r, qs + q * s
                    G[b, i, j] += lane_sum(pr)
                    G[b, i, j + 1] += lane_sum(ps)
                    G[b, i + 1, j] += lane_sum(qr)
                    G[b, i + 1, j + 1] += lane_sum(qs)
        for i in range(M):
            for j in range(i):
                G[b, j, i] = G[b, i, j]
    return G[:, :M, :M], G[:, M : M + P, :M], missed
