"""What the GP sees of a point, free of units."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lgoc.model.symmetry import Symmetry
from lgoc.numerics.arrays import eye, rms, zeros
from lgoc.numerics.dynamics import Dynamics
from lgoc.problem import Problem

SCALES = ("centre", "scale", "sizes", "idle", "lead")  # what `Features` learns from data
SHARPEST = 10.0  # the least length scale, in standard deviations of a sensor; with less, the GP learns the noise


def _spread(rows: Tensor) -> Tensor:
    return rows.std(0, correction=0).nan_to_num(0.0, 0.0) if len(rows) else zeros(rows.shape[1])


def signal_scale(z: Tensor, jacobian: Tensor, least: Tensor | float = 0.0) -> Tensor:
    """A positive size (nz,) for each signal in the rows z (n, nz), which changes with its unit.

    A signal that hardly moves borrows a size through the Jacobians, so that rounding noise is never magnified.
    """
    nx, spread = jacobian.shape[1], _spread(z).clamp_min(least)
    coupling = jacobian.abs().mean(0).nan_to_num(0.0, 0.0).fill_diagonal_(0.0)
    scale = torch.maximum(spread, 1e-6 * z.abs().amax(0))
    for _ in range(3):
        scale[:nx] = torch.maximum(scale[:nx], 1e-3 * coupling @ scale)
    change = rms(z[1:, :nx] - z[:-1, :nx])[:, None]
    needed = torch.where((coupling > 0) & (change > 0), change / coupling, torch.inf).amin(0).nan_to_num(posinf=0.0)
    scale = torch.where(spread > 1e-9 * z.abs().amax(0), scale, torch.maximum(scale, needed))
    return torch.where(scale > 0, scale, 1.0)


@dataclass
class Points:
    """The base model and the GP's inputs at n points."""

    z: Tensor  # (n, nz), as the GP sees it
    nominal: Tensor  # (n, nx)
    inputs: Tensor  # (n, size)
    jacobian: Tensor  # (n, nx, nz) of the base model; empty unless asked for
    terms: Tensor  # (n, 2 nx, nz), the derivatives of the nominal terms; empty if there are none


class Features:
    """The chosen signals, with each angle as sine and cosine; then, if `rich`, the nominal terms; then the time.

    The nominal terms are the drift f₀(x, ū) − x at an idle input ū, and the input's effect f₀(x, u) − f₀(x, ū).
    A wrong mass or gain mostly scales these, so a kernel that is linear in them carries far beyond the data.

    With them, states are taken halfway through the nominal step, where an error acts on average. Seen from the start
    of the step, sharp friction bends with the input, and a GP would carry that bend to all other speeds.
    """

    def __init__(self, problem: Problem, signals: Sequence[int], angles: Sequence[int], rich: bool, time: bool) -> None:
        self.nx, self.nz, self.horizon = problem.nx, problem.nx + problem.nu, problem.horizon
        self.stated, self.rich, self.time = problem.stated, rich, time
        self._chosen, self._given = signals, angles
        self.may_turn = [i for i in signals if i < problem.stated and i not in angles]
        self.sizes = zeros(self.nz) + 1  # of the signals
        self.blur = zeros(self.nz)  # the standard deviations of their readings
        self.idle = zeros(problem.nu).clamp(problem.u_min[0], problem.u_max[0])
        self.lead = zeros(self.nx)  # the share of its nominal step by which each state is advanced
        self._mean = zeros(self.nz)
        self._arrange(Symmetry())

    def _arrange(self, symmetry: Symmetry) -> None:
        self.symmetry = symmetry
        self.angles = [i for i in self._chosen if i in self._given or i in symmetry.angles]
        self.plain = [i for i in self._chosen if i not in self.angles]
        self.signals = len(self.plain) + 2 * len(self.angles)
        self.size = self.signals + 2 * self.nx * self.rich + self.time
        self.centre, self.scale = zeros(self.size), zeros(self.size) + 1
        self.raw = self.size == len(self.plain) == self.nz  # then the GP sees z itself, as in the paper

    def assuming(self, symmetry: Symmetry) -> "Features":
        """A copy for another symmetry, standardised on the same rows."""
        other = copy.copy(self)
        other._arrange(symmetry)
        other._scale_signals()
        other.scale[other.signals :] = self.scale[self.signals :]
        return other

    def _scale_signals(self) -> None:
        plain = slice(len(self.plain))
        self.centre[plain] = self._mean[self.plain] * (not self.symmetry.mirror)
        self.scale[plain], self.scale[plain.stop : self.signals] = self.sizes[self.plain], 0.5

    def standardise(self, base: Dynamics, z: Tensor, intended: Tensor) -> Tensor:
        """Centre on the rows z (n, nz), and scale by their spread or by that of the `intended` rows, if larger.

        Returns the base model's Jacobians at z.
        """
        self.centre, self.scale = zeros(self.size), zeros(self.size) + 1
        n, rows = len(z), torch.cat([z, intended])
        points = self.at(base, rows, torch.full((len(rows),), -1), slope=True)
        if not points.inputs[:n].isfinite().all():  # the model is undefined at that input
            self.idle = z[:, self.nx :].mean(0)
            points = self.at(base, rows, torch.full((len(rows),), -1), slope=True)
        scale = self.sizes = signal_scale(z, points.jacobian[:n], _spread(intended).maximum(3 * SHARPEST * self.blur))
        self._mean, terms = z.mean(0), slice(self.signals, -1)
        self._scale_signals()
        if self.rich:
            # A state that a step mostly forgets, or turns over, has no way between two samples.
            self.lead = (points.jacobian[:n].diagonal(dim1=1, dim2=2).nanmedian(0).values > 0.5).double() / 2
            values, reach = points.inputs[:, terms], points.terms[:n].abs().mean(0).nan_to_num(0.0, 0.0) @ scale
            least = 1e-2 * reach + 1e-9 * scale[: self.nx].repeat(2)
            self.scale[terms] = rms(values[:n]).maximum(_spread(values[n:])).maximum(least)
        return points.jacobian[:n]

    def sharpest(self) -> Tensor:
        """The least length scales (signals,) that the sensors allow."""
        return SHARPEST * self.blur[self.plain + 2 * self.angles] / self.scale[: self.signals]

    def at(self, base: Dynamics, z: Tensor, t: Tensor, slope: bool = False) -> Points:
        """Evaluate rows z (n, nz) at sample numbers t (n,), with derivatives if `slope`."""
        n, nx, empty = len(z), self.nx, zeros(0)
        rows, times = z, t
        if self.rich:
            rows, times = torch.cat([z, z]), torch.cat([t, t])
            rows[n:, nx:] = self.idle
        values, jacobian = base.linearise(rows, times) if slope else (base.step(rows, times), empty)
        if self.raw:
            return Points(z, values, z, jacobian, empty)
        parts, terms = [], empty
        if self.rich:
            parts = [values[n:] - z[:, :nx], values[:n] - values[n:]]
            z = torch.cat([z[:, :nx].lerp(values[:n], self.lead), z[:, nx:]], 1)
            if slope:
                jacobian[n:, :, nx:] = 0.0
                terms = torch.cat([jacobian[n:] - eye(self.nz)[:nx], jacobian[:n] - jacobian[n:]], 1)
        parts = [z[:, self.plain], z[:, self.angles].sin(), z[:, self.angles].cos(), *parts]
        if self.time:
            parts.append(torch.where(t < 0, -1.0, t.double() / self.horizon)[:, None])
        return Points(z, values[:n], torch.cat(parts, 1).sub_(self.centre).div_(self.scale), jacobian[:n], terms)

    def chain(self, slope: Tensor, points: Points) -> Tensor:
        """Turn derivatives by the features (n, P, size) into derivatives by z (n, P, nz)."""
        if self.raw:
            return slope
        slope, count = slope / self.scale, len(self.angles)
        plain, sine, cosine, rest = slope.split([len(self.plain), count, count, self.size - self.signals], 2)
        result = slope.new_zeros(*slope.shape[:2], self.nz)
        result[..., self.plain] = plain
        if count:
            angle = points.z[:, None, self.angles]
            result[..., self.angles] = sine * angle.cos() - cosine * angle.sin()
        if self.rich:  # the two terms add up to the nominal step
            result.baddbmm_(rest[..., :-1] + (result[..., : self.nx] * self.lead).repeat(1, 1, 2), points.terms)
        return result
