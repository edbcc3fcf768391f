"""The linear-quadratic problem of one Gauss-Newton step, with the problem's bounds."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from lgoc.numerics.arrays import TINY, eye, packed, zeros
from lgoc.numerics.memory import remember
from lgoc.numerics.riccati import energy, forward, interior_point, merit_terms, riccati, sensitivities, weigh
from lgoc.problem import Problem

STATE_PRICE, INPUT_PRICE = 1e2, 1e8  # of exceeding a bound by the signal's own size at one sample, in total costs


def lq_gains(jacobian: Tensor, hessian: Tensor, view: Tensor | None = None) -> Tensor:
    """The gains (T, nu, nx) that minimise the cost of deviations."""
    T, nx, nz = jacobian.shape
    view = zeros(0, 0, 0) if view is None else view
    return riccati(jacobian, zeros(T, nx), hessian, zeros(T + 1, nz), zeros(0, nz), zeros(T + 1, 0), view, 0)[0]


def _per_step(hessian: Tensor, steps: int) -> Tensor:
    """A fresh (T+1, nz, nz) copy of a Hessian in either of its shapes."""
    return torch.cat([hessian[:-1].expand(steps, -1, -1), hessian[-1:]])


def _lingering(weights: Tensor, share: float) -> Tensor:
    """Weights (T+1, nu) on saturated inputs that fade, rather than end, where the plan leaves the bound.

    A machine that has fallen behind stays saturated for longer. Gains that count on that input would upset the rest.
    The time constant is a `share` of the time at the bound.
    """
    duration = (weights > 1e-3 * weights.amax(0)).double().sum(0)
    clock = torch.arange(len(weights))[:, None] / (share * duration).clamp_min(0.01)
    return ((weights.log() + clock).cummax(0).values - clock).exp()


@dataclass
class Step:
    change: Tensor  # (T+1, nz)
    energy: float  # of the change
    costate: Tensor  # (T, nx): λ_1 … λ_T
    multipliers: Tensor  # (T+1, m), of the limits
    gap: float  # how far the cost may be from the subproblem's optimum
    merit_terms: Callable[[Tensor, Tensor], tuple[float, float, float]]  # of a `wide` path and its defects


class Limits:
    """All bounds as rows G (m, ·) and levels (T+1, m) on (x_t, u_t), or on (x_t, u_{t−1}, u_t) if rates are bounded.

    `margins` (T+1, nz) tighten the bounds, by a limited share of their distance.
    `calm`, prices (nu,) and a path, adds ½ Σ price · (δu_t − δu_{t−1})² to the cost, for δu the distance to that path.
    """

    def __init__(
        self, problem: Problem, margins: Tensor | None = None, calm: tuple[Tensor, Tensor] | None = None
    ) -> None:
        self.problem, self.rated = problem, calm is not None or bool(problem.u_rate.isfinite().any())
        nx, nu, T, first = problem.nx, problem.nu, problem.horizon, problem.delay
        margins = zeros(T + 1, nx + nu) if margins is None else margins
        reserve = margins[: T - first, nx:].minimum((problem.u_max - problem.u_min)[: T - first] / 4)
        margins, self.reserved = margins[:, :nx].minimum((problem.x_max - problem.x_min) / 16), bool(reserve.any())
        unit = eye(nx + nu * (1 + self.rated))
        rows = [unit[:nx], unit[-nu:], unit[-nu:] - unit[nx : nx + nu]][: 2 + self.rated]
        upper, lower = zeros(2, T + 1, len(unit)) + torch.inf
        upper[1:, :nx], lower[1:, :nx] = (problem.x_max - margins)[1:], -(problem.x_min + margins)[1:]
        upper[first:T, nx : nx + nu], lower[first:T, nx : nx + nu] = (
            problem.u_max[: T - first] - reserve,
            -problem.u_min[: T - first] - reserve,
        )
        if self.rated:
            upper[first + 1 : T, -nu:] = lower[first + 1 : T, -nu:] = problem.u_rate * problem.dt
        levels = torch.cat([upper, lower], 1)
        used = levels.isfinite().any(0)
        self.rows, self.levels = torch.cat([*rows, *(-row for row in rows)])[used], levels[:, used]
        self._level_size = self.levels.nan_to_num(posinf=0.0).abs().amax(0)
        self._price = torch.where(self.rows[:, :nx].any(1), STATE_PRICE, INPUT_PRICE).double()
        self._calm: Tensor | None = None
        if calm is not None:
            rates = unit[-nu:] - unit[nx : nx + nu]
            self._calm, self._around = zeros(T + 1, len(unit), len(unit)), self.wide(calm[1])
            self._calm[first + 1 : T] = rates.T * calm[0] @ rates

    def wide(self, path: Tensor) -> Tensor:
        """The path (T+1, ·) that the rows act on."""
        nx = self.problem.nx
        return torch.cat([path[:, :nx], path[:, nx:].roll(1, 0), path[:, nx:]], 1) if self.rated else path

    def defects(self, path: Tensor, value: Tensor) -> Tensor:
        """How far next states `value` (T, nx) are from the path's, padded to the state of a `wide` one."""
        defects = value - path[1:, : self.problem.nx]
        return packed(pad(defects, (0, self.problem.nu)) if self.rated else defects)

    def values(self, path: Tensor) -> Tensor:
        """G z_t for each step, (T+1, m)."""
        return self.wide(path) @ self.rows.T

    def _size(self, values: Tensor) -> Tensor:
        """A size (m,) for each limit: its level, or the range of its values if that is larger."""
        return torch.maximum(self._level_size, values.amax(0) - values.amin(0))

    def roughness(self, wide: Tensor) -> float:
        """What `calm` adds to the cost."""
        return 0.0 if self._calm is None else energy(self._calm, wide - self._around)

    def stiffened(self, path: Tensor, hessian: Tensor, multipliers: Tensor, scale: float, linger: float) -> Tensor:
        """The Hessian with more weight on signals at their bounds, for designing gains.

        Such states must be held tightly. Such inputs can only back off, which costs in proportion to the multiplier.
        `linger` is the share that `_lingering` takes.
        """
        if not len(self.rows):
            return hessian
        values, nx = self.values(path), self.problem.nx
        size = self._size(values).clamp_min(1e-100)
        near = (-(((self.levels - values).clamp_min(0) / (0.1 * size)) ** 2)).exp()
        states = near * scale / len(path) / (0.03 * size) ** 2 @ self.rows[:, :nx] ** 2
        inputs = near * multipliers / (0.03 * size) @ self.rows[:, -self.problem.nu :] ** 2 * (not self.reserved)
        return _per_step(hessian, len(path) - 1) + torch.cat([states, _lingering(inputs, linger)], 1).diag_embed()

    def step(
        self, wide: Tensor, jacobian: Tensor, defects: Tensor, hessian: Tensor, gradient: Tensor, scale: float,
        tolerance: float, last: Step | None,
    ) -> Step:  # fmt: skip
        """The best change of a path under the linearised dynamics. `scale` is the size of the cost."""
        T, first = len(defects), self.problem.delay
        if self.rated:
            jacobian, hessian, columns = remember(jacobian, hessian, 1, delayed=False)
            gradient = zeros(*wide.shape).index_copy_(1, columns, gradient)
        if self._calm is not None:
            gradient = gradient + weigh(self._calm, wide - self._around)
            hessian = _per_step(hessian, T).add_(self._calm)
        system, values = (jacobian, defects, hessian, gradient), wide @ self.rows.T
        room, held = self.levels - values, last is not None and last.gap > 0
        if not held:
            multipliers, gap = zeros(*room.shape), 0.0
            gains, offsets = riccati(*system, self.rows, multipliers, zeros(0, 0, 0), first)
            change = forward(jacobian, defects, gains, offsets)
        if held or (change @ self.rows.T > room).any():
            size = self._size(values)
            if not size.all():
                size = size.where(size > 0, 1.0 if held else (change @ self.rows.T).abs().amax(0).clamp_min(TINY))
            if last and held:
                start = min(scale, 30 * last.gap)
                warm = last.multipliers + (start * scale) ** 0.5 / T / size
            else:  # multipliers that start too small are slow to grow
                start, warm = scale, multipliers + 10 * scale / T / size
            price, end = self._price * scale / size, max(tolerance / 10, start / 1000)
            change, multipliers, gains, gap = interior_point(*system, self.rows, room, price, warm, first, start, end)
        costates, push, size = sensitivities(jacobian, gains, hessian, gradient, self.rows, multipliers, change)
        terms = partial(merit_terms, jacobian, gains, hessian, costates, push)
        narrow = change[:, columns] if self.rated else change
        return Step(narrow, size, costates[:, : self.problem.nx], multipliers, gap, terms)
