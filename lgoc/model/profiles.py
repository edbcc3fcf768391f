"""The stationary kernels as functions of distance.

Each is written once. A GPU runs it on whole tensors, and the CPU number by number in one compiled pass, which is
several times as fast as torch's passes.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numba.extending import overload
from numpy import ndarray as Array
from numpy.polynomial import Chebyshev, Polynomial
from torch import Tensor

from lgoc.numerics.arrays import compiled, either, on_tensors
from lgoc.numerics.lanes import WIDTH, prefetch

LOG2E = 1 / math.log(2)
FAR = 4000.0  # a squared distance at which κ has vanished
TILE = 256  # points that stay in the cache together

# The series of 2^f. Cut in Chebyshev's basis, eleven terms are exact to rounding for |f| ≤ ½.
_taylor = Polynomial([math.log(2) ** k / math.factorial(k) for k in range(16)])
SERIES = tuple(_taylor.convert([-0.5, 0.5], Chebyshev).cutdeg(10).convert(kind=Polynomial).coef.tolist())


def _clamp(x: Any, low: Any, high: Any) -> Any:
    return x.clamp_min(low).clamp_max(high)


def _exp2(x: Any) -> Any:
    return x.exp2()


@overload(_clamp, inline="always")
def _clamp_number(x: Any, low: Any, high: Any) -> Callable[..., float]:
    def clamp(x: Any, low: Any, high: Any) -> float:
        x = low if x < low else x  # min and max would hide a NaN
        return high if x > high else x

    return clamp


@overload(_exp2, jit_options={"fastmath": {"contract"}})
def _exp2_number(x: Any) -> Callable[..., float]:
    def exp2(x: Any) -> float:
        """2^x for |x| < 1000, in plain arithmetic: a call to the C library would keep the loop from vectorising."""
        whole = np.rint(x)
        f, c = x - whole, SERIES
        series = (c[8] + c[9] * f) + c[10] * (f * f)
        for k in (4, 0):  # four terms at a time, which need not wait for each other
            series = series * ((f * f) * (f * f)) + ((c[k] + c[k + 1] * f) + (c[k + 2] + c[k + 3] * f) * (f * f))
        exponent = np.float64(whole + (2.0**52 + 1023)).view(np.int64) << 52
        return series * np.int64(exponent).view(np.float64)

    return exp2


# The limits keep slow subnormal numbers out of later products, and κ finite where a plant has run so far that
# distances lose all their digits.
@either
def _smooth(s: Any, variance: Any) -> Any:
    return variance * _exp2(_clamp(-LOG2E / 2 * s, -200.0, 0.0))


@either
def _rough(s: Any, variance: Any) -> tuple[Any, Any]:
    s = _clamp(5 * s, 0.0, 2e4)
    r = s**0.5
    decay = variance * _exp2(-LOG2E * r)
    return (1 + r + s * (1 / 3)) * decay, (1 + r) * decay


@compiled
def _in_tiles(
    a: Array, b: Array, length: Array, variance: Array, rough: bool, gate: float, adding: bool, K: Array, D: Array
) -> None:
    (B, m, n), d = K.shape, a.shape[2]
    x, y, s = np.zeros((m, d + 3)), np.zeros((d + 3, TILE)), np.zeros(TILE)  # padded to take four inputs at a time
    for k in range(B):
        size, matrix = variance[k, 0, 0], K[k]
        for first in range(0, n, TILE):
            width = min(TILE, n - first)
            for j in range(d):
                row, factor = b[k % len(b), j, first:], 1 / length[k, 0, j % length.shape[2]]
                for i in range(m):
                    x[i, j] = a[k % len(a), i, j] * factor
                for t in range(width):
                    y[j, t] = row[t] * factor
            for i in range(m):
                for t in range(0, width, WIDTH):
                    prefetch(matrix, i + 1, first + t)
                for j in range(0, d, 4):
                    p0, p1, p2, p3 = x[i, j], x[i, j + 1], x[i, j + 2], x[i, j + 3]
                    for t in range(width):
                        r0, r1, r2, r3 = p0 - y[j, t], p1 - y[j + 1, t], p2 - y[j + 2, t], p3 - y[j + 3, t]
                        s[t] = (s[t] if j else 0.0) + r0 * r0 + r1 * r1 + r2 * r2 + r3 * r3
                for t in range(width if gate else 0):
                    s[t] += gate if x[i, 0] < 0 or y[0, t] < 0 else 0.0
                values, slopes = K[k, i, first:], D[k, i, first:]
                if rough and adding:
                    for t in range(width):
                        values[t] += _rough(s[t], size)[0]
                elif rough:
                    for t in range(width):
                        values[t], slopes[t] = _rough(s[t], size)
                else:
                    for t in range(width):
                        values[t] = _smooth(s[t], size) + (values[t] if adding else 0.0)


def profile(
    a: Tensor, b: Tensor, length: Tensor, variance: Tensor, rough: bool, gated: bool, onto: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """κ and D, each (B, m, n), between points (B or 1, m or n, d), for length scales (B, 1, d or 1) and variances.

    κ is the squared exponential (8), or a Matérn 5/2 if `rough`. Its slope by the squared distance is −½ D, or −⅚ D.
    If `gated`, both vanish where either point is negative. Given a contiguous `onto`, κ is added to it, and D is void.
    """
    if not a.is_cpu:
        K, D = on_any_device(a, b, length, variance, rough, gated)
        return K if onto is None else onto.add_(K), D
    K = a.new_empty(len(variance), a.shape[1], b.shape[1]) if onto is None else onto
    D = torch.empty_like(K) if rough and onto is None else K
    on_tensors(_in_tiles)(a, b.mT, length, variance, rough, FAR * gated, onto is not None, K, D)
    return K, D


def on_any_device(
    a: Tensor, b: Tensor, length: Tensor, variance: Tensor, rough: bool, gated: bool
) -> tuple[Tensor, Tensor]:
    x, y = ((points - a[:, :1]) / length for points in (a, b))  # the product below loses digits far from the origin
    rows, columns = x.square().sum(2, True), y.square().sum(2, True)
    if gated:
        rows, columns = rows + FAR * (a < 0), columns + FAR * (b < 0)
    squares = torch.baddbmm(rows + columns.mT, x, y.mT, alpha=-2)
    return _rough(squares, variance) if rough else (_smooth(squares, variance),) * 2
