"""Problem (14) by Gauss-Newton multiple shooting: linear in the horizon, with no sequential rollout of the model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lgoc.costs import PathCost
from lgoc.numerics.arrays import TINY
from lgoc.numerics.dynamics import Dynamics
from lgoc.numerics.riccati import energy, weigh
from lgoc.optim.step_sizes import Armijo
from lgoc.optim.subproblem import Limits, Step

MEMORY = 3  # earlier steps that extrapolation draws on
NEAR = 1e-4  # with this share of the cost left to gain, the rate and the active bounds have settled
FASTEST = 0.05  # no step is expected to leave less than this share of what remains to be gained


@dataclass
class Tethered:
    """A cost plus `weight` times the energy of the distance to an anchor: a step of about 1 / (1 + weight)."""

    cost: PathCost
    anchor: Tensor
    weight: float
    reference: Tensor | None = None

    def __post_init__(self) -> None:
        self._pull = self.weight * self.cost.hessian(self.anchor)

    def value(self, path: Tensor) -> Tensor:
        return self.cost.value(path) + energy(self._pull, path - self.anchor)

    def gradient(self, path: Tensor) -> Tensor:
        return self.cost.gradient(path) + weigh(self._pull, path - self.anchor)

    def hessian(self, path: Tensor) -> Tensor:
        return self.cost.hessian(path) + self._pull


class Solution:
    """One start on its way to a local optimum. `path`, `value` and `jacobian` describe the last accepted point."""

    value: Tensor
    jacobian: Tensor
    hessian: Tensor
    merit: float

    def __init__(self, guess: Tensor, cost: PathCost, limits: Limits, search: Armijo, tolerance: float) -> None:
        self.objective, self.limits, self.search, self.tolerance = cost, limits, search, tolerance
        self.path = self.trial = guess
        self.step: Step | None = None
        self.status = "running"  # then "converged", "stuck" or "not finite"
        self.cost = self.remaining = self.infeasibility = math.inf
        self.size, self.stiffness, self.floor = 1.0, 1.0, TINY
        self.final = False  # whether, at the rate so far, the trial point meets the tolerance
        self.recent: list[tuple[Tensor, Tensor]] = []  # paths and their steps, while those keep falling short

    def _extrapolated(self) -> Tensor:
        """Anderson's mixture of the recent steps: the one whose step would be the smallest."""
        paths, changes = (torch.stack(part) for part in zip(*self.recent, strict=True))
        turns = changes.diff(dim=0)
        weighted = torch.stack([weigh(self.hessian, turn).flatten() for turn in turns])
        shares = torch.linalg.pinv(weighted @ turns.flatten(1).T, hermitian=True) @ (weighted @ changes[-1].flatten())
        return paths[-1] + changes[-1] - torch.tensordot(shares, paths.diff(dim=0) + turns, 1)

    def _merit(self, wide: Tensor, cost: float, defects: Tensor) -> float:
        """The Lagrangian, plus what closing the defects costs: to second order, the cost of a closed-loop rollout."""
        assert self.step
        self._closing, pressure, self._repair = self.step.merit_terms(wide, defects)
        return cost + self._closing + pressure + self._repair

    def advance(self, value: Tensor, jacobian: Tensor | None) -> None:
        """Judge the trial point by the dynamics there, and set the next one. A `final` one needs no Jacobian."""
        jacobian, self.final = None if jacobian is None else jacobian.contiguous(), False
        wide, defects = self.limits.wide(self.trial), self.limits.defects(self.trial, value)
        cost = float(self.objective.value(self.trial)) + self.limits.roughness(wide)
        finite = math.isfinite(cost + float(defects.sum()) + (0.0 if jacobian is None else float(jacobian.sum())))
        if self.step:
            change = self._merit(wide, cost, defects) - self.merit if finite else math.inf
            if not self.search.accepts(change - 1e-13 * abs(self.merit), self.size, -2 * self.remaining):
                self.size *= 1.0 if self.recent else self.search.shrink  # the plain step has not been tried
                self.recent = []
                self.trial = self.path + self.size * self.step.change
                self.status = "running" if self.size > 1e-4 else "stuck"
                return
            # The curvature met along this step, relative to the one assumed, corrects the next.
            met = (change + 2 * self.size * self.remaining) / (self.size**2 * self.remaining + TINY)
            if not self.recent:
                self.stiffness = min(max(1.0, self.stiffness * min(max(met, 0.3), 4.0) ** 0.75), 1e4)
            short = self.size == self.stiffness == 1 and met < 0.7
            self.recent = (self.recent[-MEMORY:] or [(self.path, self.step.change)]) if short else []
        elif not finite:
            self.status = "not finite"
            return
        self.path, self.cost, self.value = self.trial, cost, value
        if jacobian is None or self._plan(wide, defects, jacobian):
            self.status, self.cost = "converged", cost + self._closing  # with defects closed
        self.infeasibility = self._repair

    def _plan(self, wide: Tensor, defects: Tensor, jacobian: Tensor) -> bool:
        """Set the step from the accepted point, and tell whether it is too small to take."""
        self.jacobian, self.hessian = jacobian, self.stiffness * self.objective.hessian(self.path)
        scale, gradient = max(abs(self.cost), self.floor), self.objective.gradient(self.path)
        wanted, before = self.tolerance * scale, self.remaining if self.step and self.size == 1 else 0.0
        step = self.step = self.limits.step(wide, jacobian, defects, self.hessian, gradient, scale, wanted, self.step)
        self.merit = self._merit(wide, self.cost, defects)
        self.remaining = step.energy + self._repair
        if not math.isfinite(self.remaining):
            self.status, self.remaining = "not finite", math.inf
            return False
        if self.floor == TINY:  # a cost that may end near zero needs another yardstick
            self.floor = max(1e-6 * self.remaining, 2 * TINY)
        self.size, self.trial = 1.0, self.path + step.change
        left = self.remaining * self.stiffness
        if left + step.gap <= wanted:
            return True
        near = left + step.gap <= NEAR * scale
        self.final = near and left * max(self.remaining / (before + TINY), FASTEST) + step.gap <= wanted
        self.recent = [*self.recent, (self.path, step.change)] if self.recent and (near or not step.gap) else []
        if self.recent:
            self.trial = self._extrapolated()
            self.final &= not self.limits.problem.violation(self.trial)  # the mixture knows no bounds
        return False

    @property
    def rank(self) -> tuple[bool, float, float]:
        """Lower is better: first obey the dynamics, then the bounds, then cost little."""
        broken = not self.infeasibility <= 1e-3 * max(abs(self.cost), self.floor)
        return broken, max(self.limits.problem.violation(self.path), 1e-3), self.cost


def solve(
    dynamics: Dynamics,
    cost: PathCost,
    limits: Limits,
    guesses: Sequence[Tensor],
    search: Armijo,
    tolerance: float = 1e-6,
    iterations: int = 100,
) -> list[Solution]:
    """The distinct local optima reached from the guessed paths, best first. Guesses need not obey the dynamics.

    All starts share each call of the model, because a call costs little more for many points than for few.
    """
    solutions = [Solution(guess, cost, limits, search, tolerance) for guess in guesses]
    steps = limits.problem.steps
    for iteration in range(iterations):
        running = [s for s in solutions if s.status == "running"]
        if not running:
            break
        rows = torch.cat([s.trial[:-1] for s in running]), torch.cat([steps] * len(running))
        values, jacobians = (dynamics.step(*rows), None) if all(s.final for s in running) else dynamics.linearise(*rows)
        for number, solution in enumerate(running):
            own = slice(number * len(steps), (number + 1) * len(steps))
            solution.advance(values[own], None if jacobians is None else jacobians[own])
        if iteration % 3 == 2 and len(solutions) > 1:
            solutions = _distinct(solutions)
    return sorted(_distinct(solutions), key=lambda s: s.rank)


def _distinct(solutions: list[Solution]) -> list[Solution]:
    """Drop starts that failed, or that have joined a more advanced one."""
    kept: list[Solution] = []
    for s in sorted(solutions, key=lambda s: s.remaining):
        if s.status != "not finite" and not any(
            energy(k.hessian, s.path - k.path) < 0.02 * k.stiffness * max(abs(k.cost), k.floor) for k in kept
        ):
            kept.append(s)
    return kept
