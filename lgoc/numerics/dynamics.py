"""Dynamics evaluated and linearised at many points at once."""

from collections.abc import Callable
from typing import Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from lgoc.errors import LgocError
from lgoc.numerics.arrays import packed
from lgoc.numerics.batching import batching
from lgoc.numerics.integrators import Discretized, Field, chain_rule, one_stage
from lgoc.numerics.reverse import Reverse

BLOCK = 2**19  # numbers in one call of a model; with more, its temporaries leave the cache


@runtime_checkable
class Dynamics(Protocol):
    """x⁺ = f(z, t) for rows z (n, nz) at sample numbers t (n,). A negative t means outside any trial."""

    def step(self, z: Tensor, t: Tensor) -> Tensor:
        """Next states (n, nx)."""

    def linearise(self, z: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        """Next states (n, nx) and Jacobians (n, nx, nz), as in (4b)."""


class Autograd:
    """A torch function of one state and one input, batched, and differentiated by autograd.

    Points run along the last axis inside, where elementwise operations are fastest; the results are views of that.
    """

    def __init__(self, function: Field, nx: int) -> None:
        def field(x: Tensor, u: Tensor) -> Tensor:
            return function.field(x, u).expand_as(x) if isinstance(function, Discretized) else function(x, u)

        batched = batching(field)
        self.function, self._field, self.nx = batched(function), batched(field), nx
        self._reverse, self._jacobians = Reverse(self._field), self._whole
        self._block = max(1, BLOCK // nx**2)  # the backward pass holds nx² numbers per point
        if isinstance(function, Discretized):
            self._scheme, self._jacobians = function, self._staged if len(function.stages) > 1 else self._euler
            self._block = max(64, self._block // len(function.stages))

    def step(self, z: Tensor, t: Tensor) -> Tensor:
        if z.numel() > BLOCK:
            return torch.cat([self.step(rows, t) for rows in z.split(BLOCK // z.shape[1])])
        with torch.no_grad():
            return self.function(*self._columns(z)).T

    def linearise(self, z: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        if len(z) <= self._block:
            return self._jacobians(*self._columns(z))
        values, jacobians = zip(*(self.linearise(rows, t) for rows in z.split(self._block)), strict=True)
        return torch.cat(values), torch.cat(jacobians)

    def _columns(self, z: Tensor) -> tuple[Tensor, Tensor]:
        columns = z.detach().T if z.stride(0) == 1 else packed(z.detach().T)
        return columns[: self.nx], columns[self.nx :]

    def _whole(self, x: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        value, slopes = self._reverse(x, u)
        return value.T, one_stage(*slopes, 1.0, 0.0).permute(2, 0, 1)

    def _euler(self, x: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        (slope, slopes), h = self._reverse(x, u), self._scheme.stages[0][1]
        return x.add(slope, alpha=h).T, one_stage(*slopes, h, 1.0).permute(2, 0, 1)

    def _staged(self, x: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        """Torch's cost lies in the number of operations, so all stages share one backward pass through the field."""
        with torch.inference_mode():
            points = self._scheme.points(self._field, x, u)
        value, slopes = self._reverse(torch.cat(points, 1), torch.cat([u] * len(points), 1))
        by_stage = value.chunk(len(points), 1)
        value = self._scheme.march(lambda number, _: by_stage[number], x)
        return value.T, chain_rule(*slopes, np.array(self._scheme.stages))


class Differences:
    """A black box from rows (n, nz) to next states (n, nx), differentiated by central differences."""

    def __init__(self, function: Callable[[Tensor], Tensor], relative_step: float = 1e-6) -> None:
        self.function, self.relative_step = function, relative_step

    def step(self, z: Tensor, t: Tensor) -> Tensor:
        return self.function(z)

    def linearise(self, z: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        steps = self.relative_step * z.abs().amax(0).clamp_min(1.0)
        columns = [(self.function(z + h) - self.function(z - h)) / (2 * h.sum()) for h in steps.diag()]
        return self.function(z), torch.stack(columns, 2)


class Shifted:
    """Dynamics plus offsets (T, nx) that depend on time alone."""

    def __init__(self, base: Dynamics, offsets: Tensor) -> None:
        self.base, self.offsets = base, offsets

    def step(self, z: Tensor, t: Tensor) -> Tensor:
        return self.base.step(z, t) + self.offsets[t]

    def linearise(self, z: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        value, jacobian = self.base.linearise(z, t)
        return value + self.offsets[t], jacobian


def check_function(function: Field, x: Tensor, u: Tensor, name: str) -> None:
    """Raise a clear error unless `function` maps (x, u) to a finite state and autograd sees all of it."""
    try:
        value = function(x.clone(), u.clone())
    except Exception as error:
        raise LgocError(f"{name} failed on a float64 state ({len(x)},) and input ({len(u)},): {error}") from error
    if not isinstance(value, Tensor) or value.shape != x.shape:
        got = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
        raise LgocError(f"{name} must return a torch tensor of shape ({len(x)},), got {got}")
    if not value.isfinite().all():
        raise LgocError(f"{name} returns NaN or inf at the start state: {value.tolist()}")
    dynamics, t = Autograd(function, len(x)), torch.zeros(1)
    # Near the start but off it, since models often have a kink exactly at rest.
    z = torch.cat([x, u])[None]
    z = z + 1e-3 * torch.where(z == 0, 1.0, z.abs()) * torch.linspace(0.5, 1, z.shape[1])
    try:
        value, jacobian = dynamics.linearise(z, t)
    except Exception as error:
        raise LgocError(
            f"torch cannot differentiate {name}. Build its result with torch.stack and branch with torch.where; "
            f"avoid NumPy, math, .item() and torch.tensor([...]) of states. Torch said: {str(error).split('. ')[0]}"
        ) from error
    if value.dtype != torch.float64:
        raise LgocError(f"{name} must return float64, got {value.dtype}")
    for column, h in enumerate((1e-5 * z[0].abs()).diag()):
        change = dynamics.step(z + h, t) - dynamics.step(z - h, t)
        if ((change - 2 * jacobian @ h).abs() > 0.05 * change.abs() + 1e-10 * value.abs().max()).any():
            raise LgocError(
                f"torch cannot differentiate {name}: autograd and finite differences disagree on component "
                f"{column} of (x, u). Look for .detach(), torch.no_grad() or float32"
            )
