"""The dynamics (12): a base model plus the GP's mean."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from lgoc.errors import LgocError
from lgoc.experiment import Experiment
from lgoc.model import hyperparameters
from lgoc.model.features import SCALES, Features, Points
from lgoc.model.gp import ResidualGP
from lgoc.model.outputs import Outputs
from lgoc.model.settings import GP
from lgoc.model.symmetry import Symmetry
from lgoc.numerics.arrays import normal, packed, robust_rms, zeros
from lgoc.numerics.dynamics import Dynamics
from lgoc.problem import Problem

OUTPUTS = ("size", "follows", "floor")


class LearnedModel:
    """Without `settings` there is no GP, and this is the base model alone."""

    def __init__(self, problem: Problem, base: Dynamics, settings: GP | None) -> None:
        self.nx, self.base, self.settings = problem.nx, base, settings or GP()
        self.features = self.settings.features(problem)
        self.learnable = torch.arange(self.nx) < (problem.stated if settings else 0)
        self.learnable[list(self.settings.exact)] = False
        self.unmeasured = torch.tensor([i < problem.stated and i not in problem.measured for i in range(self.nx)])
        self.clear()

    def clear(self) -> None:
        """Forget all data."""
        self._build(Outputs(self.learnable.double() * self.settings.fixed, zeros(self.nx, self.nx), zeros(self.nx)))

    def _build(self, outputs: Outputs) -> None:
        self.adopt(self.features, outputs, self.settings.build(self.features, outputs) if len(outputs.states) else None)

    def adopt(self, features: Features, outputs: Outputs, gp: ResidualGP | None) -> None:
        self.features, self.outputs, self.gp = features, outputs, gp
        self._along: tuple[Tensor, Tensor, Tensor] | None = None

    def _at(self, z: Tensor, t: Tensor, slope: bool = False) -> Points:
        points = self.features.at(self.base, z, t, slope)
        points.inputs = points.inputs.to(self.settings.device)
        return points

    def step(self, z: Tensor, t: Tensor) -> Tensor:
        if not self.gp:
            return self.base.step(z, t)
        points = self._at(z, t)
        return points.nominal + self.outputs.residuals(self.gp.mean(points.inputs))[:, 0].T

    def typical(self, z: Tensor) -> Tensor:
        """Next states at no particular time: what depends on time alone enters with its mean over a trial."""
        t = torch.cat([torch.tensor([-1]), torch.arange(0, self.features.horizon, 1 + self.features.horizon // 100)])
        drift = self.step(z.nan_to_num(0.0, 0.0, 0.0)[:1].expand(len(t), -1), t)
        return self.step(z, torch.full((len(z),), -1)) + (drift[1:] - drift[0]).mean(0).nan_to_num(0.0)

    def linearise(self, z: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        return self._enhance(self.gp, self._at(z, t, slope=True)) if self.gp else self.base.linearise(z, t)

    def _enhance(self, gp: ResidualGP, points: Points, known: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Add the GP's mean and its derivative to the base model's, as (15) needs."""
        mean = self.outputs.residuals(gp.mean(points.inputs, True, known)).permute(2, 0, 1)
        return points.nominal + mean[..., 0], points.jacobian.add_(self.features.chain(mean[..., 1:], points))

    def along(self, trial: Experiment) -> tuple[Tensor, Tensor]:
        """`linearise` along a whole trial; free for the one that was just absorbed."""
        path = trial.whole
        if self._along is None or self._along[0] is not path:
            self._along = path, *self.linearise(path[:-1], torch.arange(len(path) - 1))
        return self._along[1:]

    def leftover(self, experiment: Experiment) -> Tensor:
        """What the model fails to predict of each transition, (n, nx)."""
        predicted = self.step(experiment.path[:-1], experiment.steps)
        return (experiment.path[1:, : self.nx] - predicted).nan_to_num(0.0, 0.0, 0.0)

    def held_out_error(self, experiment: Experiment) -> Tensor:
        """The typical error (nx,) on a learned transition, had that one been left out."""
        errors = self.leftover(experiment)
        if self.gp:
            leverage = self.gp.leverage(self._at(experiment.path[:-1], experiment.steps).inputs).cpu()
            errors[:, self.outputs.states] /= (1 - leverage.T).clamp_min(1e-9)
        return robust_rms(errors)

    def absorb(self, experiment: Experiment) -> None:
        """Add the observations (11) of one experiment, at unchanged hyperparameters."""
        if self.gp:
            path = packed(experiment.path.T).T  # torch works fastest along contiguous signals
            points = self._at(path[:-1], experiment.steps, slope=True)
            targets = self.outputs.targets(experiment.disturb(path[1:, : self.nx] - points.nominal))
            if not math.isfinite(targets.sum()):
                row = int(targets.isfinite().all(1).cumprod(0).sum())
                raise LgocError(
                    f"the nominal model gives NaN or inf at row {row} of trial {experiment.trial}; mend it there"
                )
            known = self.gp.add(points.inputs, targets.to(self.settings.device))
            self._along = experiment.path, *self._enhance(self.gp, points, known)

    def _variance(self, z: Tensor, t: Tensor) -> Tensor:
        return self.gp.posterior(self._at(z, t).inputs)[1].cpu() if self.gp else zeros(0, len(z))

    def deviation(self, z: Tensor, t: Tensor) -> Tensor:
        """The posterior standard deviation of g, from (9b), as (n, nx)."""
        return (self.outputs.mix**2 @ self._variance(z, t)).sqrt().T

    def noise(self) -> Tensor:
        """The standard deviation σ_ε of (11) for each state, (nx,)."""
        return (self.outputs.mix**2 * self.gp.noise.T.cpu()).sum(1).sqrt() if self.gp else zeros(self.nx)

    def error_bound(self, z: Tensor, t: Tensor, norm_bound: float, delta: float = 0.05) -> Tensor:
        """Lemma 3.2: |m − g| stays below this (n, nx) with probability 1 − δ, if ‖g‖²_κ ≤ norm_bound."""
        rho = self.gp.confidence_factor(norm_bound, delta).cpu() if self.gp else zeros(0)
        return (self.outputs.mix.abs() * rho @ self._variance(z, t).sqrt()).T

    def errors(self, z: Tensor, t: Tensor, seed: int, count: int) -> Tensor:
        """Posterior samples (count, n, nx) of g − m. The same seed gives the same functions at other points."""
        if not self.gp:
            return zeros(count, len(z), self.nx)
        draws = normal(np.random.default_rng(seed), self.gp.outputs, count, self.gp.used.shape[1] + 1)
        return self.outputs.residuals(self.gp.errors(self._at(z, t).inputs, draws.to(self.settings.device))).permute(
            1, 2, 0
        )

    def slope_errors(self, z: Tensor, t: Tensor, rng: np.random.Generator, count: int) -> Tensor:
        """Samples (count, n, nx, nz) of the Jacobian's error by (10b), each varying smoothly along z."""
        assert self.gp
        points = self._at(z, t, slope=True)
        values, vectors = torch.linalg.eigh(self.gp.slope_covariance(points.inputs).cpu())
        root = (vectors * values.clamp_min(0).sqrt()[..., None, :]) @ vectors.mT
        slopes = self.outputs.residuals(root @ normal(rng, self.gp.outputs, 1, self.features.size, count))
        return torch.stack([self.features.chain(slope, points) for slope in slopes.permute(3, 1, 0, 2)])

    def state(self) -> dict[str, Tensor]:
        state = {name: getattr(self.features, name) for name in SCALES}
        state |= {name: getattr(self.outputs, name) for name in OUTPUTS}
        symmetry = self.features.symmetry
        state |= {"angles": torch.tensor(sorted(symmetry.angles)).long(), "mirror": torch.tensor(symmetry.mirror)}
        if self.gp:
            state |= self.gp.state()
            state["hyperparameters"] = hyperparameters.read(self.gp)
        return state

    def restore(self, state: dict[str, Tensor]) -> None:
        self.features = self.features.assuming(Symmetry(frozenset(state["angles"].tolist()), bool(state["mirror"])))
        for name in SCALES:
            setattr(self.features, name, state[name])
        self._build(Outputs(*(state[name] for name in OUTPUTS)))
        if self.gp:
            stored = state["hyperparameters"]  # format 1 has none for the curves, which come last and then stay flat
            lacking = hyperparameters.read(self.gp).shape[1] - stored.shape[1]
            hyperparameters.write(self.gp, pad(stored, (0, lacking), value=-100.0))
            self.gp.restore(state)
