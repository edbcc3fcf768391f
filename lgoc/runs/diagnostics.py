"""How good the model is. Nothing here feeds back into the learner."""

import copy
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lgoc.experiment import Experiment
from lgoc.model.identification import Identifier
from lgoc.numerics.arrays import TINY, rms
from lgoc.numerics.dynamics import Dynamics
from lgoc.optim.adjoint import descent_direction

STARTS = 400  # of free runs, spread over a log
MOTION = 0.05  # a step is in motion if it changes some state by this share of that state's largest step


def estimated(identifier: Identifier, experiment: Experiment) -> Experiment:
    """A copy of an unlearned experiment whose path holds the readings, and estimates of the other states."""
    experiment, problem = copy.copy(experiment), identifier.problem
    identifier.prepare(experiment)
    if len(problem.measured) < problem.stated:
        smoother = copy.copy(identifier.smoother)
        for _ in range(3):
            smoother.run(identifier.model, [experiment], learn_noise=False)
        experiment.path[:, problem.measured] = experiment.mended
    return experiment


def free_runs(step: Callable[[Tensor, Tensor], Tensor], path: Tensor, steps: Tensor, nx: int, length: int) -> Tensor:
    """RMS errors (length + 1, nx) under the logged inputs: row k after k steps, and row 0 after one step in motion.

    At rest, friction holds a machine against any model, which hides errors of delay and inertia.
    """
    misses, moves = step(path[:-1], steps) - path[1:, :nx], path[:, :nx].diff(dim=0).abs()
    moving = (moves >= MOTION * moves.amax(0).clamp_min(TINY)).any(1)
    errors = [rms(misses[moving]), rms(misses)]
    if length == 1:
        return torch.stack(errors)
    starts = torch.arange(0, len(path) - length, 1 + len(path) // STARTS)
    states = path[starts, :nx]
    for k in range(length):
        states = step(torch.cat([states, path[starts + k, nx:]], 1), steps[starts + k])
        if k:  # the one-step error above covers every row, not just the starts
            errors.append(rms(states - path[starts + k + 1, :nx]))
    return torch.stack(errors)


def prediction_errors(identifier: Identifier, experiments: Sequence[Experiment], length: int) -> Tensor:
    """`free_runs` (2, length + 1, n_measured) of the nominal and the learned model on logs that were not learned."""
    stated, problem, errors = identifier.stated, identifier.problem, []

    def timeless(z: Tensor, t: Tensor) -> Tensor:
        return identifier.model.typical(z)

    for experiment in experiments:
        e = estimated(identifier, experiment)
        plain = stated.path(e.path[:, : stated.nx], e.commands[: len(e.steps)])  # without a delay that was found
        plain[: stated.delay] = stated.narrow(e.path[: stated.delay])
        nominal = free_runs(stated.nominal.step, plain, e.steps, stated.nx, length)
        learned = free_runs(identifier.model.step if e.of_task else timeless, e.path, e.steps, problem.nx, length)
        errors.append(torch.stack([nominal[:, stated.measured], learned[:, stated.measured]]))
    return rms(torch.stack(errors))


def model_report(identifier: Identifier, experiment: Experiment) -> dict[str, float]:
    """One-step errors and the GP's uncertainty on a trial before it is learned."""
    problem = identifier.stated
    nominal, learned = prediction_errors(identifier, [experiment], 1)[:, 1]
    rows = slice(None, None, 1 + len(experiment.steps) // 64)
    deviation = rms(identifier.model.deviation(experiment.path[:-1][rows], experiment.steps[rows]))
    report = {f"error/{problem.state_names[i]}": float(e) for i, e in zip(problem.measured, learned, strict=True)}
    if identifier.model.gp:
        report |= {f"uncertainty/{name}": float(deviation[i]) for i, name in enumerate(problem.state_names)}
    wrong = nominal > 1e-9 * experiment.path[:, problem.measured].abs().amax(0)
    return report | {"model_error": float(rms(learned[wrong] / nominal[wrong]).nan_to_num(0.0))}


def gradient_report(identifier: Identifier, trial: Experiment, truth: Dynamics | None) -> dict[str, float]:
    """The norm of the model's direction v (15) at a learned trial, and of its error Δv (20) against the true (7)."""
    problem, path = identifier.problem, trial.whole
    assert trial.plan
    gains = trial.plan.widen(problem).gains
    direction = descent_direction(problem.objective, path, identifier.model.along(trial)[1], gains, problem.delay)
    report = {"gradient_norm": float(direction.norm())}
    if truth is not None and problem is identifier.stated:
        exact = descent_direction(
            problem.objective, path, truth.linearise(path[:-1], problem.steps)[1], gains, problem.delay
        )
        report["gradient_error"] = float((direction - exact).norm())
    return report
