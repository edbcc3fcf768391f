"""Greedy choice of the points that span a covariance matrix."""

import numpy as np
import torch
from numpy import ndarray as Array
from torch import Tensor

from lgoc.numerics.arrays import compiled, on_tensors

TIE = 1 + 1e-6  # within this factor the earlier row wins; else rounding would choose, differently on each device
PANEL = 512  # rows picked between updates of the whole matrix; more would leave the cache


def pivoted_cholesky(K: Tensor, priority: Tensor, tolerance: float, cap: int) -> tuple[Tensor, Tensor]:
    """Pick rows of K (n, n) by unexplained variance times `priority` (n,), down to `tolerance` or up to `cap`.

    Returns their numbers (m,) and the lower Cholesky factor (m, m) of K at them. Only its lower triangle is read,
    and K is used up.
    """
    panels: list[tuple[Tensor, Tensor]] = []
    for room in range(cap, 0, -PANEL):
        panels.append(on_tensors(_panel)(K, priority, tolerance, min(room, PANEL)))
        picks, factor = panels[-1]
        if len(picks) < PANEL or room == PANEL:
            break
        K.addmm_(factor.T, factor, alpha=-1).diagonal()[picks] = 0.0
    chosen, factor = (torch.cat(parts) for parts in zip(*panels, strict=True))
    return chosen, factor[:, chosen].T.tril()


@compiled
def _panel(K: Array, priority: Array, tolerance: float, cap: int) -> tuple:
    """The next picks (m,), and their rows (m, n) of the factor."""
    n = len(K)
    chosen, factor, left = np.zeros(min(cap, n), np.int64), np.zeros((min(cap, n), n)), np.zeros(n)
    for i in range(n):
        left[i] = K[i, i]
    size, row = 0, np.zeros(n)
    while size < len(chosen):
        pick, best = -1, 0.0
        for i in range(n):
            if left[i] > tolerance and left[i] * priority[i] > best:
                pick, best = i, left[i] * priority[i] * TIE
        if pick < 0:
            break
        for i in range(n):
            row[i] = K[max(pick, i), min(pick, i)]
        for m in range(size):
            f = factor[m, pick]
            for i in range(n):
                row[i] -= f * factor[m, i]
        root = np.sqrt(left[pick])
        for i in range(n):
            factor[size, i] = row[i] / root
            left[i] -= factor[size, i] ** 2
        factor[size, pick], left[pick], chosen[size] = root, 0.0, pick
        size += 1
    return chosen[:size], factor[:size]
