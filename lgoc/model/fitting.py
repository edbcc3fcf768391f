"""A model from scratch: scales, outputs, symmetries and hyperparameters, then the posterior."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lgoc.errors import LgocError
from lgoc.experiment import Experiment
from lgoc.model import hyperparameters
from lgoc.model.features import Features
from lgoc.model.gp import ResidualGP
from lgoc.model.hidden import defining
from lgoc.model.learned import LearnedModel
from lgoc.model.outputs import Outputs, choose_outputs
from lgoc.model.symmetry import candidates


class _Fit(NamedTuple):
    misfit: float
    features: Features
    gp: ResidualGP


def refit(
    model: LearnedModel, experiments: Sequence[Experiment], intended: Tensor, noise: Tensor, blur: Tensor
) -> None:
    """Relearn `model` from the experiments, given the least noise variance (nx,) of (11) and the `blur` of features.

    The rows `intended` (m, nz) show where plans want to go, which gives a size to signals that have not moved yet.
    """
    if not model.learnable.any():
        return
    base, known, device = model.base, model.features, model.settings.device
    known.blur = blur
    z, t, nominal, residuals, lengths = _transitions(model, experiments)
    some = slice(None, None, 1 + len(z) // 2000)
    jacobian = known.standardise(base, z[some], intended)
    led = defining(base, z, t, model.unmeasured)
    outputs = choose_outputs(residuals, nominal, jacobian, model.learnable, led, noise, len(experiments))
    if not len(outputs.states):
        model.adopt(known, outputs, None)
        return
    targets = outputs.targets(residuals)
    rows, width = hyperparameters.sample(lambda at: known.at(base, z[at], t[at]).inputs[:, : known.signals], lengths)
    # Noise hides the signal from so few points, unless each stands for the mean of its neighbours.
    window = torch.arange(width if noise.any() else 1)
    blocks = (rows[:, None] + window - len(window) // 2).clamp(0, len(z) - 1)
    prior = hyperparameters.SMOOTHED_WIDTH if noise.any() else hyperparameters.PRIOR_WIDTH

    def fitted(features: Features, to_beat: float = math.inf) -> _Fit:
        gp = model.settings.build(features, outputs)
        start = _warm_start(model, gp, outputs) if features.angles == known.angles else None
        inputs = features.at(base, z[blocks.flatten()], t[blocks.flatten()]).inputs.unflatten(0, blocks.shape)
        at, y = (part.mean(1).to(device) for part in (inputs, targets[blocks]))
        # A mean of smoothed rows claims the weight of them all, so it has to show that much more.
        burden = features.symmetry.burden * len(window)
        misfit = hyperparameters.fit(gp, at, y, start, len(window), prior, to_beat - burden)
        return _Fit(float(misfit.sum()) + burden, features, gp)

    best = fitted(known)
    for single in candidates(base, z[some], t[some], known.may_turn, known.symmetry.mirror):
        features = known.assuming(best.features.symmetry.toggled(single))
        best = min(best, fitted(features, best.misfit), key=lambda fit: fit.misfit)
    inputs = best.features.at(base, z, t).inputs.to(device)
    priority = torch.full_like(inputs[:, 0], 0.1)
    priority[len(z) - lengths[-1] :] = 1.0
    best.gp.add(inputs, targets.to(device), priority)
    model.adopt(best.features, outputs, best.gp)


def _transitions(
    model: LearnedModel, experiments: Sequence[Experiment]
) -> tuple[Tensor, Tensor, Tensor, Tensor, list[int]]:
    """Rows z (n, nz), sample numbers (n,), nominal next states and residuals (n, nx), and each experiment's count."""
    z, t = torch.cat([e.path[:-1] for e in experiments]), torch.cat([e.steps for e in experiments])
    successors = torch.cat([e.disturb(e.path[1:, : model.nx].clone()) for e in experiments])
    nominal = model.base.step(z, t)
    defined = nominal.isfinite().all(1)  # noise may carry a reading to where the model has no value
    if not defined.any():
        raise LgocError("the nominal model gives NaN or inf on all the data; check their columns and units")
    lengths = [int(part.sum()) for part in defined.split([len(e.steps) for e in experiments])]
    return z[defined], t[defined], nominal[defined], (successors - nominal)[defined], lengths


def _warm_start(model: LearnedModel, gp: ResidualGP, outputs: Outputs) -> Tensor | None:
    """Hyperparameters for a new GP: the model's where a state has had an output, else the prior's."""
    if not model.gp:
        return None
    warm = dict(zip(model.outputs.states.tolist(), hyperparameters.read(model.gp), strict=True))
    cold = zip(outputs.states.tolist(), hyperparameters.read(gp), strict=True)
    return torch.stack([warm.get(state, row) for state, row in cold])
