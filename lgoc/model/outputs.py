"""What the GP predicts of a residual, free of units."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lgoc.numerics.arrays import eye, rms


@dataclass
class Outputs:
    """One output for each state with an error of its own.

    An error that acts throughout a sample also moves the states downstream: a wrong force moves the position too.
    That share follows from the other outputs and is not learned twice.
    """

    size: Tensor  # (nx,) of each state's own error; zero where it has none
    follows: Tensor  # (nx, nx) how much of each component of g comes from the others
    floor: Tensor  # (nx,) least noise variance, relative to size²

    def __post_init__(self) -> None:
        self.states, own = self.size.nonzero()[:, 0], eye(len(self.size)) - self.follows
        self.mix = own.inverse()[:, self.states] * self.size[self.states]  # (nx, outputs)
        self._unmix = own[self.states] / self.size[self.states, None]
        self._plain = self.mix.equal(eye(len(self.size)))

    def targets(self, residuals: Tensor) -> Tensor:
        """From residuals (n, nx) to targets (n, outputs)."""
        return residuals if self._plain else residuals @ self._unmix.T

    def residuals(self, values: Tensor) -> Tensor:
        """From the outputs along axis 0 to all states."""
        return values.cpu() if self._plain else (self.mix @ values.cpu().flatten(1)).unflatten(1, values.shape[1:])


def choose_outputs(
    residuals: Tensor, nominal: Tensor, jacobian: Tensor, learnable: Tensor, led: Tensor, noise: Tensor, logs: int
) -> Outputs:
    """Outputs for residuals (n, nx), given nominal next states and Jacobians, and two masks and variances (nx,).

    States that are `led` can only follow others. The rows come from so many `logs`.
    """
    total = rms(residuals)
    coupling = jacobian[..., : len(total)].mean(0).nan_to_num(0.0, 0.0, 0.0).fill_diagonal_(0.0) / 2
    coupling *= learnable[:, None] & learnable
    follower = rms(residuals - residuals @ coupling.T) < 0.8 * total
    follower |= led
    follows = coupling * follower[:, None] * ~follower
    rest = residuals - residuals @ follows.T
    own, rough = rms(rest), (rest[1:] * rest[:-1]).sum(0) < 0.2 * rest.square().sum(0)
    # Not worth an output: rounding, a sliver of what the state inherits, or nothing but noise.
    negligible = 1e-12 * rms(nominal) + 0.02 * total.maximum(follows.abs() @ total) + 0.15 * noise.sqrt()
    size = torch.where(learnable & ~led & (own > negligible) & ~(rough & follower), (own**2 + noise).sqrt(), 0.0)
    # Smoothed targets partly repeat the model that smoothed them, so they never count as better than 1%.
    # A lone log gets 3%: its signals move together, and a closer fit takes steep slopes between them.
    least = 1e-4 if logs > 1 else 1e-3
    return Outputs(size, follows, (noise / size**2).nan_to_num(0.0, 0.0) + least * noise.any())
