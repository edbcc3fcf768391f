"""The default optimizer: solve the learned problem (14), and go as far as the model's uncertainty supports."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lgoc.errors import DivergenceError, InfeasibleError, LgocError
from lgoc.experiment import BOUND_TOLERANCE, Plan
from lgoc.numerics.arrays import TINY, zeros
from lgoc.numerics.dynamics import Shifted
from lgoc.numerics.rollout import rollout
from lgoc.optim import exploration
from lgoc.optim.forecast import Candidate, Forecaster, to_plan
from lgoc.optim.review import NO_GAIN, Review
from lgoc.optim.shooting import Solution, Tethered, solve
from lgoc.optim.situation import Proposal, Situation
from lgoc.optim.step_sizes import Armijo
from lgoc.optim.subproblem import Limits

SIGMAS = 3.0  # state bounds are tightened by this many standard deviations
RESERVES = (0.01, 0.03, 0.09)  # shares of an input's range that may be left to the feedback


@dataclass(frozen=True)
class GaussNewton:
    search: Armijo

    def propose(self, situation: Situation) -> Proposal:
        return _Planner(situation, self.search).propose()


class _Planner:
    def __init__(self, situation: Situation, search: Armijo) -> None:
        self.situation, self.search, self.problem = situation, search, situation.problem
        self.model, self.review = situation.identifier.model, Review(situation)
        self.dynamics, self.forecast = Shifted(self.model, self.review.defects), Forecaster(situation, self.review)
        self.start = situation.identifier.start(situation.trials)[0]
        self.margins = zeros(*self.review.path.shape)
        self.expected = abs(self.review.noted.get("predicted_cost", 0.0))  # the size of the cost to come

    def propose(self) -> Proposal:
        problem, review, anchor = self.problem, self.review, self.review.anchor
        given = None if anchor or problem.u_init is None else Proposal(self._given(problem.u_init))
        if given and (self.model.settings.fixed or not self.model.learnable.any()):
            return given
        guesses = exploration.guesses(self.situation, review)
        if self.model.gp and not anchor:  # the price on chatter needs a first idea of the cost
            self._solve(guesses[:2])
        optima = self._solve(guesses)
        if not optima:
            raise DivergenceError("the model or its derivatives are NaN or inf along every start of the search")
        # Risk only tips the balance between optima of like cost: a safe trial of a poor one teaches little.
        boldest = min(map(self.forecast, optima), key=lambda c: (*c.rank[:2], min(c.score, c.cost + abs(c.cost) / 2)))
        if not boldest.broken:
            self.situation.identifier.aim = boldest.plan.narrow(problem)
        failure = self._failure(boldest)
        if given:
            return given
        if failure and not anchor:
            raise failure

        choice = self._tighten(self._shorten(self._reserve(boldest)))
        if choice.broken and anchor and anchor.plan:
            return Proposal(
                anchor.plan.copy(), f"stopped: on the learned model, {failure or 'no plan can be followed'}"
            )
        plan, gain, doubt = choice.plan, math.inf, 0.0
        if anchor and math.isfinite(anchor.cost):
            least = min(boldest.cost, choice.cost)
            gain = abs(anchor.cost - least)
            if gain < 0.05 * abs(anchor.cost):
                probe, doubt = exploration.probe(self.situation, choice.solution, review.calibration)
                if doubt > max(gain, NO_GAIN * abs(anchor.cost)):
                    plan = to_plan(choice.solution, plan.gains, probe)[0]
                if self.situation.identifier.smoother.active and review.drowned(least, choice.risk, doubt):
                    gain = doubt = 0.0
            plan.info["distance"] = review.distance(choice.path)
        plan = exploration.wake_idle_inputs(self.situation, plan, choice.solution.jacobian, choice.path)
        plan.info.update(step_size=1 / (1 + choice.tether), risk=choice.risk, calibration=review.calibration)
        plan.info.update(optima=max(len(optima), review.noted.get("optima", 0)))
        if review.reach < 10 * plan.info.get("distance", 0.0):
            plan.info["reach"] = review.reach
        return Proposal(plan, review.stop_reason(gain + doubt, str(failure) if failure else None))

    def _solve(self, guesses: list[Tensor], tether: float = 0.0) -> list[Solution]:
        """The best few local optima."""
        problem = self.problem
        cost = Tethered(problem.objective, self.review.path, tether) if tether else problem.objective
        guesses = [guess.clone() for guess in guesses]
        for guess in guesses:
            guess[0, : problem.nx], guess[: problem.delay, problem.nx :] = self.start, problem.before
        if len(guesses) > 1:  # a rough pass is enough to tell the optima apart
            found = solve(self.dynamics, cost, self._limits(), guesses, self.search, 1e-3, 40)
            guesses = [s.path for s in found[:4] if s.rank[:2] <= found[0].rank[:2] or found[0].rank[0]]
            self.expected = abs(found[0].cost) if found else 0.0
        effort = (1e-6, 40) if self.model.gp else (1e-7, 200)  # a learned model is not worth the last digit
        return solve(self.dynamics, cost, self._limits(), guesses, self.search, *effort)

    def _again(self, candidate: Candidate, tether: float) -> Candidate:
        """Solve anew from a candidate, under the current margins."""
        found = self._solve([self.review.path if candidate.broken else candidate.path], tether)
        return self.forecast(found[0], tether) if found else candidate

    def _limits(self) -> Limits:
        """The bounds, and a price on chatter, which only ever exploits the GP's errors."""
        problem, review = self.problem, self.review
        if not self.model.gp or self.model.settings.fixed or not 0 < self.expected < math.inf:
            return Limits(problem, self.margins)
        # One part fades with the surprise. The other spares the anchor's edges, so it hardly moves the optimum.
        fading, lasting = min(15 * review.surprise, 1.5 * self.expected), 0.3 * self.expected
        # On a coarse grid even a smooth input changes much per step.
        price = min(1.0, problem.horizon / 300) ** 2 * (fading + lasting) / problem.horizon
        calm = price / self.model.features.sizes[problem.nx :] ** 2
        return Limits(problem, self.margins, (calm, review.edges * lasting / (fading + lasting)))

    def _harmless(self, candidate: Candidate, stake: float) -> bool:
        return candidate.score - candidate.cost <= 0.1 * max(stake, NO_GAIN * abs(candidate.cost))

    def _reserve(self, best: Candidate) -> Candidate:
        """Keep saturated inputs off their bounds if that pays: without a reserve, feedback cannot correct errors."""
        problem, anchor, inputs = self.problem, self.review.anchor, best.plan.inputs
        size = inputs.amax(0) - inputs.amin(0)
        saturated = ((problem.u_max - inputs).minimum(inputs - problem.u_min) <= 1e-3 * size).any(0)
        if not anchor or not self.situation.feedback or not saturated.any():
            return best
        kept = 0.0
        for share in RESERVES:
            if self._harmless(best, min(anchor.cost - best.cost, abs(best.cost))):
                break
            self.margins[:, problem.nx :] = share * size * saturated
            candidate = self._again(best, 0.0)
            if candidate.rank < best.rank:
                best, kept = candidate, share
            elif candidate.cost > best.score:
                break
        self.margins[:, problem.nx :] = kept * size * saturated
        return best

    def _shorten(self, candidate: Candidate) -> Candidate:
        """Pull the plan towards the anchor while that may pay, and as far as a retreat demands."""
        anchor, reach, tether, best = self.review.anchor, self.review.reach, 0.0, candidate
        for _ in range(6):
            overshoot = self.review.distance(best.path) / reach
            forced = overshoot > 1 or best.broken
            hopeless = candidate.cost >= best.score - NO_GAIN * abs(best.cost)
            if not anchor or (not forced and (hopeless or self._harmless(candidate, anchor.cost - candidate.cost))):
                break
            tether = max((1 + tether) * min(1.25 * overshoot, 10.0) - 1, 3 * tether + 0.3)
            candidate = self._again(candidate, tether)
            # On the way back to an anchor in another basin, a shorter step may be far riskier than the long one.
            sound = best.broken or candidate.risk <= 2 * best.risk + NO_GAIN * abs(best.cost)
            if candidate.rank < best.rank or (forced and sound and not candidate.broken):
                best = candidate
        return best

    def _tighten(self, candidate: Candidate) -> Candidate:
        """Move the state bounds inwards by the spread that the closed loop is forecast to have."""
        if not self.problem.has_state_bounds or not candidate.spread.any():
            return candidate
        seen = torch.cat([candidate.path, self.review.path])[:, : self.problem.nx]
        self.margins[:, : self.problem.nx] = (SIGMAS * candidate.spread).minimum((seen.amax(0) - seen.amin(0)) / 2)
        tightened = self._again(candidate, candidate.tether)
        return candidate if tightened.broken else tightened

    def _given(self, inputs: Tensor) -> Plan:
        """The user's first input, in open loop, with the states that the model expects of it."""
        problem = self.problem
        guess = problem.path(self.start[: problem.stated].expand(problem.horizon + 1, -1), inputs)
        gains = zeros(problem.horizon, problem.nu, problem.nx)
        path, commands = rollout(self.dynamics, Plan(inputs, guess[:, : problem.nx], gains).loop(problem), guess)
        if not path.isfinite().all():  # the user vouches for the input, so the model is what is wrong
            return Plan(inputs.clone(), guess[:, : problem.nx].clone(), gains)
        return Plan(
            commands, path[:, : problem.nx].clone(), gains, {"predicted_cost": float(problem.objective.value(path))}
        )

    def _failure(self, candidate: Candidate) -> LgocError | None:
        problem, violation = self.problem, candidate.solution.rank[1]
        if violation > BOUND_TOLERANCE:
            states = candidate.solution.path[1:, : problem.nx]
            excess = torch.maximum(problem.x_min[1:] - states, states - problem.x_max[1:]).amax(0)
            name = problem.state_names[int((excess / (states.abs().amax(0) + TINY)).argmax())]
            return InfeasibleError(
                f"the problem is infeasible: the best plan exceeds a bound on {name} by {violation:.1%}"
            )
        if candidate.broken:
            return LgocError(candidate.refusal or "the solver found no path that obeys the dynamics and the bounds")
        return None
