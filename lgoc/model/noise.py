"""Telling a sensor's noise from an error of the model."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lgoc.experiment import Experiment
from lgoc.model.learned import LearnedModel
from lgoc.numerics.arrays import TINY, correlation, rms, robust_rms, zeros
from lgoc.problem import Problem

ROWS, RUN = 10_000, 50  # so many transitions, in runs of this length, show a correlation to about 0.01


def looks_noisy(model: LearnedModel, experiments: Sequence[Experiment]) -> bool:
    """Sensor noise enters successive prediction errors with opposite signs; a wrong model mostly does not."""
    z, t = torch.cat([e.path[:-1] for e in experiments]), torch.cat([e.steps for e in experiments])
    rows = torch.arange(len(z)) // RUN % max(1, len(z) // ROWS) == 0
    z, t, successors = z[rows], t[rows], torch.cat([e.path[1:, : model.nx] for e in experiments])[rows]
    errors, steps = (successors - model.step(z, t)).nan_to_num(0.0, 0.0, 0.0), successors - z[:, : model.nx]
    alternating = correlation(errors[1:], errors[:-1]) < -max(0.1, min(0.35, 3 / len(errors) ** 0.5))
    alternating &= correlation(errors[1:].sign(), errors[:-1].sign()) < 0  # throughout, unlike a burst of chatter
    visible = rms(errors) > 1e-2 * rms(steps) + 1e-12 * rms(experiments[-1].path[:, : model.nx])
    noisy = alternating & visible
    return len(errors) >= 20 and bool((noisy & ~ringing(errors, z[:, model.nx :], noisy).any(0)).any())


def evident_noise(problem: Problem, experiment: Experiment) -> Tensor:
    """Sensor variances (n_measured,) that show without a GP, which could hide noise by fitting it; else zeros."""
    if experiment.evident is None:
        experiment.evident = _roughness(problem, experiment)
    return experiment.evident


def _roughness(problem: Problem, experiment: Experiment) -> Tensor:
    """Third differences of the nominal residual leave noise and the kinks of the input.

    Only noise is equally rough all the time, and grows with further differences as fast as chance does.
    """
    n, none = len(experiment.path), zeros(len(problem.measured))
    if len(problem.measured) < problem.stated or n < 30:
        return none
    states = experiment.mended[:, torch.tensor(problem.measured).argsort()]
    path = torch.cat([states, experiment.path[:, problem.stated :]], 1)
    residuals = (path[1:, : problem.nx] - problem.nominal.step(path[:-1], experiment.steps))[:, problem.measured]
    rough = residuals.diff(n=3, dim=0).nan_to_num(0.0, 0.0, 0.0)
    sizes = torch.stack([robust_rms(part) for part in rough.tensor_split(min(4, max(2, n // 25)))])
    typical = rough.abs().median(0).values
    growth = rough.diff(n=2, dim=0).abs().median(0).values / typical  # 3.6 for noise
    gaussian = n > 100 or typical > 0.45 * rough.abs().quantile(0.75, 0)  # 0.59 for noise, less with outliers
    variance = sizes.amin(0) ** 2 / 70  # 70 is the sum of the squared weights of a fourth difference
    visible = variance.sqrt() > 3e-3 * rms(experiment.mended.diff(dim=0)) + 1e-12 * rms(experiment.mended)
    noisy = visible & gaussian & (growth > 2.8) & (sizes.amin(0) > 0.3 * sizes.amax(0))
    return torch.where(noisy & ~ringing(residuals, path[:-1, problem.nx :], noisy).any(0), variance, none)


def ringing(errors: Tensor, inputs: Tensor, suspects: Tensor) -> Tensor:
    """Slopes (nu, k) of the errors (n, k) by the inputs (n, nu), for the suspects (k,) that those make rough.

    An input that acts more strongly than modelled makes the feedback ring from sample to sample, which looks like
    noise. But no input foretells a reading's own noise: of its third differences, any fit leaves at least 1 / √70.
    """
    if not suspects.any() or len(errors) < 20 + inputs.shape[1]:
        return zeros(inputs.shape[1], len(suspects))
    errors = errors.nan_to_num(0.0, 0.0, 0.0)
    causes, effects = inputs.diff(n=3, dim=0), errors.diff(n=3, dim=0)
    sizes = rms(causes) + TINY
    slopes = torch.linalg.lstsq(causes / sizes, effects, driver="gelsd").solution / sizes[:, None]
    explained = robust_rms(effects - causes @ slopes) < 0.1 * robust_rms(effects)
    # Mains hum can alternate just so, and the feedback with it. The even rows are free of that, as are the odd.
    left, whole = (rms(rows.unfold(0, 2, 2).diff(n=3, dim=0)) for rows in (errors - inputs @ slopes, errors))
    return slopes * (suspects & explained & (left < 0.25 * whole).any(1))
