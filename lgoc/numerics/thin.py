"""Two BLAS operations on batches of matrices with few rows and many columns.

A CPU's BLAS spends most of such a call packing its operands. Working through the columns in tiles that stay in the
cache is several times as fast. Other shapes and devices go to torch, and so do the tiles' allocations, which it aligns.
"""

import numpy as np
import torch
from numpy import ndarray as Array
from torch import Tensor

from lgoc.numerics.arrays import compiled, inlined, on_tensors, zeros

TILE = 128  # columns
ROWS = 128  # with more, a tile leaves the cache


def _thin(X: Tensor) -> bool:
    return X.is_cpu and X.shape[1] <= ROWS and X.shape[2] >= 8 * TILE


def solve_lower(L: Tensor, K: Tensor) -> tuple[Tensor, Tensor]:
    """L⁻¹ K for lower triangular L (B, M, M) and K (B, M, n), and the squared norms (B, n) of its columns."""
    if not _thin(K):
        X = torch.linalg.solve_triangular(L.mT, K.mT, upper=True, left=False).mT  # from the right suits the layout
        return X, X.square().sum(1)
    X = K.new_empty(K.shape)
    return X, on_tensors(_solve_lower)(L, K, X, zeros(K.shape[1], TILE))


def weighted_products(F: Tensor, Y: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
    """F diag(w) Fᵀ and Y diag(w) Fᵀ for F (B, M, n), Y (B, P, n) and w (B, n)."""
    if not _thin(F):
        weighted = (F * w[:, None]).mT
        return F @ weighted, Y @ weighted
    return on_tensors(_weighted_products)(F, Y, w, zeros((F.shape[1] + Y.shape[1] + 3) // 4 * 4 + 1, TILE))


@inlined
def _load(x: Array, i: int, row: Array) -> None:
    for t in range(min(len(row), TILE)):
        x[i, t] = row[t]


@compiled
def _solve_lower(L: Array, K: Array, X: Array, x: Array) -> Array:
    B, M, n = X.shape
    norms = np.zeros((B, n))
    for b in range(B):
        for first in range(0, n, TILE):
            for i in range(M):
                row, norm, inverse = X[b, i, first:], norms[b, first:], 1 / L[b, i, i]
                _load(x, i, K[b, i, first:])
                for j in range(0, i - 3, 4):
                    p, q, r, s = L[b, i, j], L[b, i, j + 1], L[b, i, j + 2], L[b, i, j + 3]
                    for t in range(TILE):
                        x[i, t] -= p * x[j, t] + q * x[j + 1, t] + r * x[j + 2, t] + s * x[j + 3, t]
                for j in range(i - i % 4, i):
                    p = L[b, i, j]
                    for t in range(TILE):
                        x[i, t] -= p * x[j, t]
                for t in range(min(len(row), TILE)):
                    x[i, t] = row[t] = value = inverse * x[i, t]
                    norm[t] += value * value
    return norms


@compiled
def _weighted_products(F: Array, Y: Array, w: Array, x: Array) -> tuple:
    (B, M, n), P, size = F.shape, Y.shape[1], len(x) - 1
    G = np.zeros((B, size, size))
    for b in range(B):
        for first in range(0, n, TILE):
            x[size] = 0.0
            _load(x, size, w[b, first:])
            for i in range(M + P):
                _load(x, i, F[b, i, first:] if i < M else Y[b, i - M, first:])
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
    return G[:, :M, :M], G[:, M : M + P, :M]
