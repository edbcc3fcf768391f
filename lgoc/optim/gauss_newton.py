"""The default optimizer: solve the learned problem, and go as far as the model's uncertainty supports."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lgoc.costs import energy
from lgoc.errors import DivergenceError, InfeasibleError, LgocError
from lgoc.experiment import BOUND_TOLERANCE, Experiment, Plan
from lgoc.numerics.arrays import TINY, join, zeros
from lgoc.numerics.dynamics import Shifted
from lgoc.numerics.rollout import follow_linear, rollout
from lgoc.optim import exploration, feedback
from lgoc.optim.shooting import Solution, Tethered, solve
from lgoc.optim.situation import Proposal, Situation
from lgoc.optim.step_sizes import Armijo
from lgoc.optim.subproblem import Limits

SAMPLES = 16  # posterior draws behind each forecast
CAUTION = 1.0  # weight of the cost that model errors are expected to add
SIGMAS = 3.0  # state bounds are tightened by this many standard deviations
NO_GAIN = 1e-4  # share of the cost below which a further experiment is not worth running
PATIENCE = 6  # trials without progress before giving up


@dataclass
class Candidate:
    """A plan on the model, and the forecast of what the model's errors will do to it."""

    solution: Solution
    plan: Plan
    path: Tensor
    cost: float
    risk: float  # expected extra cost
    spread: Tensor  # (T+1, nx) standard deviation of the states
    tether: float
    refusal: str | None

    @property
    def rank(self) -> tuple[bool, float, float]:
        broken, violation, _ = self.solution.rank
        return broken or self.refusal is not None, violation, self.cost + CAUTION * self.risk


@dataclass(frozen=True)
class GaussNewton:
    search: Armijo

    def propose(self, situation: Situation) -> Proposal:
        return _Planner(situation, self.search).propose()


class _Planner:
    def __init__(self, situation: Situation, search: Armijo) -> None:
        self.situation, self.search, self.problem = situation, search, situation.problem
        self.model, trials = situation.identifier.model, situation.trials
        self.start = situation.identifier.start(trials)[0]
        self.limits, self.draws = Limits(self.problem), int(situation.rng.integers(2**31))

        # The anchor is the trial to improve on: the last one, unless it went badly.
        self.anchor: Experiment | None = None
        defects = zeros(self.problem.horizon, self.problem.nx)
        self.known = zeros(SAMPLES, *defects.shape)
        if trials:
            best, last = min(trials, key=lambda e: e.rank), trials[-1]
            # A trial that broke a bound may have been cheaper, but it is no yardstick.
            fine = last.cost <= best.cost + 0.1 * abs(best.cost) or last.rank[:2] < best.rank[:2]
            self.anchor = anchor = last if fine else best
            defects = situation.identifier.defects(anchor, next((e for e in trials[::-1] if e is not anchor), None))
            if not situation.identifier.smoother.active:
                self.known[:, : len(anchor.steps)] = self.model.errors(anchor.path[:-1], anchor.steps, self.draws, SAMPLES)
        self.dynamics = Shifted(situation.identifier.model, defects)

    def propose(self) -> Proposal:
        problem, trials = self.problem, self.situation.trials
        if not trials and problem.u_init is not None:
            return Proposal(self._given(problem.u_init))
        solutions = self._solve(exploration.guesses(self.situation, self.anchor))
        if solutions[0].status == "not finite":
            raise DivergenceError("the model gives NaN or inf, or infinite derivatives, along every start of the search")
        boldest = min(map(self._forecast, solutions[:4]), key=lambda c: c.rank)
        failure = self._failure(boldest)
        if failure and not trials:
            raise failure
        choice = self._shorten(boldest)
        if problem.has_state_bounds and choice.spread.any():
            self.limits = Limits(problem, SIGMAS * choice.spread)
            choice = self._forecast(self._solve([choice.path], choice.tether)[0], choice.tether)
        info = {"optima": max(len(solutions), trials[-1].plan.info.get("optima", 0) if trials and trials[-1].plan else 0)}
        info |= {"step_size": 1 / (1 + choice.tether), "risk": choice.risk}
        if self.anchor and self.anchor.plan and choice.rank[0]:
            return Proposal(self.anchor.plan, f"stopped: on the learned model, {failure or 'no plan can be followed'}")

        plan, doubt, gain = choice.plan, 0.0, math.inf
        if self.anchor and math.isfinite(self.anchor.cost):
            gain = abs(self.anchor.cost - min(boldest.cost, choice.cost))
            info["distance"] = self._distance(choice.path)
            if gain < 0.05 * abs(self.anchor.cost):
                probe, doubt = exploration.probe(self.situation, choice.solution)
                if gain < doubt > NO_GAIN * abs(self.anchor.cost):
                    plan = self._finish(choice.solution, choice.plan.gains, probe)[0]
        plan = exploration.wake_idle_inputs(self.situation, plan, choice.solution.jacobian)
        plan.info.update(info, doubt=doubt)
        return Proposal(plan, self._stop_reason(gain + doubt, failure))

    def _solve(self, guesses: list[Tensor], tether: float = 0.0) -> list[Solution]:
        problem, cost = self.problem, self.problem.objective
        if tether and self.anchor:
            cost = Tethered(cost, self._anchor_path(), tether)
        guesses = [guess.clone() for guess in guesses]
        for guess in guesses:
            guess[0, : problem.nx], guess[: problem.delay, problem.nx :] = self.start, 0.0
        if len(guesses) > 1:  # a rough pass is enough to tell the optima apart
            found = solve(self.dynamics, cost, self.limits, guesses, self.search, 1e-3, 40)
            guesses = [s.path for s in found[:4] if s.rank[:2] <= found[0].rank[:2] or found[0].rank[0]]
        return solve(self.dynamics, cost, self.limits, guesses, self.search, 1e-7 if self.model.gp is None else 1e-6)

    def _anchor_path(self) -> Tensor:
        """The anchor's path; if it was cut short, its plan stands in for the rest."""
        assert self.anchor and self.anchor.plan
        return torch.cat([self.anchor.path[:-1], self.anchor.plan.path(self.problem)[len(self.anchor.steps) :]])

    def _distance(self, path: Tensor) -> float:
        return math.sqrt(energy(self.problem.objective.hessian(path), path - self._anchor_path()))

    def _finish(self, solution: Solution, gains: Tensor, shift: Tensor | float = 0.0) -> tuple[Plan, Tensor]:
        """The plan for a solution, with its last defects closed and the input bounds holding exactly."""
        problem, aim = self.problem, solution.path + shift
        rough = Plan(problem.commands(aim[:-1, problem.nx :]), aim[:, : problem.nx], gains)
        path, commands = follow_linear(rough.loop(problem), solution.path, solution.value, solution.jacobian)
        info = {"predicted_cost": float(problem.objective.value(path))}
        return Plan(commands, path[:, : problem.nx].clone(), gains, info), path

    def _forecast(self, solution: Solution, tether: float = 0.0) -> Candidate:
        """Run the plan's loop on posterior samples of the model. The defects already correct those at the anchor."""
        problem, nx = self.problem, self.problem.nx
        gains, refusal = feedback.design(self.situation, solution.path, solution.jacobian)
        plan, path = self._finish(solution, gains)
        cost, risk, variance = plan.info["predicted_cost"], 0.0, zeros(*plan.states.shape)
        if self.model.gp:
            loop, hessian = plan.loop(problem), problem.objective.hessian(path)
            for error in self.model.errors(path[:-1], problem.steps, self.draws, SAMPLES) - self.known:
                change = follow_linear(loop, path, path[1:, :nx] + error, solution.jacobian)[0] - path
                risk += energy(hessian, change) / SAMPLES
                variance += change[:, :nx] ** 2 / SAMPLES
        if not math.isfinite(cost + risk):
            cost = risk = math.inf
        return Candidate(solution, plan, path, cost, risk, variance.nan_to_num().sqrt(), tether, refusal)

    def _shorten(self, candidate: Candidate) -> Candidate:
        """Pull the plan towards the anchor while that pays, and as far as a retreat demands."""
        if not self.anchor:
            return candidate
        reach, tether, best = self._reach(), 0.0, candidate
        for _ in range(6):
            distance = self._distance(best.path)
            forced = distance > reach or best.rank[0]
            if not forced and not CAUTION * best.risk > 0.1 * max(self.anchor.cost - best.cost, NO_GAIN * abs(best.cost)):
                break
            tether = max((1 + tether) * max(1.25 * distance / reach, 1.0) - 1, 3 * tether + 0.3)
            candidate = self._forecast(self._solve([candidate.path], tether)[0], tether)
            if not forced and candidate.rank >= best.rank:
                break
            best = candidate
        return best

    def _reach(self) -> float:
        """How far from the anchor the next trial may go: half as far as a bad one, and growing again afterwards."""
        assert self.anchor
        last = self.situation.trials[-1]
        distance = last.plan.info.get("distance", math.inf) if last.plan else math.inf
        if last is self.anchor or math.isinf(self.anchor.cost):
            return math.inf
        return distance / 2 + TINY

    def _given(self, inputs: Tensor) -> Plan:
        """The user's first input, with the states that the model expects of it."""
        problem = self.problem
        guess = join(self.start.expand(problem.horizon + 1, -1), problem.acting(inputs))
        plan = Plan(inputs, guess[:, : problem.nx], zeros(problem.horizon, problem.nu, problem.nx))
        path, commands = rollout(self.dynamics, plan.loop(problem), guess)
        if not path.isfinite().all():
            raise DivergenceError("the model diverges under u_init")
        return Plan(commands, path[:, : problem.nx].clone(), plan.gains, {"predicted_cost": float(problem.objective.value(path))})

    def _failure(self, candidate: Candidate) -> LgocError | None:
        broken, violation, _ = candidate.solution.rank
        if violation > 10 * BOUND_TOLERANCE:
            states = candidate.solution.path[1:, : self.problem.nx]
            excess = torch.maximum(self.problem.x_min[1:] - states, states - self.problem.x_max[1:]).amax(0)
            name = self.problem.state_names[int((excess / (states.abs().amax(0) + TINY)).argmax())]
            return InfeasibleError(f"the problem is infeasible: the best plan exceeds a bound on {name} by {violation:.1%}")
        return LgocError(candidate.refusal) if candidate.refusal else None

    def _stop_reason(self, gain: float, failure: LgocError | None) -> str | None:
        trials = self.situation.trials
        if not trials:
            return None
        best, last = min(trials, key=lambda e: e.rank), trials[-1]
        safe = last.violation <= BOUND_TOLERANCE
        worth = NO_GAIN * max(abs(best.cost), 1e-6 * abs(trials[0].cost) if math.isfinite(trials[0].cost) else 0.0)
        if safe and last is self.anchor and gain <= worth < math.inf:
            return "converged: the model sees no gain left"
        earlier = min(trials[:-PATIENCE], key=lambda e: e.rank, default=None)
        if failure and len(trials) > 2 and best.violation > BOUND_TOLERANCE:
            return f"stopped: on the learned model, {failure}"
        if earlier and earlier.rank[:2] <= best.rank[:2] and not best.cost < earlier.cost - 10 * worth:
            return f"stalled: no progress in {PATIENCE} experiments"
        return None
