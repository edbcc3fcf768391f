"""The cost (3a), and its derivatives (4a) along a path."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from lgoc.errors import LgocError
from lgoc.numerics.arrays import as_tensor, join, per_step, zeros
from lgoc.numerics.riccati import weigh


class PathCost(Protocol):
    """A cost bound to the sizes of one problem."""

    reference: Tensor | None  # the path that it prefers, if it names one

    def value(self, path: Tensor) -> Tensor:
        """J of a path (T+1, nz)."""

    def gradient(self, path: Tensor) -> Tensor:
        """Rows (a_t, b_t) of (4a), as (T+1, nz)."""

    def hessian(self, path: Tensor) -> Tensor:
        """Positive semidefinite curvature (T+1, nz, nz), or (2, nz, nz) if all stages share theirs."""


class TrackingCost:
    """Σ ‖x_t − x_ref,t‖²_Q + ‖u_t − u_ref,t‖²_R + ‖x_T − x_ref,T‖²_Qf.

    A weight is a number, a diagonal or a matrix; Q and R may also hold one per step. Qf defaults to the last Q.
    A reference is one row or a row per step.
    """

    def __init__(self, Q: Any, R: Any, Qf: Any = None, x_ref: Any = None, u_ref: Any = None) -> None:
        self.Q, self.R = as_tensor(Q, "Q"), as_tensor(R, "R")
        self.Qf = None if Qf is None else as_tensor(Qf, "Qf")
        self.x_ref = as_tensor(0.0 if x_ref is None else x_ref, "x_ref")
        self.u_ref = as_tensor(0.0 if u_ref is None else u_ref, "u_ref")

    def bind(self, nx: int, nu: int, horizon: int) -> PathCost:
        Q, R = _matrices(self.Q, "Q", horizon, nx), _matrices(self.R, "R", horizon, nu)
        hessian = zeros(max(len(Q), len(R)) + 1, nx + nu, nx + nu)
        hessian[:-1, :nx, :nx], hessian[:-1, nx:, nx:] = 2 * Q, 2 * R
        hessian[-1, :nx, :nx] = 2 * (Q if self.Qf is None else _matrices(self.Qf, "Qf", 1, nx))[-1]
        reference = join(per_step(self.x_ref, "x_ref", horizon + 1, nx), per_step(self.u_ref, "u_ref", horizon, nu))
        return _Quadratic(hessian, reference)


def _matrices(weight: Tensor, name: str, steps: int, size: int) -> Tensor:
    """Any form of a weight as (1 or steps, size, size)."""
    shape = tuple(weight.shape)
    if shape in ((), (size,)):
        weight = weight.expand(size).diag()[None]
    elif shape == (size, size) and (steps != size or torch.equal(weight, weight.T)):
        weight = weight[None]
    elif shape == (steps, size) or (size == 1 and shape == (steps,)):
        weight = weight.reshape(steps, size).diag_embed()
    elif shape != (steps, size, size):
        expected = f"({size},), ({size}, {size}), ({steps}, {size}) or ({steps}, {size}, {size})"
        raise LgocError(f"{name} must have shape {expected}, got {shape}")
    if not weight.isfinite().all():
        raise LgocError(f"{name} holds NaN or inf")
    weight = (weight + weight.mT) / 2
    if torch.linalg.eigvalsh(_unit_diagonal(weight)[0]).min() < -1e-9:
        raise LgocError(f"{name} must be positive semidefinite")
    return weight


def _unit_diagonal(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Symmetric matrices (n, m, m) freed of their units, and the factors (m, m) that restore them."""
    root = matrices.diagonal(dim1=1, dim2=2).abs().amax(0).sqrt()
    root = torch.where(root > 0, root, 1.0)
    return matrices / root.outer(root), root.outer(root)


class _Quadratic:
    def __init__(self, hessian: Tensor, reference: Tensor) -> None:
        self._hessian, self._reference = hessian, reference
        self.reference: Tensor | None = reference
        self._weigh: Callable[[Tensor], Tensor] = partial(weigh, hessian)
        if hessian.count_nonzero() == hessian.diagonal(dim1=1, dim2=2).count_nonzero():
            self._weigh = weigh(hessian, torch.ones_like(reference)).mul

    def value(self, path: Tensor) -> Tensor:
        error = path - self._reference
        return self._weigh(error).flatten() @ error.flatten() / 2

    def gradient(self, path: Tensor) -> Tensor:
        return self._weigh(path - self._reference)

    def hessian(self, path: Tensor) -> Tensor:
        return self._hessian


class Cost:
    """Σ stage(x_t, u_t, t) + terminal(x_T), from twice differentiable torch functions that need not be convex.

    Each takes one state (nx,) and returns one number. t is the sample number as an integer tensor of shape (1,),
    so `reference[t]` picks a row.
    """

    def __init__(
        self, stage: Callable[[Tensor, Tensor, Tensor], Tensor], terminal: Callable[[Tensor], Tensor] | None = None
    ) -> None:
        self.stage, self.terminal = stage, terminal or (lambda x: x.new_zeros(()))

    def bind(self, nx: int, nu: int, horizon: int) -> PathCost:
        return _General(self, nx, horizon)


class _General:
    reference: Tensor | None = None

    def __init__(self, cost: Cost, nx: int, horizon: int) -> None:
        self._stages = torch.vmap(lambda z, t: cost.stage(z[:nx], z[nx:], t).reshape(()))
        self._terminal = torch.vmap(lambda z: cost.terminal(z[:nx]).reshape(()))
        self._t = torch.arange(horizon)[:, None]

    def value(self, path: Tensor) -> Tensor:
        with torch.set_grad_enabled(path.requires_grad):
            return self._stages(path[:-1], self._t).sum() + self._terminal(path[-1:]).sum()

    def gradient(self, path: Tensor) -> Tensor:
        return torch.autograd.functional.vjp(self.value, path)[1]

    def hessian(self, path: Tensor) -> Tensor:
        # Stages are independent, so summing the gradient over time leaves one small Jacobian per stage.
        def summed(path: Tensor) -> Tensor:
            return torch.autograd.functional.vjp(self.value, path, create_graph=True)[1].sum(0)

        hessian, units = _unit_diagonal(torch.autograd.functional.jacobian(summed, path).transpose(0, 1).nan_to_num())
        values, vectors = torch.linalg.eigh(hessian)
        # Mirroring negative curvature keeps each step a descent; the floor keeps flat stages from unbounded steps.
        return (vectors * values.abs().clamp_min(1e-6)[:, None]) @ vectors.mT * units * _used(hessian)


def _used(hessian: Tensor) -> Tensor:
    """A mask (nz, nz) of the signals in which the cost has any curvature."""
    used = hessian.abs().amax((0, 1)) > 0
    return used[:, None] & used
