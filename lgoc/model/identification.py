"""From raw experiments to a model: which part of a log is valid, when to smooth, and when to refit."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from lgoc.errors import LgocError
from lgoc.experiment import Experiment, Plan, finite_rows
from lgoc.model.fitting import refit
from lgoc.model.glitches import mend
from lgoc.model.hyperparameters import POINTS
from lgoc.model.lag import Lag, find_lag, with_lag
from lgoc.model.learned import LearnedModel
from lgoc.model.noise import evident_noise, looks_noisy
from lgoc.model.smoothing import Smoother
from lgoc.numerics.arrays import correlation, join, rms, robust_rms, zeros
from lgoc.problem import Problem

EAGER = 12  # up to this many experiments, each one triggers a full refit; later, each growth by half does
ROUNDS = 4  # of smoothing and refitting, per update


def first_estimate(problem: Problem, experiment: Experiment, mending: bool = False) -> None:
    """Set an experiment's path to its valid readings, with unmeasured states as planned."""
    n = finite_rows(experiment.readings, experiment.commands)
    plan, x0, x0_stated = experiment.plan, experiment.x0, problem.x0[: problem.stated]
    if plan is None or x0 is None or len(plan.inputs) != problem.horizon or not torch.equal(x0, x0_stated):
        plan = None
    experiment.of_task = plan is not None

    def path_of(readings: Tensor) -> Tensor:
        states = readings
        if problem.measured != list(range(problem.stated)):
            states = (plan.states[:n] if plan else x0_stated.expand(n, -1)).clone()
            states[:, problem.measured] = readings
        return problem.path(states, experiment.commands[: n - 1])

    readings, path = experiment.readings[:n], path_of(experiment.readings[:n])
    if mending:
        readings = mend(readings, path[:-1, problem.nx :], partial(_expected_steps, problem, path[:-1]))
        path = path_of(readings)
    if plan:
        path = _before_blow_up(problem, path, plan)
        experiment.steps = problem.steps[: len(path) - 1]
    else:
        if n < (delay := problem.delay - problem.found_delay) + 2:
            raise LgocError(f"the log has {n} valid rows, too few for a delay of {delay} samples")
        if problem.delay:  # what acted before the log began is unknown
            path[: problem.delay, problem.nx :] = experiment.commands[0]
        experiment.steps = torch.full((n - 1,), -1)
    experiment.path, experiment.mended = path, readings[: len(path)]
    experiment.process, experiment.evident = zeros(0), None


def _expected_steps(problem: Problem, z: Tensor) -> Tensor:
    return (problem.nominal.step(z, torch.full((len(z),), -1)) - z[:, : problem.nx])[:, problem.measured]


def _before_blow_up(problem: Problem, path: Tensor, plan: Plan) -> Tensor:
    """A trial that ran away or broke off, until it strays by the planned excursion and by 30 times its early error.

    No plan will go where the rest lies, and its errors would swamp all other data.
    """
    nx, n, states, whole = problem.nx, len(path), plan.states, len(path) >= problem.horizon
    ends = zip(
        *(row.tolist() for row in (path[-1, : problem.stated], states[n - 1], states[0], states[-1])), strict=True
    )
    if whole and all(abs(reached - due) <= 30 * abs(last - first) for reached, due, first, last in ends):
        return path
    planned = plan.path(problem)
    weights = problem.objective.hessian(planned).diagonal(dim1=1, dim2=2).amax(0)[:nx]
    distance = ((path[:, :nx] - planned[:n, :nx]).square() @ weights).nan_to_num(math.inf)
    excursion, early = ((planned[:, :nx] - planned[0, :nx]).square() @ weights).max(), distance[: 2 + n // 5]
    reach = max(excursion, early.max())
    if reach == 0 or (whole and distance[-1] < 1e6 * reach):
        return path
    limit = max(excursion, 1e3 * early.median()) or 1e3 * reach  # the median, since a tumble may begin early
    n = max(2, int((distance <= limit).cumprod(0).sum()))
    return join(path[:n, :nx], path[: n - 1, nx:])


class Identifier:
    """Keeps a model and the estimated paths up to date. With `smooth` off, readings are taken as the states."""

    def __init__(self, problem: Problem, model: LearnedModel, smooth: bool) -> None:
        if not smooth and len(problem.measured) < problem.nx:
            raise LgocError("unmeasured states need the smoother: set smooth to true")
        self.stated, self.base, self.smooth, self.lag = problem, model.base, smooth, Lag.none(problem.nu)
        self.problem, self.model, self.smoother = problem, model, Smoother(problem)
        self.aim: Plan | None = None  # where the optimizer last wanted to go, before any caution
        self.seen = self.fitted = 0  # experiments so far, and at the last full refit

    def set_lag(self, lag: Lag) -> None:
        """Start anew on the stated problem with this lag."""
        self.lag, self.problem = lag, with_lag(self.stated, lag)
        self.model, self.smoother = (
            LearnedModel(self.problem, self.problem.nominal, self.model.settings),
            Smoother(self.problem),
        )

    def prepare(self, experiment: Experiment) -> None:
        """Begin the estimate of an experiment's path anew, as learning does."""
        first_estimate(self.problem, experiment, mending=self.smooth)

    def update(self, old: Sequence[Experiment], new: Sequence[Experiment]) -> Sequence[Experiment]:
        """Learn from `new`, and return the experiments whose estimates were renewed.

        Once `old` lacks some earlier experiments, the hyperparameters stay as they are.
        """
        seen, changed = self.seen + len(new), new
        if self.smooth:  # telling has left the glitches in
            for experiment in new:
                self.prepare(experiment)
        due = seen <= EAGER or seen >= 1.5 * self.fitted
        if due and len(old) == self.seen and not self.model.settings.fixed:
            changed = [*old, *new]
            if self.model.learnable.any() and self.model.settings.depends_on is None:
                lag = find_lag(self.stated, [e for e in changed if e.of_task], self.lag)
                if lag != self.lag:
                    self.set_lag(lag)
                    new = changed
                    for experiment in changed:
                        self.prepare(experiment)
            self._refit(changed, new)
            self.fitted = seen
        else:
            for experiment in new:
                if self._needs_smoothing([experiment]):
                    for _ in range(2):
                        self.smoother.run(self.model, [experiment], learn_noise=False)
                self.model.absorb(experiment)
        self.seen = seen
        for experiment in changed:
            experiment.target_noise = None
            self.assess(experiment)
        return changed

    def _needs_smoothing(self, experiments: Sequence[Experiment]) -> bool:
        if not self.smooth or self.smoother.active:
            return self.smooth
        return any(evident_noise(self.problem, e).any() for e in experiments) or looks_noisy(self.model, experiments)

    def _refit(self, experiments: Sequence[Experiment], new: Sequence[Experiment]) -> None:
        aim = self.aim or next((e.plan for e in experiments[::-1] if e.of_task), None)
        intended = aim.path(self.problem)[: -1 : 1 + self.problem.horizon // 500] if aim else experiments[-1].path[:0]
        # In a few rows a rough input passes for noise, and only a fit can tell.
        few = not self.smoother.active and sum(len(e.steps) for e in experiments) <= POINTS
        if few or not self._needs_smoothing(new):
            refit(self.model, experiments, intended, zeros(self.problem.nx), self.smoother.blur())
            if not self._needs_smoothing(experiments):  # noise may show only once the model error is gone
                return
            self._judge_raw_fit(experiments[-1])
        if self.smoother.noise.any():  # settle the new paths first, so that their errors do not pass for noise
            self.smoother.run(self.model, new, learn_noise=False)
        last = None
        for _ in range(ROUNDS):
            self.smoother.run(self.model, experiments, learn_noise=True)
            noise = self.smoother.target_noise(experiments)
            leftover = rms(self.model.leftover(experiments[-1])) ** 2 + noise
            if last is not None and (leftover > 0.7 * last).all():
                break
            refit(self.model, experiments, intended, noise, self.smoother.blur())
            last = leftover

    def _judge_raw_fit(self, experiment: Experiment) -> None:
        """Start the smoother from a fit to raw readings, for the states whose g towers over the noise.

        For the others it has learned noise as slopes, which the smoother would then confirm.
        """
        model, path = self.model, experiment.path
        residuals = path[1:, : model.nx] - model.base.step(path[:-1], experiment.steps)
        error = model.held_out_error(experiment)
        varying = robust_rms(residuals - residuals.nanmedian(0).values)  # any fit explains a steady error
        towers = (error < 0.2 * robust_rms(residuals)) & (error < 0.5 * varying)
        if model.gp and towers.any():
            self.smoother.noise = model.noise().where(towers, error)[self.problem.measured] ** 2 / 2
            model.gp.silence(~towers[model.outputs.states])
        else:
            model.clear()

    def assess(self, experiment: Experiment) -> None:
        problem, path = self.problem, experiment.path
        if experiment.of_task and len(path) == len(experiment.readings) == len(experiment.commands) == problem.horizon:
            path = problem.path(pad(path[:, : problem.stated], (0, 0, 0, 1)), experiment.commands)
            before, last = self.model.step(path[-3:-1], problem.steps[-2:])
            path[-1, : problem.nx] = last + (path[-2, : problem.nx] - before)
        experiment.whole, experiment.cost, experiment.violation = path, math.inf, 0.0
        if experiment.of_task:
            experiment.violation = problem.violation(path)
            if len(path) == problem.horizon + 1 and math.isfinite(cost := float(problem.objective.value(path))):
                experiment.cost = cost

    def start(self, trials: Sequence[Experiment]) -> tuple[Tensor, Tensor]:
        """The expected start state and its variance, each (nx,). The stated one stands unless the trials refute it."""
        if not trials:
            return self.problem.x0, zeros(self.problem.nx)
        offsets = torch.stack([trial.path[0, : self.problem.nx] for trial in trials]) - self.problem.x0
        variance = offsets.var(0) if len(trials) > 1 else zeros(self.problem.nx)
        variance[self.problem.measured] = variance[self.problem.measured].maximum(self.smoother.noise)
        offset = offsets.mean(0)
        refuted = offset**2 > 9 * variance / len(trials)
        return self.problem.x0 + offset * refuted, variance

    def defects(self, trial: Experiment, other: Experiment | None) -> Tensor:
        """What the model missed in a trial and should miss again, (T, nx): the update of iterative learning control."""
        leftover, defects = self.model.leftover(trial), zeros(self.problem.horizon, self.problem.nx)
        share = zeros(self.problem.nx)
        if not (self.model.gp and self.smoother.active):  # else the GP has taken what stands out from the noise
            share = (2 * correlation(leftover[1:], leftover[:-1]) - 0.4).clamp(0, 1)  # noise is rough
        defects[: len(leftover)] = share * leftover
        if other is not None:  # of the rest, keep what both trials have in common
            n = min(len(leftover), len(other.steps))
            before = self.model.leftover(other)[:n]
            common = correlation(leftover[:n], before).clamp_min(0)
            defects[:n] += (1 - share) * common / (1 + common) * (leftover[:n] + before)
        if len(trial.whole) > len(trial.path):
            defects[-1] = defects[-2]
        return defects
