"""Algebra on batches of matrices with few rows and many columns.

A CPU's BLAS spends most of such a call packing its operands. Working through the columns in tiles that stay in the
cache is several times as fast. Other shapes and devices go to torch, and so do the tiles' allocations, which it aligns.
"""

from typing import Any

import numpy as np
import torch
from numpy import ndarray as Array
from torch import Tensor

from lgoc.numerics.arrays import compiled, either, inlined, on_tensors, zeros

TILE = 128  # columns
ROWS = 128  # with more, a tile leaves the cache


def _thin(X: Tensor) -> bool:
    return X.is_cpu and X.shape[1] <= ROWS and X.shape[2] >= 8 * TILE


def solve_lower(L: Tensor, K: Tensor) -> Tensor:
    """L⁻¹ K for lower triangular L (B, M, M) and K (B, M, n)."""
    if not _thin(K):
        return torch.linalg.solve_triangular(L.mT, K.mT, upper=True, left=False).mT  # from the right suits the layout
    X = K.new_empty(K.shape)
    on_tensors(_solve_lower)(L, K, X, zeros(K.shape[1] + 2, TILE))
    return X


def weighted_sums(L: Tensor, K: Tensor, Y: Tensor, prior: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Σ w φ φᵀ (B, M, M), Σ w y φᵀ (B, P, M) and what is missed (B, n), over the columns φ of L⁻¹ K and y of Y.

    A column misses its `prior` (B, n) less ‖φ‖². Its weight w is the inverse of its noise, given `noise` (B, 1).
    """
    if _thin(K):
        tile = zeros((K.shape[1] + Y.shape[1] + 3) // 4 * 4 + 1, TILE)
        return on_tensors(_weighted_sums)(L, K, Y, prior.clone(), noise, tile)
    F = solve_lower(L, K)
    missed = prior - F.square().sum(1)
    weighted = (F * _weight(noise, missed)[:, None]).mT
    return F @ weighted, Y @ weighted, missed


@either
def _weight(noise: Any, missed: Any) -> Any:
    """What a column misses acts as further noise on it, and ten times so since its neighbours share it."""
    return 1 / (noise + 5 * (missed + abs(missed)))


@inlined
def _copy(source: Array, target: Array) -> None:
    for t in range(min(len(source), len(target))):
        target[t] = source[t]


@compiled
def _solve_tile(L: Array, K: Array, first: int, x: Array) -> None:
    """Put a tile of L⁻¹ K at the top of x, and its squared norms in the last row. Two rows share their loads."""
    M, last = len(L), len(x) - 1
    inverse = np.empty(M)  # in an array, or the compiler would turn the products back into divisions
    for t in range(TILE):
        x[last, t] = 0.0
    for i in range(M):
        _copy(K[i, first:], x[i])
        inverse[i] = 1 / L[i, i]
    for i in range(0, M, 2):
        k, real = min(i + 1, M - 1), i + 1 < M  # with an odd M, the row after the last is zeroed
        for j in range(0, i - 2, 4):
            p0, p1, p2, p3 = L[i, j], L[i, j + 1], L[i, j + 2], L[i, j + 3]
            q0, q1, q2, q3 = L[k, j], L[k, j + 1], L[k, j + 2], L[k, j + 3]
            for t in range(TILE):
                r0, r1, r2, r3 = x[j, t], x[j + 1, t], x[j + 2, t], x[j + 3, t]
                x[i, t] -= p0 * r0 + p1 * r1 + p2 * r2 + p3 * r3
                x[i + 1, t] -= q0 * r0 + q1 * r1 + q2 * r2 + q3 * r3
        if i % 4:
            p0, p1, q0, q1 = L[i, i - 2], L[i, i - 1], L[k, i - 2], L[k, i - 1]
            for t in range(TILE):
                r0, r1 = x[i - 2, t], x[i - 1, t]
                x[i, t] -= p0 * r0 + p1 * r1
                x[i + 1, t] -= q0 * r0 + q1 * r1
        p0, q0, q1 = inverse[i], L[k, i], real * inverse[k]
        for t in range(TILE):
            x[i, t] = r0 = p0 * x[i, t]
            x[i + 1, t] = r1 = q1 * (x[i + 1, t] - q0 * r0)
            x[last, t] += r0 * r0 + r1 * r1


@compiled
def _solve_lower(L: Array, K: Array, X: Array, x: Array) -> None:
    B, M, n = X.shape
    for b in range(B):
        for first in range(0, n, TILE):
            _solve_tile(L[b], K[b], first, x)
            for i in range(M):
                _copy(x[i], X[b, i, first:])


@compiled
def _weighted_sums(L: Array, K: Array, Y: Array, missed: Array, noise: Array, x: Array) -> tuple:
    (B, M, n), P, size = K.shape, Y.shape[1], len(x) - 1
    G = np.zeros((B, size, size))
    for b in range(B):
        for first in range(0, n, TILE):
            _solve_tile(L[b], K[b], first, x)
            left, least = missed[b, first : first + TILE], noise[b, 0]
            for t in range(len(left)):
                left[t] -= x[size, t]
                x[size, t] = _weight(least, left[t])
            for t in range(len(left), TILE):
                for i in range(size + 1):
                    x[i, t] = 0.0
            for i in range(P):
                _copy(Y[b, i, first:], x[M + i])
            for i in range(0, size, 2):  # the lower triangle, in blocks of 2 × 4 that share their loads
                for j in range(0, i + 2, 4):
                    p0 = p1 = p2 = p3 = q0 = q1 = q2 = q3 = 0.0
                    for t in range(TILE):
                        p, q = x[size, t] * x[i, t], x[size, t] * x[i + 1, t]
                        r0, r1, r2, r3 = x[j, t], x[j + 1, t], x[j + 2, t], x[j + 3, t]
                        p0, p1, p2, p3 = p0 + p * r0, p1 + p * r1, p2 + p * r2, p3 + p * r3
                        q0, q1, q2, q3 = q0 + q * r0, q1 + q * r1, q2 + q * r2, q3 + q * r3
                    for k, value in enumerate((p0, p1, p2, p3, q0, q1, q2, q3)):
                        G[b, i + k // 4, j + k % 4] += value
        for i in range(M):
            for j in range(i):
                G[b, j, i] = G[b, i, j]
    return G[:, :M, :M], G[:, M : M + P, :M], missed
