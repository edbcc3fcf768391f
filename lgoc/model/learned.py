"""The dynamics (12): a base model plus the GP's mean."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lgoc.experiment import Experiment
from lgoc.model import hyperparameters
from lgoc.model.gp import SUMS, ResidualGP
from lgoc.model.settings import GP
from lgoc.numerics.arrays import normal, rms, zeros
from lgoc.numerics.dynamics import Dynamics
from lgoc.problem import Problem

FIT_POINTS = 200  # the hyperparameters see this many points; the posterior sees all


class LearnedModel:
    """Without `settings` there is no GP, and this is the base model alone."""

    def __init__(self, problem: Problem, base: Dynamics, settings: GP | None) -> None:
        self.nx, self.base, self.settings = problem.nx, base, settings or GP()
        self.features = self.settings.features(problem) if settings else None
        self.learnable = [i for i in range(self.nx) if settings and i not in settings.exact]
        self.gp: ResidualGP | None = None
        self.size = zeros(self.nx)  # of each component of g; zero where the GP has no output
        self.floor = zeros(self.nx)  # least noise variance of each, relative to size²
        self._along: tuple[Tensor, Tensor, Tensor] | None = None
        if self.settings.fixed:
            self.size[self.learnable] = 1.0
        self._build()

    def _build(self) -> None:
        self.outputs, self._along = self.size.nonzero()[:, 0], None
        self.gp = None
        if self.features and len(self.outputs):
            floor = None if self.settings.fixed else self.floor[self.outputs]
            self.gp = self.settings.build(self.features, len(self.outputs), floor)

    def _inputs(self, z: Tensor, nominal: Tensor, t: Tensor) -> Tensor:
        assert self.features
        return self.features(z, nominal, t).to(self.settings.device)

    def _targets(self, residuals: Tensor) -> Tensor:
        if len(self.outputs) < self.nx:
            residuals = residuals[:, self.outputs]
        return (residuals if self.settings.fixed else residuals / self.size[self.outputs]).to(self.settings.device)

    def _scatter(self, values: Tensor) -> Tensor:
        """From the GP's outputs along axis 0 to all states, in their units."""
        values = values.cpu()
        if not self.settings.fixed:
            values = values * self.size[self.outputs].view(-1, *[1] * (values.ndim - 1))
        if len(values) == self.nx:
            return values
        return values.new_zeros(self.nx, *values.shape[1:]).index_copy_(0, self.outputs, values)

    def step(self, z: Tensor, t: Tensor) -> Tensor:
        nominal = self.base.step(z, t)
        return nominal + self._scatter(self.gp.mean(self._inputs(z, nominal, t)))[:, 0].T if self.gp else nominal

    def linearise(self, z: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        return self._enhance(z, t, *self.base.linearise(z, t))

    def _enhance(
        self, z: Tensor, t: Tensor, nominal: Tensor, jacobian: Tensor, known: list[Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        """Add the GP's mean and its derivative to the base model's, as (15) needs."""
        if not self.gp or not self.features:
            return nominal, jacobian
        mean = self._scatter(self.gp.mean(self._inputs(z, nominal, t), True, known)).permute(2, 0, 1)
        return nominal + mean[..., 0], jacobian.add_(self.features.chain(mean[..., 1:], z, jacobian))

    def along(self, experiment: Experiment) -> tuple[Tensor, Tensor]:
        """`linearise` on an experiment's path; free for the one that was just absorbed."""
        if self._along is None or self._along[0] is not experiment.path:
            self._along = experiment.path, *self.linearise(experiment.path[:-1], experiment.steps)
        return self._along[1:]

    def leftover(self, experiment: Experiment) -> Tensor:
        """What the model fails to predict of each transition, (n, nx)."""
        return experiment.path[1:, : self.nx] - self.step(experiment.path[:-1], experiment.steps)

    def absorb(self, experiment: Experiment) -> None:
        """Add the observations (11) of one experiment, at unchanged hyperparameters."""
        if self.gp:
            z, t = experiment.path[:-1], experiment.steps
            nominal, jacobian = self.base.linearise(z, t)
            known = self.gp.add(self._inputs(z, nominal, t), self._targets(self._residuals(experiment, nominal)))
            self._along = experiment.path, *self._enhance(z, t, nominal, jacobian, known)

    def _residuals(self, experiment: Experiment, nominal: Tensor) -> Tensor:
        residuals = experiment.path[1:, : self.nx] - nominal
        return residuals if experiment.target_noise is None else residuals + experiment.target_noise[: len(nominal)]

    def refit(self, experiments: Sequence[Experiment], noise: Tensor) -> None:
        """Learn scales, hyperparameters and posterior from scratch, given the least noise variance (nx,) of (11)."""
        if not self.features:
            return
        z, t = torch.cat([e.path[:-1] for e in experiments]), torch.cat([e.steps for e in experiments])
        nominal = self.base.step(z, t)
        nominals = nominal.split([len(e.steps) for e in experiments])
        residuals = torch.cat([self._residuals(e, part) for e, part in zip(experiments, nominals, strict=True)])
        # One trial cannot tell time from state, so until there are two, g gets the credit.
        t = t if sum(bool(e.steps[0] >= 0) for e in experiments) > 1 else torch.full_like(t, -1)
        sample = slice(None, None, 1 + len(z) // 2000)
        self.features.standardise(z[sample], *self.base.linearise(z[sample], t[sample]))

        warm = dict(zip(self.outputs.tolist(), hyperparameters.read(self.gp), strict=True)) if self.gp else {}
        size = torch.where(rms(residuals) > 1e-12 * rms(nominal), (rms(residuals) ** 2 + noise).sqrt(), 0.0)
        self.size = zeros(self.nx).index_copy_(0, torch.tensor(self.learnable, dtype=torch.long), size[self.learnable])
        self.floor = (noise / self.size**2).nan_to_num(0.0, 0.0)
        self._build()
        if not self.gp:
            return
        inputs, targets = self._inputs(z, nominal, t), self._targets(residuals)
        cold = hyperparameters.read(self.gp)
        start = torch.stack([warm.get(i, row) for i, row in zip(self.outputs.tolist(), cold, strict=True)])
        rows = _spread_out(inputs[:, :-1], FIT_POINTS)
        hyperparameters.fit(self.gp, inputs[rows], targets[rows], start if warm else None)
        priority = torch.full_like(inputs[:, 0], 0.1)
        priority[-len(experiments[-1].steps) :] = 1.0
        self.gp.add(inputs, targets, priority)

    def deviation(self, z: Tensor, t: Tensor) -> Tensor:
        """The posterior standard deviation of g, from (9b), as (n, nx)."""
        if not self.gp:
            return zeros(len(z), self.nx)
        return self._scatter(self.gp.posterior(self._inputs(z, self.base.step(z, t), t))[1].sqrt()).T

    def noise(self) -> Tensor:
        """The standard deviation σ_ε of (11) for each state, (nx,)."""
        return self._scatter(self.gp.noise[:, 0].sqrt().expand(len(self.outputs))) if self.gp else zeros(self.nx)

    def error_bound(self, z: Tensor, t: Tensor, norm_bound: float, delta: float = 0.05) -> Tensor:
        """Lemma 3.2: |m − g| stays below this (n, nx) with probability 1 − δ, if ‖g‖²_κ ≤ norm_bound."""
        bound = self.deviation(z, t)
        if self.gp:
            bound[:, self.outputs] *= self.gp.confidence_factor(norm_bound, delta).cpu()
        return bound

    def errors(self, z: Tensor, t: Tensor, seed: int, count: int) -> Tensor:
        """Posterior samples (count, n, nx) of g − m. The same seed gives the same functions at other points."""
        if not self.gp:
            return zeros(count, len(z), self.nx)
        draws = normal(np.random.default_rng(seed), len(self.outputs), count, self.gp.used.shape[1] + 1)
        inputs = self._inputs(z, self.base.step(z, t), t)
        return self._scatter(self.gp.errors(inputs, draws.to(inputs.device))).permute(1, 2, 0)

    def slope_errors(self, z: Tensor, t: Tensor, rng: np.random.Generator, count: int) -> Tensor:
        """Samples (count, n, nx, nz) of the Jacobian's error by (10b), each varying smoothly along z."""
        nominal, jacobian = self.base.linearise(z, t)
        if not self.gp or not self.features:
            return zeros(count, *jacobian.shape)
        values, vectors = torch.linalg.eigh(self.gp.slope_covariance(self._inputs(z, nominal, t)).cpu())
        root = (vectors * values.clamp_min(0).sqrt()[..., None, :]) @ vectors.mT
        slopes = self._scatter(root @ normal(rng, len(self.outputs), 1, self.features.size, count))
        return torch.stack([self.features.chain(slope, z, jacobian) for slope in slopes.permute(3, 1, 0, 2)])

    def state(self) -> dict[str, Tensor]:
        if not self.gp or not self.features:
            return {}
        scales = {"size": self.size, "floor": self.floor, "centre": self.features.centre, "scale": self.features.scale}
        sums = {name: getattr(self.gp, name).cpu() for name in SUMS}
        return scales | sums | {"hyperparameters": hyperparameters.read(self.gp).cpu()}

    def restore(self, state: dict[str, Tensor]) -> None:
        if not state or not self.features:
            return
        self.size, self.floor = state["size"], state["floor"]
        self.features.centre, self.features.scale = state["centre"], state["scale"]
        self._build()
        assert self.gp
        hyperparameters.write(self.gp, state["hyperparameters"])
        self.gp.forget()
        for name in SUMS:
            setattr(self.gp, name, state[name].to(self.settings.device if name != "count" else "cpu"))
        self.gp.condition()


def _spread_out(points: Tensor, count: int) -> Tensor:
    """Up to `count` row numbers, evenly spaced by distance travelled, so that fast and rare motion is not missed."""
    if len(points) <= count:
        return torch.arange(len(points))
    stride = max(1, len(points) // (8 * count))  # over single samples, noise would pass for motion
    travel = (points[::stride].diff(dim=0).norm(dim=1).cpu() + 1e-12).sqrt().cumsum(0)
    marks = torch.linspace(0, float(travel[-1]), count, dtype=torch.float64)
    return torch.searchsorted(travel, marks).unique() * stride
