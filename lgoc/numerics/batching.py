"""From a function of one point to one of many, which run along the last axis.

Most models are written component by component, and so take columns as they are. That is up to twice as fast as vmap.
"""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lgoc.numerics.arrays import normal
from lgoc.numerics.integrators import Field


def batching(core: Field) -> Callable[[Field], Field]:
    """A decorator that gives columns x (nx, n) and u (nu, n) to `core`, or to a function that integrates it."""
    direct = cache(partial(takes_columns, core))

    def batched(function: Field) -> Field:
        mapped = torch.vmap(lambda x, u: function(x, u), in_dims=1)  # on each call, it prints a function with no name
        # A single column would not survive squeeze().
        return lambda x, u: function(x, u) if x.shape[1] > 1 and direct(len(x), len(u)) else mapped(x, u).T

    return batched


def takes_columns(function: Field, nx: int, nu: int) -> bool:
    """Whether every torch operation in `function` treats columns one by one, and as it treats a single point.

    Equal results would not show that: a sum over contacts, say, is zero on most points.
    """
    n = nx + nu + 1  # a length that neither x nor u has
    z = normal(np.random.default_rng(0), nx + nu, n)
    z[:, 1], z[:, 2] = 1e3 * z[:, 1], -1e3 * z[:, 1]  # far out to both sides, past any threshold
    try:
        together = _Trace(function, z.clone().split([nx, nu]), n).results
        return all(
            not mistakable
            and many.shape == one.shape + (n,) * wide
            and torch.allclose(many[..., column] if wide else many, one, rtol=1e-9, atol=0.0, equal_nan=True)
            for column in range(3)
            for (many, wide), (one, mistakable) in zip(
                together, _Trace(function, z[:, column].clone().split([nx, nu]), n).results, strict=True
            )
        )
    except Exception:
        return False


class _Trace(TorchFunctionMode):
    """Each tensor that a call computes, and whether one that went into it had a last axis of length n."""

    def __init__(self, function: Field, point: tuple[Tensor, ...], n: int) -> None:
        self.n, self.results = n, list[tuple[Tensor, bool]]()
        with self, torch.no_grad():
            value = function(*point)
        self._note(value, point)

    def __torch_function__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        self._note(result, [args, list((kwargs or {}).values())])
        return result

    def _note(self, result: Any, arguments: Any) -> None:
        wide = any(tensor.shape[-1:] == (self.n,) for tensor in _tensors(arguments))
        self.results += [(tensor, wide) for tensor in _tensors(result)]


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for part in value:
            yield from _tensors(part)
