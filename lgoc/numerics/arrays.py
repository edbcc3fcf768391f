"""Float64 tensors, and the bridge from them to Numba."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from numba.extending import register_jitable
from torch import Tensor

from lgoc.errors import LgocError

TINY = 1e-300

# Reassociation lets the small dot products vectorise; NaN and inf keep their meaning.
FAST = {"error_model": "numpy", "fastmath": {"reassoc", "contract"}}
compiled = numba.njit(cache=True, no_cfunc_wrapper=True, **FAST)
fused = numba.njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **FAST)  # for their helpers
either = register_jitable(**FAST)  # for formulas that serve on tensors and, in compiled functions, on numbers


def on_tensors(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let a compiled function take and return tensors. Contiguous ones share their memory with it."""

    def call(*args: Any) -> Any:
        result = function(*(packed(a).numpy() if isinstance(a, Tensor) else a for a in args))
        return tuple(map(_from_numpy, result)) if isinstance(result, tuple) else _from_numpy(result)

    return call


def packed(array: Tensor) -> Tensor:
    """`contiguous`, past the transposing copy that torch picks for a matrix: on thin ones that is four times slower."""
    return array if array.is_contiguous() else array[None].contiguous()[0]


def _from_numpy(value: Any) -> Any:
    return torch.from_numpy(value) if isinstance(value, np.ndarray) else value


def as_tensor(value: Any, name: str) -> Tensor:
    """Copy a number, list, array or tensor to float64 on the CPU."""
    if isinstance(value, Tensor):
        return value.detach().to("cpu", torch.float64, copy=True, memory_format=torch.contiguous_format)
    try:
        return torch.from_numpy(np.array(_detached(value), dtype=np.float64, order="C"))
    except (TypeError, ValueError) as error:
        raise LgocError(f"{name} must be a rectangular array of numbers: {error}") from None


def _detached(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().cpu().numpy()
    return [_detached(v) for v in value] if isinstance(value, list | tuple) else value


def per_step(value: Any, name: str, steps: int, size: int, *, finite: bool = True) -> Tensor:
    """Broadcast a number, one row or a row per step to (steps, size)."""
    array = as_tensor(value, name)
    if size == 1 and array.shape == (steps,):
        array = array[:, None]
    if array.shape not in ((), (size,), (1, size), (steps, size)):
        raise LgocError(f"{name} must have shape ({size},) or ({steps}, {size}), got {tuple(array.shape)}")
    if array.isnan().any() or (finite and array.isinf().any()):
        raise LgocError(f"{name} holds NaN{' or inf' if finite else ''}")
    return array.expand(steps, size)


def zeros(*shape: int) -> Tensor:
    return torch.zeros(shape, dtype=torch.float64)


def eye(size: int) -> Tensor:
    return torch.eye(size, dtype=torch.float64)


def normal(rng: np.random.Generator, *shape: int) -> Tensor:
    return torch.from_numpy(rng.standard_normal(shape))


def rms(rows: Tensor) -> Tensor:
    """Root mean square down the first axis."""
    return rows.square().mean(0).sqrt()


def robust_rms(rows: Tensor) -> Tensor:
    """Equal to `rms` on Gaussian rows, but unmoved by outliers."""
    return rows.abs().nanmedian(0).values / 0.6745


def correlation(a: Tensor, b: Tensor) -> Tensor:
    """Of each column of a with the same column of b, about zero."""
    return (a * b).sum(0) / (a.norm(dim=0) * b.norm(dim=0) + TINY)


def join(states: Tensor, inputs: Tensor) -> Tensor:
    """The path (T+1, nz) of states (T+1, nx) and inputs (T, nu)."""
    nx = states.shape[1]
    path = states.new_empty(len(states), nx + inputs.shape[1])
    path[:, :nx], path[:-1, nx:], path[-1, nx:] = states, inputs, 0.0
    return path


def despiked(rows: Tensor, width: int = 3) -> Tensor:
    """A running median down the rows (n, d): spikes of up to `width` rows vanish, and edges stay."""
    neighbours = torch.arange(len(rows))[:, None] + torch.arange(-width, width + 1)
    return rows[neighbours.clamp(0, len(rows) - 1)].median(1).values


def stretch(knots: Tensor, steps: int) -> Tensor:
    """Interpolate (batch, knots, n) linearly to (batch, steps, n)."""
    return torch.nn.functional.interpolate(knots.mT, steps, mode="linear", align_corners=True).mT
