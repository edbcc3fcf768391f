"""Hyperparameters by marginal likelihood, for each output on its own."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from lgoc.model.gp import ResidualGP
from lgoc.model.terms import joint_columns, terms_of
from lgoc.numerics.bfgs import minimise

PRIOR_WIDTH = 2.2  # of each raw parameter; those of the built-in kernels are logarithms
SMOOTHED_WIDTH = 1.5  # smoothed targets are not independent, so they show less than their likelihood claims
POINTS = 200  # the hyperparameters see this many; the posterior sees all


def sample(points: Callable[[slice], Tensor], lengths: list[int]) -> tuple[Tensor, int]:
    """Rows of experiments laid end to end, to fit on: more from recent ones, and more where they move fast.

    Also returns over how many neighbouring rows the points hardly move. `points` gives those (n, d) of some rows.
    """
    n = sum(lengths)
    if n <= POINTS:
        return torch.arange(n), 1
    stride = max(1, n // (8 * POINTS))  # over single samples, noise would pass for motion
    age = torch.arange(len(lengths), 0, -1).repeat_interleave(torch.tensor(lengths))[::stride]
    moves = points(slice(None, None, stride)).diff(dim=0).norm(dim=1) + 1e-12
    travel = (moves.sqrt() / age[1:]).cumsum(0)
    marks = torch.linspace(0, float(travel[-1]), POINTS, dtype=torch.float64)
    picks = torch.searchsorted(travel, marks).clamp_max(len(travel) - 1).unique()
    width = stride / float(moves[picks].quantile(0.9))
    return picks * stride, max(1, min(int(width), n // POINTS))


def read(gp: ResidualGP) -> Tensor:
    """The raw hyperparameters, one row per kernel, on the CPU."""
    return torch.cat([p.detach().reshape(len(gp.noise), -1) for p in gp.raw], 1).cpu()


def write(gp: ResidualGP, values: Tensor) -> None:
    parts = values.to(gp.noise.device).split([p.numel() // len(values) for p in gp.raw], 1)
    for p, part in zip(gp.raw, parts, strict=True):
        p.data = part.reshape(p.shape)


def _floors(gp: ResidualGP) -> Tensor:
    """The least raw values, as a row of `read`. A kernel names its own in a dictionary `least`."""
    least = {id(getattr(m, name)): low for m in gp.modules() for name, low in getattr(m, "least", {}).items()}
    free = torch.tensor(-math.inf)
    return torch.cat([least.get(id(p), free).double().flatten().expand(p.numel() // len(gp.noise)) for p in gp.raw])


def evidence(gp: ResidualGP, z: Tensor, y: Tensor, rows: Tensor, averaged: int = 1) -> tuple[Tensor, Tensor]:
    """The negative log marginal likelihood of targets y (n, B) at z (n, d) and its raw gradient, for some rows."""
    parameters = [p.requires_grad_() for p in gp.raw]
    try:
        with torch.enable_grad():
            noise = (gp.likelihood.noise[rows] / averaged).expand(-1, len(z)).diag_embed()
            K = joint_columns(terms_of(gp.covar_module, rows), z[None])(z[None], noise)
        chol, failed = torch.linalg.cholesky_ex(K.detach().mT)  # LAPACK's layout
        if failed.any():
            chol[failed > 0] = torch.eye(len(z), dtype=z.dtype, device=z.device)
        inverse, targets = torch.cholesky_inverse(chol).mT, y.T[rows, :, None]
        alpha = inverse @ targets
        value = (alpha * targets).sum((1, 2)) / 2 + chol.diagonal(dim1=1, dim2=2).log().sum(1)
        # The derivative by K is ½ (K⁻¹ − α αᵀ), so autograd need not pass through the factorisation.
        outer = inverse.baddbmm_(alpha, alpha.mT, beta=0.5, alpha=-0.5)
        with torch.autograd.set_multithreading_enabled(False):  # autograd's own thread has no CUDA context, and warns
            gradients = torch.autograd.grad(K, parameters, outer, materialize_grads=True)
    finally:
        for p in parameters:
            p.requires_grad_(False)
    gradient = torch.cat([g.reshape(len(gp.noise), -1) for g in gradients], 1)[rows]
    return torch.where(failed > 0, torch.inf, value + len(z) / 2 * math.log(2 * math.pi)), gradient


def fit(
    gp: ResidualGP, z: Tensor, y: Tensor, start: Tensor | None = None, averaged: int = 1, width: float = PRIOR_WIDTH,
    goal: float = math.inf,
) -> Tensor:  # fmt: skip
    """Maximise the marginal likelihood under a Gaussian prior around the current raw values; the GP is emptied.

    Each row begins at the better of those values and `start`. Each target is the mean of `averaged` observations.
    Returns the negative log posteriors (B,). The search ends early if their sum is not going to fall below `goal`.
    """
    centre, floors = read(gp), _floors(gp)

    def objective(values: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        write(gp, values.maximum(floors))
        value, gradient = (part.cpu() for part in evidence(gp, z, y, rows.to(z.device), averaged))
        gradient *= (values >= floors)[rows]
        offset = (values - centre)[rows] / width
        return value + offset.square().sum(1) / 2, gradient + offset / width

    starts = torch.stack([centre] if start is None else [centre, start])
    best, value = minimise(objective, starts, tolerance=0.05, evaluations=60, goal=goal)
    write(gp, best.maximum(floors))
    gp.forget()
    return value
