"""From a solution on the model to a plan, and to what the model's errors and the sensors' noise will do to it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from torch import Tensor

from lgoc.experiment import Plan
from lgoc.numerics.arrays import TINY, normal, zeros
from lgoc.numerics.riccati import energy
from lgoc.numerics.rollout import follow_linear
from lgoc.optim import feedback
from lgoc.optim.review import Review
from lgoc.optim.shooting import Solution
from lgoc.optim.situation import Situation

SAMPLES = 16  # posterior draws behind each forecast
CAUTION = 0.5  # weight of the expected extra cost; below one, since a miss also teaches the model
GUESSED = 0.1  # relative error of a model that no data have tested
SOFTER = (0.1, 0.01)  # shares of the usual stiffness at state bounds, for such a model
LINGER = 0.1  # how much longer than planned an input may stay saturated, on a path far from any that was tried

Sampler = Callable[[Plan, Tensor], tuple[float, Tensor]]  # from a plan and Jacobians to its risk and spread


@dataclass
class Candidate:
    solution: Solution
    plan: Plan
    path: Tensor
    cost: float  # on the model; infinite if the plan cannot be followed
    risk: float  # expected extra cost
    spread: Tensor  # (T+1, nx) standard deviation of the states
    tether: float
    refusal: str | None  # why gains cannot hold the plant to it

    @property
    def broken(self) -> bool:
        return math.isinf(self.cost) or self.refusal is not None

    @property
    def score(self) -> float:
        return self.cost + CAUTION * self.risk

    @property
    def rank(self) -> tuple[bool, float, float]:
        return self.broken, self.solution.rank[1], self.score


def to_plan(solution: Solution, gains: Tensor, shift: Tensor | float = 0.0) -> tuple[Plan, Tensor]:
    """The plan and path that follow a solution plus `shift`, with the last defects closed and input bounds exact."""
    problem, aim = solution.limits.problem, solution.path + shift
    rough = Plan(problem.commands(aim[:-1, problem.nx :]), aim[:, : problem.nx], gains)
    path, commands = follow_linear(rough.loop(problem), solution.path, solution.value, solution.jacobian)
    info = {"predicted_cost": float(problem.objective.value(path))}
    return Plan(commands, path[:, : problem.nx].clone(), gains, info), path


class Forecaster:
    """All candidates of one step meet the same posterior samples, so that their risks can be compared."""

    def __init__(self, situation: Situation, review: Review) -> None:
        self.situation, self.review, self.problem = situation, review, situation.problem
        self.model, self.noise = situation.identifier.model, situation.identifier.smoother.noise.sqrt()
        self.seed = int(situation.rng.integers(2**31))
        self.corrected: Tensor | float = 0.0  # on clean data, the defects remove the errors at the anchor
        if self.model.gp and review.anchor and not situation.identifier.smoother.active:
            self.corrected = self.model.errors(review.path[:-1], self.problem.steps, self.seed, SAMPLES)
            self.corrected[:, len(review.anchor.whole) - 1 :] = 0.0

    def __call__(self, solution: Solution, tether: float = 0.0) -> Candidate:
        problem, anchor = self.problem, self.review.anchor
        hessian = problem.objective.hessian(solution.path)
        gains, refusal = self._gains(solution, hessian, 1.0)
        if problem.has_state_bounds and self.situation.feedback and not (anchor or self.model.gp or refusal):
            gains = self._rehearsed(solution, [gains, *(self._gains(solution, hessian, s)[0] for s in SOFTER)])
        plan, path = to_plan(solution, gains)
        cost, aimed = plan.info["predicted_cost"], float(problem.objective.value(solution.path))
        if solution.rank[0] or not abs(cost - aimed) <= 0.1 * max(abs(aimed), solution.floor):
            return Candidate(solution, plan, solution.path, math.inf, 0.0, 0 * plan.states, tether, refusal)
        errors = self.model.errors(path[:-1], problem.steps, self.seed, SAMPLES) - self.corrected
        sample = partial(self._sample, path, hessian, errors * self.review.calibration**0.5)
        if anchor and anchor.plan and self.situation.feedback:
            proven = replace(plan, gains=anchor.plan.widen(problem).gains)
            plan = replace(plan, gains=(gains + tether * proven.gains) / (1 + tether))
            if self.model.gp and self.review.held and self._fragile(path, sample, plan, proven, abs(anchor.cost)):
                plan = proven
        return Candidate(solution, plan, path, cost, *sample(plan, solution.jacobian), tether, refusal)

    def _fragile(self, path: Tensor, sample: Sampler, plan: Plan, proven: Plan, scale: float) -> bool:
        """Whether a plan's gains do much worse than proven ones, if the nominal model has the slopes right.

        Learned slopes may be noise, or true only of a sliver such as a gear's backlash. Gains for them have any sign.
        """
        nominal = self.model.base.linearise(path[:-1], self.problem.steps)[1].contiguous()
        if (risk := sample(plan, nominal)[0]) <= 0.1 * scale:
            return False
        usual = sample(proven, nominal)[0]
        return risk > min(3 * usual, usual + scale)

    def _gains(self, solution: Solution, hessian: Tensor, stiffness: float) -> tuple[Tensor, str | None]:
        """As `feedback.design`, with this share of the usual weight on states at their bounds."""
        assert solution.step
        path, scale = solution.path, abs(solution.cost)
        linger = LINGER * min(1.0, self.review.distance(path) / (math.sqrt(scale) + TINY))
        weights = solution.limits.stiffened(path, hessian, solution.step.multipliers, stiffness * scale, linger)
        return feedback.design(self.situation, path, solution.jacobian, weights)

    def _rehearsed(self, solution: Solution, designs: list[Tensor]) -> Tensor:
        """The first gains that keep the state bounds nearly as well as any, with each rate of change a little off.

        Gains that are too stiff saturate the input, and then lose the plant altogether.
        """
        problem, rng, excesses = self.problem, np.random.default_rng(self.seed), []
        errors = GUESSED * normal(rng, SAMPLES, 1, problem.nx) * (solution.value - solution.path[:-1, : problem.nx])
        for gains in designs:
            loop = to_plan(solution, gains)[0].loop(problem)
            paths = (follow_linear(loop, solution.path, solution.value + e, solution.jacobian)[0] for e in errors)
            excesses.append(np.fmin([problem.violation(path) for path in paths], 1e3).mean())  # NaN counts as large
        return next(g for g, excess in zip(designs, excesses, strict=True) if excess <= 2 * min(excesses) + 0.02)

    def _sample(
        self, path: Tensor, hessian: Tensor, errors: Tensor, plan: Plan, jacobian: Tensor
    ) -> tuple[float, Tensor]:
        """The mean extra cost and the spread of the states under `errors` (SAMPLES, T, nx), with saturation."""
        problem, nx = self.problem, self.problem.nx
        risk, variance, noise = 0.0, zeros(*plan.states.shape), zeros(*plan.states.shape)
        if not self.model.gp and not self.noise.any():
            return risk, variance
        loop, rng = plan.loop(problem)._replace(noise=noise.numpy()), np.random.default_rng(self.seed)
        worst = self.review.worst_case if self.review.worst_case < math.inf else 3 * abs(plan.info["predicted_cost"])
        for error in errors:
            if self.noise.any():
                noise[:, problem.measured] = self.noise * normal(rng, len(path), len(self.noise))
            change = follow_linear(loop, path, path[1:, :nx] + error, jacobian)[0] - path
            extra = energy(hessian, change)
            risk += extra if extra <= worst else worst
            variance += (change[:, :nx] ** 2 * (1.0 if extra <= worst else worst / extra)).nan_to_num(0.0, 0.0)
        return risk / SAMPLES, (variance / SAMPLES).sqrt()
