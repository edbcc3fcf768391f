"""States and noise levels from sensor readings, by an extended Kalman smoother on the learned model."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import max_pool1d, pad

from lgoc.experiment import Experiment
from lgoc.model.features import signal_scale
from lgoc.model.hidden import defining
from lgoc.model.learned import LearnedModel
from lgoc.model.noise import evident_noise, ringing
from lgoc.numerics.arrays import correlation, zeros
from lgoc.numerics.kalman import smooth
from lgoc.problem import Problem

OUTLIER = 5.0**2  # a reading this many variances from what all others imply is dropped


class Smoother:
    """Holds the sensors' noise variances (n_measured,); they are zero until `run` has estimated them."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.sensors = problem, torch.tensor(problem.measured)
        self.noise = zeros(len(problem.measured))

    @property
    def active(self) -> bool:
        return len(self.sensors) < self.problem.stated or bool(self.noise.any())

    def run(self, model: LearnedModel, experiments: Sequence[Experiment], learn_noise: bool) -> None:
        """One Gauss-Newton pass over each path, with all variances at their maximum likelihood.

        Each experiment has its own process noise, since the model knows some regions better than others.
        """
        nx, sensors = self.problem.nx, self.sensors
        linear = [model.linearise(e.path[:-1], e.steps) for e in experiments]
        scale = signal_scale(torch.cat([e.path for e in experiments]), torch.cat([F[::10] for _, F in linear]))[:nx]
        readings = torch.cat([e.mended for e in experiments])
        least = torch.maximum(_quantum(readings) ** 2 / 12, (1e-7 * scale[sensors]) ** 2)
        evident = torch.stack([evident_noise(self.problem, e) for e in experiments]).median(0).values
        refuted = (self.noise > 0) & (evident > 5 * self.noise)  # then it was the input that was rough
        least = least.maximum(0.3 * evident * ~refuted)
        if not self.noise.any():
            self.noise, learn_noise = readings.diff(n=2, dim=0).abs().nanmedian(0).values.nan_to_num() ** 2 / 3, True
        self.noise = self.noise.maximum(least)

        z, t = torch.cat([e.path[:-1] for e in experiments]), torch.cat([e.steps for e in experiments])
        tasks, exact = [], defining(model.base, z, t, model.unmeasured)
        exact[[*model.settings.exact, *range(self.problem.stated, nx)]] = True  # actuators follow their commands
        for e, (value, jacobian) in zip(experiments, linear, strict=True):
            defects = (value - e.path[1:, :nx]).nan_to_num(0.0, 0.0, 0.0)
            if not model.gp and len(sensors) == self.problem.stated:
                inputs = e.path[:-1, nx:] - e.path[:-1, nx:].mean(0)
                defects -= inputs @ ringing(defects, inputs, correlation(defects[1:], defects[:-1]) < 0)
            # A trial starts near its stated state, though an unmeasured one may have shifted its meaning.
            # Any other log may start anywhere.
            start = ((0.01 + 0.3 * model.unmeasured if e.steps[0] >= 0 else 10.0) * scale) ** 2
            start[sensors] = (0.1 * scale[sensors]) ** 2 + 100 * self.noise
            # Along earlier experiments the GP has taken the smooth errors, so those are spared the work of drifts.
            drifting = ~exact & (e is experiments[-1] or not len(e.process))
            tasks.append(_Task(e, jacobian, defects, sensors, start, scale, exact, drifting))

        for iteration in range(16):
            done, of_sensors = zip(*(task.improve(self.noise) for task in tasks), strict=True)
            settled = iteration > 1 and all(done)
            if learn_noise:
                self.noise, steady = _improve(self.noise, torch.stack(of_sensors).sum(0), least)
                settled &= steady
            if settled:
                break
        for task in tasks:
            task.apply()

    def blur(self) -> Tensor:
        """The noise (nz,) on each signal, as a standard deviation over a 500th of a trial; zero without a sensor."""
        variance = self.noise / max(1.0, self.problem.horizon / 500)
        return zeros(self.problem.nx + self.problem.nu).index_copy_(0, self.sensors, variance.sqrt())

    def target_noise(self, experiments: Sequence[Experiment]) -> Tensor:
        """The least variance (nx,) that the GP may assume. Smoothed paths look cleaner than their readings warrant."""
        variance = torch.stack([e.process for e in experiments]).median(0).values
        stretch = max(1.0, sum(len(e.steps) for e in experiments) / len(experiments) / 60)
        # A lone log was smoothed from scratch, and no other checks the model, so it counts for less.
        blurred = self.noise / stretch**2 / (4 if len(experiments) > 1 else 1)
        # On a fine grid most of the model's error is smooth, and so is the GP's to learn.
        variance[self.sensors] = (variance[self.sensors] / min(stretch, 10)).maximum(blurred)
        return variance


class _Task:
    """One experiment, linearised along its path, with the variances of the model's errors there.

    The errors are white, plus a random walk for the `drifting` states. Without it, a smooth error would call for so
    much white noise that the path followed its readings, and the GP would learn their noise as slopes.
    The start's variances, the states' `scale`, and the masks `exact` and `drifting` are all (nx,).
    """

    def __init__(
        self, experiment: Experiment, jacobian: Tensor, defects: Tensor, sensors: Tensor, start: Tensor, scale: Tensor,
        exact: Tensor, drifting: Tensor,
    ) -> None:  # fmt: skip
        self.experiment, self.scale, self.drifting = experiment, scale, drifting.nonzero()[:, 0]
        self.surprises = experiment.mended.masked_fill(experiment.glitches, torch.nan) - experiment.path[:, sensors]
        self.system = jacobian.contiguous().nan_to_num(), defects, self.surprises, sensors, self.drifting
        seen = defects.square().mean(0)
        white = experiment.process if len(experiment.process) else seen + (1e-3 * scale) ** 2
        size = (seen + white)[drifting]
        self.start, self.process = torch.cat([start, size]), torch.cat([white, 10 * size / len(defects)])
        self.least = (1e-8 * torch.cat([scale, scale[drifting]])) ** 2
        self.free = pad(~exact, (0, len(size)), value=True)

    def improve(self, noise: Tensor) -> tuple[bool, Tensor]:
        """Smooth, then drop outliers or else adjust the variances. Returns whether those stand, and moments (2, ny)."""
        self.states, of_w, of_v = smooth(*self.system, self.process, noise, self.start)
        outliers, done = _outliers(of_w, of_v), False
        self.surprises[outliers] = torch.nan
        if not outliers.any():
            process, done = _improve(self.process, of_w.sum(1), self.least)
            self.process = process.where(self.free, 0.0)
        return done, of_v.sum(1)

    def apply(self) -> None:
        """Move the path, and note the mean square of the model's errors along it."""
        e, nx = self.experiment, len(self.scale)
        correction, drift = self.states.nan_to_num(0.0, 0.0, 0.0).tensor_split([nx], 1)
        # The linearisation holds only so far; the next pass goes on from there.
        e.path = torch.cat([e.path[:, :nx] + correction.clamp(-10 * self.scale, 10 * self.scale), e.path[:, nx:]], 1)
        e.process = self.process[:nx].index_add(0, self.drifting, drift.square().mean(0))


def _improve(variance: Tensor, moments: Tensor, least: Tensor) -> tuple[Tensor, bool]:
    """Scale variances by observed over expected squared score, which is one at the maximum of the likelihood."""
    ratio = (moments[0] / moments[1]).nan_to_num(1.0).clamp(0.03, 30.0)
    # A variance may stay too large, which is the safe side, once the log likelihood has about half a unit to gain.
    irrelevant = (ratio < 1) & ((variance * moments[1] * (ratio - 1) * ratio.log() < 1) | (variance <= least))
    return (variance * ratio**1.3).maximum(least), bool((irrelevant | (ratio.log().abs() < 0.05)).all())


def _outliers(of_w: Tensor, of_v: Tensor) -> Tensor:
    """Readings (T+1, ny) that stand out more than their neighbours, and more than any jump of the state would."""
    reading = (of_v[0] / of_v[1]).nan_to_num(0.0, 0.0)
    if reading.max() <= OUTLIER:
        return reading > OUTLIER
    jump = pad((of_w[0] / of_w[1]).nan_to_num(0.0, 0.0).amax(1), (1, 0))
    rival = max_pool1d(torch.maximum(reading.amax(1), 0.999 * jump)[None], 3, 1, 1).T
    return (reading > OUTLIER) & (reading >= rival)


def _quantum(readings: Tensor) -> Tensor:
    """The step of each sensor that repeats its values or keeps to a grid, else zero."""
    gaps = readings.sort(0).values.diff(dim=0)
    distinct = gaps > 1e-9 * gaps.amax(0)
    smallest = torch.where(distinct, gaps, torch.inf).amin(0).nan_to_num(posinf=0.0)
    counts = (gaps / smallest).nan_to_num(0.0, 0.0)
    # An exact ramp has a grid too, but skips none of it.
    grid = ((counts - counts.round()).abs() < 0.05).all(0) & ((counts > 1.5).sum(0) >= 5)
    return torch.where(grid | (distinct.double().mean(0) < 0.5), smallest, 0.0)
