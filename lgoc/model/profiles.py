"""The stationary kernels as functions of distance.

Each is written once. A GPU runs it on whole tensors, and the CPU number by number in one compiled pass, which is up to
three times as fast as torch's passes.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numba.extending import overload, register_jitable
from numpy import ndarray as Array
from torch import Tensor

from lgoc.numerics.arrays import FAST, compiled

LOG2E = 1 / math.log(2)
SERIES = tuple(math.log(2) ** k / math.factorial(k) for k in range(13))  # of 2^f; exact to rounding for |f| ≤ ½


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
        f, c, series = x - whole, SERIES, SERIES[12]
        for k in (8, 4, 0):  # four terms at a time, which need not wait for each other
            series = series * ((f * f) * (f * f)) + ((c[k] + c[k + 1] * f) + (c[k + 2] + c[k + 3] * f) * (f * f))
        exponent = np.float64(whole + (2.0**52 + 1023)).view(np.int64) << 52
        return series * np.int64(exponent).view(np.float64)

    return exp2


# The limits keep slow subnormal numbers out of later products, and κ finite where a plant has run so far that
# distances lose all their digits.
@register_jitable(**FAST)
def _smooth(s: Any, variance: Any) -> Any:
    return variance * _exp2(_clamp(-LOG2E / 2 * s, -200.0, 0.0))


@register_jitable(**FAST)
def _rough(s: Any, variance: Any) -> tuple[Any, Any]:
    s = _clamp(5 * s, 0.0, 2e4)
    r = s**0.5
    decay = variance * _exp2(-LOG2E * r)
    return (1 + r + s * (1 / 3)) * decay, (1 + r) * decay


@compiled
def _on_cpu(K: Array, D: Array, variance: Array, rough: bool) -> None:
    for b in range(len(K)):
        k, d, size = K[b].ravel(), D[b].ravel(), variance[b, 0, 0]
        if rough:
            for i in range(len(k)):
                k[i], d[i] = _rough(k[i], size)
        else:
            for i in range(len(k)):
                k[i] = _smooth(k[i], size)


def profile(squares: Tensor, variance: Tensor, rough: bool) -> tuple[Tensor, Tensor]:
    """κ and D at the squared distances (B, m, n), which it may overwrite, for variances (B, 1, 1).

    κ is the squared exponential (8), or a Matérn 5/2 if `rough`. Its slope by the squared distance is −½ D, or −⅚ D.
    """
    if not squares.is_cpu:
        return on_any_device(squares, variance, rough)
    K = squares.contiguous()
    D = torch.empty_like(K) if rough else K
    _on_cpu(*(part.detach().numpy() for part in (K, D, variance)), rough)
    return K, D


def on_any_device(squares: Tensor, variance: Tensor, rough: bool) -> tuple[Tensor, Tensor]:
    return _rough(squares, variance) if rough else (_smooth(squares, variance),) * 2
