"""Looking beyond the current plan: other local optima on the model, and excitation on the machine."""

import math

import numpy as np
import torch
from torch import Tensor

from lgoc.costs import energy
from lgoc.experiment import Experiment, Plan
from lgoc.numerics.arrays import join, normal, stretch, zeros
from lgoc.numerics.riccati import forward, riccati
from lgoc.numerics.rollout import follow_linear
from lgoc.optim.shooting import Solution
from lgoc.optim.situation import Situation

MOST_STARTS = 24
SEARCH_WORK = 30_000  # starts · T · nx², so that small problems get a wide search and large ones a short one


def _waves(rng: np.random.Generator, steps: int, size: int, knots: int) -> Tensor:
    """Random piecewise-linear signals (steps, size) of about unit size."""
    return stretch(normal(rng, 1, min(knots, max(steps, 2)), size), steps)[0]


def guesses(situation: Situation, anchor: Experiment | None) -> list[Tensor]:
    """Paths to start the solver from. Random ones join while the model is still surprised by the machine."""
    problem, trials, rng = situation.problem, situation.trials, situation.rng
    nx, T, rest = problem.nx, problem.horizon, problem.at_rest()
    known = [anchor.path] if anchor and len(anchor.steps) == T else []
    last = trials[-1] if trials else None
    info = last.plan.info if last and last.plan else {}
    if last and known and abs(last.cost - info.get("predicted_cost", math.inf)) < 0.05 * abs(last.cost):
        return known
    if last and last.plan:
        known.append(last.plan.path(problem))
    if last and info.get("optima") == 1 and T * nx**2 * 8 > SEARCH_WORK:
        return known[:1]
    reference = problem.objective.reference
    known += [rest] if reference is None else [rest, join(reference[:, :nx], rest[:-1, nx:])]

    seen = torch.cat([*known, *(trial.path for trial in trials)])
    size = (seen.amax(0) - seen.amin(0)) / 2
    span = (problem.u_max - problem.u_min).amax(0) / 2
    size[nx:] = torch.where(span.isfinite(), span, size[nx:])
    size = torch.where(size > 0, size, 1.0 if reference is None else 0.0)
    count = min(MOST_STARTS, max(SEARCH_WORK // (T * nx**2), 6 if info.get("optima", 1) > 1 else 2))
    target = known[-1]
    paths = []
    for _ in range(count):
        # Wander about the start, then join the target at a random time.
        blend = torch.linspace(0, 1 / rng.uniform(0.15, 1.0), T + 1, dtype=torch.float64).clamp_max(1)[:, None]
        wander = size * _waves(rng, T + 1, len(size), int(rng.integers(4, 16))) * (4 * blend * (1 - blend))
        path = rest + blend**2 * (target - rest) + wander
        paths.append(join(path[:, :nx], path[:-1, nx:].clamp(problem.u_min, problem.u_max)))
    return known + paths


def probe(situation: Situation, solution: Solution) -> tuple[Tensor, float]:
    """A change of path (T+1, nz) towards the optimum of one plausible model, and the cost lost to not knowing which.

    An error in the Jacobians (10b) tilts the gradient through the costate, as in (20), and so moves the optimum.
    """
    problem, step = situation.problem, solution.step
    T, nx, nz = solution.jacobian.shape
    if not situation.identifier.model.gp or not step:
        return zeros(T + 1, nz), 0.0
    knots = torch.linspace(0, T - 1, min(T, 32)).round().long()
    errors = situation.identifier.model.slope_errors(solution.path[knots], knots, situation.rng, 4)
    hessian = problem.objective.hessian(solution.path)
    # Signals that press against a bound stay there.
    limits = solution.limits
    room = (limits.levels - limits.values(solution.path)).clamp_min(0)
    rows, stiffness = limits.rows, (step.multipliers / (room + 1e-6 * limits.levels.abs() + 1e-12)).nan_to_num(0.0)
    if limits.rated:
        rows, stiffness = torch.cat([rows[:, :nx], rows[:, -problem.nu :]], 1), stiffness
    changes = []
    for error in errors:
        tilt = zeros(T + 1, nz)
        tilt[:-1] = (step.costate[:, :, None] * stretch(error.flatten(1)[None], T)[0].view(T, nx, nz)).sum(1)
        system = solution.jacobian, zeros(T, nx)
        changes.append(forward(*system, *riccati(*system, hessian, tilt, rows, stiffness, zeros(0, 0, 0), problem.delay)))
    losses = [energy(hessian, change) for change in changes]
    doubt = sum(losses) / len(losses)
    if not 0 < doubt < math.inf:
        return zeros(T + 1, nz), 0.0
    # Never spend more than a small share of the cost on curiosity.
    budget = min(doubt, 0.01 * abs(solution.cost)) / 4
    return changes[0] * math.sqrt(budget / losses[0]), doubt


def wake_idle_inputs(situation: Situation, plan: Plan, jacobian: Tensor) -> Plan:
    """Excite the inputs that have no effect on the model and that no trial has moved: no optimum would try them."""
    problem = situation.problem
    idle = ~jacobian[..., problem.nx :].any(0).any(0)
    for trial in situation.trials:
        idle &= (trial.commands == trial.commands[0]).all(0)
    if not idle.any() or not situation.identifier.model.learnable:
        return plan
    # Without bounds, the only size on offer is the input that costs as much as the whole plan.
    path = plan.path(problem)
    weight = problem.objective.hessian(path)[:-1].diagonal(dim1=1, dim2=2).mean(0)[problem.nx :]
    affordable = (0.02 * abs(plan.info["predicted_cost"]) / problem.horizon / weight).sqrt().nan_to_num(0.0, 0.0)
    span = (problem.u_max - problem.u_min).amin(0) / 4
    wave = _waves(situation.rng, problem.horizon, problem.nu, 30) * torch.where(span.isfinite(), span, affordable)
    excited = Plan(plan.inputs + idle * wave, plan.states, plan.gains)
    commands = follow_linear(excited.loop(problem), path, plan.states[1:], jacobian)[1]
    return Plan(commands, plan.states, plan.gains, plan.info)
