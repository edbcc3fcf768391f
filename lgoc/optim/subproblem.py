"""The linear-quadratic problem of one Gauss-Newton step, with the problem's bounds."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from lgoc.costs import weigh
from lgoc.numerics.arrays import TINY, eye, zeros
from lgoc.numerics.memory import remember
from lgoc.numerics.riccati import costate, forward, interior_point, riccati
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


@dataclass
class Step:
    change: Tensor  # (T+1, nz)
    costate: Tensor  # (T, nx): λ_1 … λ_T
    multipliers: Tensor  # (T+1, m), of the limits
    gap: float  # how far the cost may be from the subproblem's optimum
    system: tuple[Tensor, Tensor]  # Jacobian and gains, on the state that includes remembered inputs

    def response(self, defects: Tensor) -> Tensor:
        """How the path (T+1, nz) moves when the gains absorb further defects (T, nx)."""
        jacobian, gains = self.system
        nx, nu = defects.shape[1], gains.shape[1]
        if jacobian.shape[1] == nx:
            return forward(jacobian, defects, gains, zeros(len(defects), nu))
        moved = forward(jacobian, pad(defects, (0, nu)), gains, zeros(len(defects), nu))
        return torch.cat([moved[:, :nx], moved[:, -nu:]], 1)


class Limits:
    """All bounds as rows G (m, ·) and levels (T+1, m) on (x_t, u_t), or on (x_t, u_{t−1}, u_t) if rates are bounded.

    `margins` (T+1, nz) tighten the bounds, by a limited share of their distance.
    `calm` (nu,) is a soft limit on rates: it adds ½ Σ calm · (δu_t − δu_{t−1})² to the cost, for δz = z − `around`.
    """

    def __init__(
        self, problem: Problem, margins: Tensor | None = None, calm: Tensor | None = None, around: Tensor | float = 0.0
    ) -> None:
        self.problem, self.calm, self.around = problem, calm, around
        self.rated = calm is not None or bool(problem.u_rate.isfinite().any())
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
        self.bounded = self.levels.isfinite()
        self._level_size = torch.where(self.bounded, self.levels, 0.0).abs().amax(0)
        self._price = torch.where(self.rows[:, :nx].any(1), STATE_PRICE, INPUT_PRICE).double()

    def values(self, path: Tensor) -> Tensor:
        """G z_t for each step, (T+1, m)."""
        if self.rated:
            nx = self.problem.nx
            path = torch.cat([path[:, :nx], path[:, nx:].roll(1, 0), path[:, nx:]], 1)
        return path @ self.rows.T

    def _size(self, values: Tensor) -> Tensor:
        """A size (m,) for each limit: its level, or the range of its values if that is larger."""
        return torch.maximum(self._level_size, values.amax(0) - values.amin(0))

    def roughness(self, path: Tensor) -> float:
        """What `calm` adds to the cost, for a path less `around`."""
        if self.calm is None:
            return 0.0
        return float(path[self.problem.delay : -1, self.problem.nx :].diff(dim=0).square().sum(0) @ self.calm) / 2

    def stiffened(self, path: Tensor, hessian: Tensor, multipliers: Tensor, scale: float) -> Tensor:
        """The Hessian with more weight on signals at their bounds, for designing gains.

        Such states must be held tightly. Such inputs can only back off, which costs in proportion to the multiplier.
        """
        if not len(self.rows):
            return hessian
        values, nx = self.values(path), self.problem.nx
        size = self._size(values).clamp_min(1e-100)
        near = (-(((self.levels - values).clamp_min(0) / (0.1 * size)) ** 2)).exp()
        states = near * scale / len(path) / (0.03 * size) ** 2 @ self.rows[:, :nx] ** 2
        inputs = near * multipliers / (0.03 * size) @ self.rows[:, -self.problem.nu :] ** 2 * (not self.reserved)
        return _per_step(hessian, len(path) - 1) + torch.cat([states, inputs], 1).diag_embed()

    def step(
        self, path: Tensor, jacobian: Tensor, defects: Tensor, hessian: Tensor, gradient: Tensor, scale: float,
        tolerance: float, last: Step | None,
    ) -> Step:  # fmt: skip
        """The best change of `path` under the linearised dynamics. `scale` is the size of the cost."""
        (T, nx), first = defects.shape, self.problem.delay
        jacobian, hessian, columns = remember(jacobian, hessian, self.rated, delayed=False)
        if self.rated:
            defects = pad(defects, (0, self.problem.nu))
            gradient = zeros(T + 1, jacobian.shape[2]).index_copy_(1, columns, gradient)
        if self.calm is not None:
            rates = torch.cat([zeros(self.problem.nu, nx), -eye(self.problem.nu), eye(self.problem.nu)], 1)
            weights = zeros(T + 1, self.problem.nu)
            weights[first + 1 : T] = self.calm
            inputs = (path - self.around)[:, nx:]
            gradient += (weights * (inputs - inputs.roll(1, 0))) @ rates
            hessian = _per_step(hessian, T)
            hessian[first + 1 : T] += rates.T * self.calm @ rates
        multipliers, gap = zeros(*self.levels.shape), 0.0
        values = self.values(path)
        room, held = self.levels - values, last is not None and last.gap > 0
        if not held:
            gains, offsets = riccati(
                jacobian, defects, hessian, gradient, self.rows, multipliers, zeros(0, 0, 0), first
            )
            change = forward(jacobian, defects, gains, offsets)
        if held or (change @ self.rows.T > room).any():
            size = self._size(values)
            size = torch.where(size > 0, size, 1.0 if held else (change @ self.rows.T).abs().amax(0).clamp_min(TINY))
            start = min(scale, 30 * last.gap) if last and held else scale
            warm = (start * scale) ** 0.5 / T / size + (last.multipliers if last else multipliers)
            price, end = self._price * scale / size, max(tolerance / 10, start / 1000)
            change, multipliers, gains, gap = interior_point(
                jacobian, defects, hessian, gradient, self.rows, room, price, warm, first, start, end
            )
        slope = gradient + weigh(hessian, change) + multipliers @ self.rows
        costates = costate(jacobian, slope, gains)[1:, :nx]
        return Step(change[:, columns] if self.rated else change, costates, multipliers, gap, (jacobian, gains))
