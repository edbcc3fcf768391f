"""Looking beyond the current plan: other local optima on the model, and excitation on the machine."""

import math

import numpy as np
import torch
from torch import Tensor

from lgoc.experiment import Plan
from lgoc.numerics.arrays import TINY, join, normal, rms, stretch, zeros
from lgoc.numerics.riccati import energy, forward, riccati
from lgoc.numerics.rollout import follow_linear
from lgoc.optim.review import Review
from lgoc.optim.shooting import Solution
from lgoc.optim.situation import Situation

MOST_STARTS = 24
SEARCH_WORK = 30_000  # starts · T · nx², so that small problems get a wide search and large ones a short one
GENTLE = 0.03  # a probe moves no input by more than this share of its range, in RMS


def _waves(rng: np.random.Generator, steps: int, size: int, knots: int) -> Tensor:
    """Random piecewise-linear signals (steps, size) of about unit size."""
    return stretch(normal(rng, 1, min(knots, max(steps, 2)), size), steps)[0]


def _multisine(rng: np.random.Generator, steps: int, size: int) -> Tensor:
    """Signals (steps, size) of unit RMS with equal power in each octave, so no resonance is missed by chance.

    The slowest cycle is left out: it would mostly carry the machine away.
    """
    cycles = torch.arange(2, max(2, min(24, steps // 3)) + 1, dtype=torch.float64)
    phases = torch.from_numpy(rng.random((size, len(cycles)))) + torch.arange(steps)[:, None, None] * cycles / steps
    return (2 * math.pi * phases).cos() @ (2 / cycles / (1 / cycles).sum()).sqrt()


def _tumbled(states: Tensor, planned: Tensor) -> bool:
    """Whether a state left its plan by several times its planned motion, perhaps for the basin of a poor optimum."""
    return bool(((states - planned).abs() > 3 * (planned.amax(0) - planned.amin(0))).any())


def guesses(situation: Situation, review: Review) -> list[Tensor]:
    """Paths to start the solver from. Random ones join while the model is still surprised by the machine."""
    problem, rng, optima = situation.problem, situation.rng, review.noted.get("optima", 0)
    nx, T, rest, known = problem.nx, problem.horizon, problem.at_rest(), []
    if review.anchor and (last := situation.trials[-1]).plan:
        error = abs(last.cost - review.noted.get("predicted_cost", math.inf))
        settled = error < 0.05 * abs(last.cost) and last.cost > 0.9 * situation.trials[-2:][0].cost
        known = [review.path, last.plan.path(problem)]
        if settled or (optima == 1 and 8 * T * nx**2 > SEARCH_WORK):
            near = error < 0.5 * abs(last.cost) or not _tumbled(*(path[:, :nx] for path in known))
            return known[:1] if near else known
    reference = problem.objective.reference
    known += [rest] if reference is None else [rest, join(reference[:, :nx], rest[:-1, nx:])]

    seen = torch.cat([*known, *(trial.path for trial in situation.trials)])
    size, span = (seen.amax(0) - seen.amin(0)) / 2, (problem.u_max - problem.u_min).amax(0) / 2
    size[nx:] = torch.where(span.isfinite(), span, size[nx:])
    size = torch.where(size > 0, size, 1.0 if reference is None else 0.0)
    target = known[-1]
    for _ in range(min(MOST_STARTS, max(SEARCH_WORK // (T * nx**2), 6 if optima > 1 else 2))):
        # Wander about the start, then join the target at a random time.
        blend = torch.linspace(0, 1 / rng.uniform(0.15, 1.0), T + 1, dtype=torch.float64).clamp_max(1)[:, None]
        reach = size * rng.uniform() ** 3  # mostly small, since a failed trial makes all that was seen look large
        wander = reach * _waves(rng, T + 1, len(size), int(rng.integers(4, 16))) * (4 * blend * (1 - blend))
        path = rest + blend**2 * (target - rest) + wander
        known.append(join(path[:, :nx], path[:-1, nx:].clamp(problem.u_min, problem.u_max)))
    return known


def probe(situation: Situation, solution: Solution, calibration: float) -> tuple[Tensor, float]:
    """A change of path (T+1, nz) towards the optimum of one plausible model, and the cost lost to not knowing which.

    An error in the Jacobians (10b) tilts the gradient through the costate, as in (20), and so moves the optimum.
    """
    problem, step, limits, path = situation.problem, solution.step, solution.limits, solution.path
    T, nx, nz = solution.jacobian.shape
    if not situation.identifier.model.gp or not step:
        return zeros(T + 1, nz), 0.0
    # Signals that press against a bound stay there.
    room = (limits.levels - limits.values(path)).clamp_min(0) + 1e-6 * limits.levels.abs() + TINY
    stiffness, rows = (
        (step.multipliers / room).nan_to_num(0.0, 0.0),
        torch.cat([limits.rows[:, :nx], limits.rows[:, nx - nz :]], 1),
    )
    system, hessian, changes = (solution.jacobian, zeros(T, nx)), problem.objective.hessian(path), []
    knots = torch.linspace(0, T - 1, min(T, 32)).round().long()
    for error in situation.identifier.model.slope_errors(path[knots], knots, situation.rng, 4):
        tilt = zeros(T + 1, nz)
        tilt[:-1] = (step.costate[:, :, None] * stretch(error.flatten(1)[None], T)[0].view(T, nx, nz)).sum(1)
        changes.append(
            forward(*system, *riccati(*system, hessian, tilt, rows, stiffness, zeros(0, 0, 0), problem.delay))
        )
    losses = [energy(hessian, change) for change in changes]
    doubt = calibration * sum(losses) / len(losses)
    if not (0 < doubt < math.inf and losses[0] > 0):
        return zeros(T + 1, nz), 0.0
    change, inputs = changes[0] * math.sqrt(min(doubt, 0.01 * abs(solution.cost)) / 4 / losses[0]), path[:-1, nx:]
    allowed = GENTLE * (inputs.amax(0) - inputs.amin(0)).maximum(1e-3 * inputs.abs().amax(0))
    return change * min(1.0, float((allowed / rms(change[:-1, nx:])).nan_to_num(1.0).min())), doubt


def wake_idle_inputs(situation: Situation, plan: Plan, jacobian: Tensor, path: Tensor) -> Plan:
    """Excite the inputs that have no effect on the model and that no trial has moved: no optimum would try them."""
    problem = situation.problem
    idle = ~jacobian[..., problem.nx :].any(0).any(0)
    for trial in situation.trials:
        idle &= (trial.commands == trial.commands[0]).all(0)
    if not idle.any() or not situation.identifier.model.learnable.any():
        return plan
    # The only sizes on offer: the input's bounds, and the input that adds a tenth to the cost.
    weight = problem.objective.hessian(path)[:-1].diagonal(dim1=1, dim2=2).mean(0)[problem.nx :]
    affordable = (
        (0.2 * abs(plan.info["predicted_cost"]) / problem.horizon / weight).sqrt().nan_to_num(math.inf, math.inf)
    )
    size = affordable.minimum((problem.u_max - problem.u_min).amin(0) / 2).nan_to_num(0.0, 0.0)
    excitation = idle * size * _multisine(situation.rng, problem.horizon, problem.nu)
    excited = Plan(plan.inputs + excitation, plan.states, plan.gains)
    commands = follow_linear(excited.loop(problem), path, plan.states[1:], jacobian)[1]
    return Plan(commands, plan.states, plan.gains, plan.info)
