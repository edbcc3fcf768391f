"""What the trials so far say about the next step: where to start, how far to trust the model, and when to stop."""

import math
from functools import cached_property

import torch
from torch import Tensor

from lgoc.experiment import BOUND_TOLERANCE, Experiment
from lgoc.numerics.arrays import TINY, despiked, zeros
from lgoc.numerics.riccati import energy
from lgoc.numerics.rollout import follow_linear
from lgoc.optim.situation import Situation

NO_GAIN = 1e-4  # share of the cost below which a further experiment is not worth running
PROGRESS = 10  # times that share is real progress, which noise may not excuse
PATIENCE = 6  # trials without progress before giving up


class Review:
    def __init__(self, situation: Situation) -> None:
        self.problem, self.trials = situation.problem, situation.trials
        self.anchor: Experiment | None = None  # the trial to improve on: the last one, unless it went badly
        self.path = self.problem.at_rest()  # the anchor's
        self.defects = zeros(self.problem.horizon, self.problem.nx)
        self.noted: dict[str, float] = {}  # by the optimizer, in the last plan
        self.surprise = math.inf  # how far the last trial was from its plan, in units of cost
        if not self.trials:
            return
        self.best, last = min(self.trials, key=lambda e: e.rank), self.trials[-1]
        anchor = self.anchor = last if last.cost <= self.best.cost + 0.1 * abs(self.best.cost) else self.best
        assert anchor.plan and last.plan
        self.path, self.noted = anchor.whole, last.plan.info
        if len(self.path) <= self.problem.horizon:  # where it was cut short, its plan stands in
            self.path = torch.cat([self.path[:-1], anchor.plan.path(self.problem)[len(self.path) - 1 :]])
        other = next((e for e in reversed(self.trials) if e is not anchor), None)
        self.defects = situation.identifier.defects(anchor, other)
        if situation.identifier.smoother.active and math.isfinite(anchor.cost):
            self.path = self._without_noise(situation, anchor)
        self.surprise = math.inf if math.isinf(last.cost) else self._energy(last.whole, last.plan.path(self.problem))

    def _without_noise(self, situation: Situation, anchor: Experiment) -> Tensor:
        """The path that the anchor's plan would take on average. Its log also holds the feedback's answer to noise."""
        assert anchor.plan
        value, jacobian = situation.identifier.model.along(anchor)
        path, nx = anchor.whole.clone(), self.problem.nx
        shift = situation.identifier.start(self.trials)[0] - path[0, :nx]
        path[0, :nx] += shift
        value = value + self.defects
        value[0] += jacobian[0, :, :nx] @ shift
        path = follow_linear(anchor.plan.loop(self.problem), path, value, jacobian)[0]
        return path if self._energy(path, anchor.whole) <= abs(anchor.cost) else anchor.whole

    def _energy(self, path: Tensor, other: Tensor) -> float:
        return energy(self.problem.objective.hessian(other), path - other)

    def distance(self, path: Tensor) -> float:
        return math.sqrt(self._energy(path, self.path))

    @cached_property
    def edges(self) -> Tensor:
        """The anchor's path, with its spikes only as far as they acted as planned. Others exploited the GP's errors."""
        plain = despiked(self.path)
        spikes = self._energy(plain, self.path)
        return plain.lerp(self.path, spikes / (spikes + 15 * self.surprise + TINY))

    @cached_property
    def held(self) -> bool:
        """Whether the anchor stayed close to its plan, for how far that went, without the feedback taking over."""
        if not self.anchor or not self.anchor.plan or math.isinf(self.anchor.cost):
            return False
        planned, whole, rest = self.anchor.plan.path(self.problem), self.anchor.whole, self.problem.at_rest()
        inputs = torch.arange(planned.shape[1]) >= self.problem.nx
        strayed, went = (self._energy(path, planned) for path in (whole, rest))
        trimmed = whole - (whole - planned).mean(0)  # a steady correction, as for a wrong weight, is no takeover
        corrected, driven = (self._energy(path.where(inputs, planned), planned) for path in (trimmed, rest))
        return strayed <= 0.1 * went and corrected <= 3 * driven

    @property
    def calibration(self) -> float:
        """A factor on the GP's variance, moved most of the way to what would have made the last forecast right."""
        if not 0 < self.noted.get("risk", 0) < math.inf:
            return 0.3
        return float(min(max(self.noted["calibration"] * (self.surprise / self.noted["risk"]) ** 0.7, 0.02), 3.0))

    @property
    def reach(self) -> float:
        """How far from the anchor the next trial may go: half as far as a bad one, and growing again afterwards."""
        if not self.anchor or math.isinf(self.anchor.cost):
            return math.inf
        if self.anchor is self.trials[-1]:
            return 3 * self.noted.get("reach", math.inf)
        # Between local optima small steps lead nowhere, so there a bad trial or two only feed the model.
        if self.noted.get("optima", 1) > 1 and self.anchor in self.trials[-3:]:
            return math.inf
        return self.noted.get("distance", math.inf) / 2 + TINY

    @property
    def worst_case(self) -> float:
        """What a failed trial is taken to cost. A linear forecast would run away without limit."""
        costs = [abs(e.cost) for e in (*self.trials[:1], self.anchor) if e and math.isfinite(e.cost)]
        return 3 * max(costs, default=math.inf)

    def drowned(self, cost: float, risk: float, doubt: float) -> bool:
        """Whether a plan of this cost and risk gains too little to show beside the sensors' noise, given the doubt.

        The anchor counts with its average path, and with its surprise as far as the plan would do better.
        """
        gain = abs(float(self.problem.objective.value(self.path)) - cost) + max(0.0, self.surprise - 1.5 * risk)
        return gain + doubt <= min(3 * risk, PROGRESS * NO_GAIN * abs(cost))

    def stop_reason(self, gain: float, infeasible: str | None) -> str | None:
        """`gain` is what the model expects of a further trial, including what it may still learn."""
        if not self.anchor:
            return None
        best, last, first = self.best, self.trials[-1], abs(self.trials[0].cost)
        worth = NO_GAIN * max(abs(best.cost), 1e-6 * first if math.isfinite(first) else 0.0)
        if last is self.anchor and last.violation <= BOUND_TOLERANCE and gain <= worth < math.inf:
            return "converged: the model sees no gain left"
        if infeasible and len(self.trials) > 2 and best.violation > BOUND_TOLERANCE:
            return f"stopped: on the learned model, {infeasible}"
        planned = [e for e in self.trials if e.plan and e.plan.info]  # for this very problem
        earlier = min(planned[:-PATIENCE], key=lambda e: e.rank, default=None)
        if earlier and earlier.rank[:2] <= best.rank[:2] and not best.cost < earlier.cost - PROGRESS * worth:
            return f"stalled: no progress in {PATIENCE} experiments"
        return None
