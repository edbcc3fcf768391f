"""How well the residuals of a log can be foretold, without a GP: a quick likelihood by which to compare models.

Within a window, a residual is an affine function of the signals, plus a drift, plus the difference of two readings'
noise. The likelihood of that stays unbiased under feedback, where least squares would explain noise by the input.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from lgoc.numerics.arrays import TINY, eye, zeros

WIDTH, FEWEST = 128, 12  # rows in a window, and in a log that is worth a look
RIDGE = 1e-4  # the prior's precision, for signals of unit size
# A drift is white noise summed 0 to 3 times. For each: the times, in samples, within which sensor noise outweighs it.
SPECTRA = {0: (0, 2), 1: (0, 3, 10), 2: (0, 1, 2, 4, 8, 20), 3: (0,)}


class Misfit(NamedTuple):
    """Negative log likelihoods per row, up to a constant, summed over the states."""

    corrected: float
    plain: float  # without the affine part
    smooth: int  # states whose residual has the last spectrum: no noise, and hardly a kink


@lru_cache(maxsize=64)
def _whitening(width: int, order: int) -> tuple[Tensor, Tensor]:
    """A map (width, n) to rows that drift and noise both leave uncorrelated, and their weights (spectra, n)."""
    noise = eye(width + 1).diff(n=order + 1, dim=0)
    variances, vectors = torch.linalg.eigh(noise @ noise.T)
    weights = 1 / (1 + torch.tensor(SPECTRA[order]).double()[:, None] ** (2 * order + 2) * variances)
    # At a determinant of one, a sum of squares is all that is left of the likelihood.
    return eye(width).diff(n=order) @ vectors, weights / weights.log().mean(1, True).exp() / len(vectors)


def _variances(windows: Tensor, nx: int) -> Tensor:
    """Of the innovations in windows (w, columns, width), with and without the affine part: (2, w, spectra, nx)."""
    count, columns, width = windows.shape
    windows, p, grams = windows - windows.mean(2, True), columns - nx, []
    for order in SPECTRA:
        rotation, weights = _whitening(width, order)
        rows = windows @ rotation
        grams.append((rows[:, None] * weights[:, None]).flatten(1, 2) @ rows.mT)
    gram = torch.cat(grams, 1).view(count, -1, columns, columns)
    squares = gram.diagonal(dim1=2, dim2=3) + TINY
    # On the residuals, the prior only keeps the factor finite.
    gram.diagonal(dim1=2, dim2=3).add_(squares * torch.cat([zeros(p) + RIDGE, zeros(nx) + 1]))
    lower, plain = torch.linalg.cholesky_ex(gram).L, squares[..., p:]
    sizes = plain.new_tensor([[width - order] for order, times in SPECTRA.items() for _ in times])
    occam = (lower.diagonal(dim1=2, dim2=3) ** 2 / squares)[..., :p].div_(RIDGE).log_().sum(2, True) / sizes
    return torch.stack([(plain - lower[..., p:, :p].square().sum(3)).clamp_min(0) * occam.exp(), plain])


def misfit(logs: Sequence[Tensor], floor: Tensor) -> Misfit:
    """For logs (n, columns) of signals, then residuals. Errors below `floor` (nx,) are taken for rounding."""
    roots, total = zeros(), sum(map(len, logs))
    for n in sorted(set(map(len, logs))):
        alike = torch.stack([rows for rows in logs if len(rows) == n]).nan_to_num_(0.0, 0.0, 0.0)
        width = min(n, max(WIDTH, 2 * alike.shape[2]))
        firsts = torch.linspace(0, n - width, math.ceil(n / width)).long()
        windows = alike.unfold(1, width, 1)[:, firsts].flatten(0, 1).contiguous()
        # In a mean of fourth roots, neither one wild window nor many quiet ones decide.
        roots = roots + (_variances(windows, len(floor)) ** 0.25).mean(1) * (n * len(alike) / total)
    corrected, plain = (roots.amin(1) ** 2 + floor + TINY).log()
    smooth = roots[0].argmin(0) == roots.shape[1] - 1
    return Misfit(float(corrected.minimum(plain).sum()), float(plain.sum()), int(smooth.sum()))
