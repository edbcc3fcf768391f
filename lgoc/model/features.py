"""What the GP sees of a point, free of units."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lgoc.numerics.arrays import eye, rms, zeros


def signal_scale(z: Tensor, jacobian: Tensor) -> Tensor:
    """A positive size (nz,) for each signal in the rows z (n, nz), which changes with its unit.

    A signal that hardly moves borrows a size through the Jacobians, so that rounding noise is never magnified.
    """
    nx, spread = jacobian.shape[1], z.std(0, correction=0)
    coupling = jacobian.abs().mean(0).nan_to_num(0.0, 0.0).fill_diagonal_(0.0)
    scale = torch.maximum(spread, 1e-6 * z.abs().amax(0))
    for _ in range(3):
        scale[:nx] = torch.maximum(scale[:nx], 1e-3 * coupling @ scale)
    change = rms(z[1:, :nx] - z[:-1, :nx])[:, None]
    needed = torch.where((coupling > 0) & (change > 0), change / coupling, torch.inf).amin(0).nan_to_num(posinf=0.0)
    scale = torch.where(spread > 1e-9 * z.abs().amax(0), scale, torch.maximum(scale, needed))
    return torch.where(scale > 0, scale, 1.0)


class Features:
    """The chosen signals, with each angle as sine and cosine; then the nominal increments f₀ − x; then the time.

    The increments are there because a wrong mass or gain scales terms that the nominal model already computes.
    """

    def __init__(
        self, nx: int, nz: int, horizon: int, signals: Sequence[int], angles: Sequence[int], increments: bool, time: bool
    ) -> None:
        self.nx, self.nz, self.horizon, self.increments, self.time = nx, nz, horizon, increments, time
        self.plain, self.angles = [i for i in signals if i not in angles], [i for i in signals if i in angles]
        self.signals = len(self.plain) + 2 * len(self.angles)
        self.size = self.signals + nx * increments + time
        self.centre, self.scale = zeros(self.size), zeros(self.size) + 1
        self.raw = self.size == len(self.plain) == nz  # then the GP sees z itself, as in the paper

    def standardise(self, z: Tensor, nominal: Tensor, jacobian: Tensor) -> None:
        """Centre and scale on the rows z (n, nz), given the nominal model's values and Jacobians there."""
        scale, change = signal_scale(z, jacobian), nominal - z[:, : self.nx]
        ones = zeros(2 * len(self.angles)) + 1
        centres, scales = [z.mean(0)[self.plain], 0 * ones], [scale[self.plain], ones / 2]
        if self.increments:
            reach = (jacobian - eye(self.nz)[: self.nx]).abs().mean(0).nan_to_num(0.0, 0.0) @ scale
            centres.append(change.mean(0))
            scales.append(torch.maximum(change.std(0, correction=0), 1e-2 * reach + 1e-9 * scale[: self.nx]))
        self.centre[: self.size - self.time], self.scale[: self.size - self.time] = torch.cat(centres), torch.cat(scales)

    def __call__(self, z: Tensor, nominal: Tensor, t: Tensor) -> Tensor:
        """Features (n, size) of rows z (n, nz) with nominal next states (n, nx) at sample numbers t (n,)."""
        if self.raw:
            return z
        parts = [z[:, self.plain], z[:, self.angles].sin(), z[:, self.angles].cos()]
        if self.increments:
            parts.append(nominal - z[:, : self.nx])
        if self.time:
            parts.append(torch.where(t < 0, -1.0, t.double() / self.horizon)[:, None])
        return (torch.cat(parts, 1) - self.centre) / self.scale

    def chain(self, slope: Tensor, z: Tensor, jacobian: Tensor) -> Tensor:
        """Turn derivatives by the features (n, P, size) into derivatives by z (n, P, nz)."""
        if self.raw:
            return slope
        slope, count = slope / self.scale, len(self.angles)
        plain, sine, cosine, rest = slope.split([len(self.plain), count, count, self.size - self.signals], 2)
        result = slope.new_zeros(*slope.shape[:2], self.nz)
        result[..., self.plain] = plain
        if count:
            angle = z[:, None, self.angles]
            result[..., self.angles] = sine * angle.cos() - cosine * angle.sin()
        if self.increments:
            result.baddbmm_(rest[..., : self.nx].contiguous(), jacobian - eye(self.nz)[: self.nx])
        return result
