"""A GPyTorch kernel as a sum of terms that evaluate quickly and give their own derivatives.

Terms only read the kernel's parameters. Shapes: B kernels, points (B or 1, n, d), and weights (B, P, M) for P
expansions Σ_m α_m κ(b_m, z) over a basis (B, M, d).
"""

import math
from dataclasses import dataclass
from typing import Protocol

import torch
from gpytorch import kernels
from torch import Tensor

from lgoc.model.kernels import ClockKernel

LOG2E = 1 / math.log(2)


class Term(Protocol):
    @property
    def columns(self) -> slice: ...

    def matrix(self, a: Tensor, b: Tensor) -> Tensor:
        """κ(a, b) as (B, m, n)."""

    def diagonal(self, z: Tensor) -> Tensor:
        """κ(z, z) as (B, n or 1)."""

    def expand(self, basis: Tensor, z: Tensor, weights: Tensor, slope: bool, known: Tensor | None) -> Tensor:
        """The expansions (B, P, 1, n), followed along axis 2 by their d derivatives if `slope`.

        `known` is `matrix(basis, z)`, if the caller has it.
        """

    def curvature(self, z: Tensor) -> Tensor:
        """The prior covariance of the gradient, ∇²κ in (10b), as (B, n or 1, d, d)."""


@dataclass
class Stationary:
    """A squared exponential, or a Matérn 5/2 if `rough`. If `gated`, it is zero where the input is negative."""

    columns: slice
    variance: Tensor  # (B, 1, 1)
    lengthscale: Tensor  # (B, 1, d or 1)
    rough: bool
    gated: bool

    def _exponent(self, a: Tensor, b: Tensor, factor: float, shift: Tensor | float) -> Tensor:
        """shift − factor · r² / 2 in one matrix product."""
        # Distances lose digits far from the origin, so it moves to the first point.
        origin = a[:, :1].detach().clamp_min(0) if self.gated else a[:, :1].detach()
        left, right = (a - origin) / self.lengthscale, (b.mT - origin.mT).contiguous() / self.lengthscale.mT
        rows, columns = shift - factor / 2 * (left * left).sum(2, True), (right * right).sum(1, True)
        if self.gated:
            rows, columns = rows - 2000.0 * (a < 0), columns + 4000.0 * (b.mT < 0)
        left = torch.cat([factor * left, rows, torch.full_like(rows, -factor / 2)], 2)
        return left @ torch.cat([right, torch.ones_like(columns), columns], 1)

    def _matern(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        r = self._exponent(a, b, -10.0, 0.0).clamp_min(1e-30).sqrt()
        return r, torch.exp2(self.variance.log2() - LOG2E * r)

    def matrix(self, a: Tensor, b: Tensor) -> Tensor:
        if self.rough:
            r, decay = self._matern(a, b)
            return (1 + r + r * r / 3) * decay
        # exp2 is three times as fast as exp; the floor keeps slow subnormal numbers out of later products.
        return self._exponent(a, b, LOG2E, self.variance.log2()).clamp_min_(-200.0).exp2_()

    def diagonal(self, z: Tensor) -> Tensor:
        return self.variance[:, 0] * (z[..., 0] >= 0) if self.gated else self.variance[:, 0]

    def expand(self, basis: Tensor, z: Tensor, weights: Tensor, slope: bool, known: Tensor | None) -> Tensor:
        K = self.matrix(basis, z) if known is None else known
        if not slope:
            return (weights @ K)[:, :, None]
        # ∂κ/∂z = D (b − z) / ℓ², and D is κ itself for the squared exponential.
        D = K
        if self.rough:
            r, decay = self._matern(basis, z)
            D = 5 / 3 * (1 + r) * decay
        precision = self.lengthscale.mT**-2
        lifted = weights[:, :, None] * torch.cat([torch.ones_like(basis.mT[:, :1]), basis.mT * precision], 1)[:, None]
        result = (lifted.flatten(1, 2) @ D).unflatten(1, lifted.shape[1:3])
        result[:, :, 1:].addcmul_(result[:, :, :1].clone(), (z.mT.contiguous() * precision)[:, None], value=-1)
        if self.rough:
            result[:, :, 0] = weights @ K
        return result

    def curvature(self, z: Tensor) -> Tensor:
        precision = (5 / 3 if self.rough else 1.0) * self.lengthscale.expand(-1, -1, z.shape[2]) ** -2
        return (self.diagonal(z)[..., None] * precision).diag_embed()


@dataclass
class Linear:
    columns: slice
    variance: Tensor  # (B, 1, d or 1)

    def matrix(self, a: Tensor, b: Tensor) -> Tensor:
        return (a * self.variance) @ b.mT

    def diagonal(self, z: Tensor) -> Tensor:
        return (z * z * self.variance).sum(2)

    def expand(self, basis: Tensor, z: Tensor, weights: Tensor, slope: bool, known: Tensor | None) -> Tensor:
        gradient = weights @ basis * self.variance
        value = (gradient @ z.mT)[:, :, None]
        return torch.cat([value, gradient[..., None].expand(-1, -1, -1, z.shape[1])], 2) if slope else value

    def curvature(self, z: Tensor) -> Tensor:
        return self.variance.expand(-1, -1, z.shape[2]).diag_embed()


@dataclass
class Generic:
    """Any differentiable GPyTorch kernel, through its own code and autograd."""

    columns: slice
    variance: Tensor  # (B, 1, 1)
    kernel: kernels.Kernel
    rows: Tensor | slice

    def _call(self, a: Tensor, b: Tensor, diag: bool = False) -> Tensor:
        size = self.kernel.batch_shape[0]
        return self.kernel.forward(a.expand(size, -1, -1), b.expand(size, -1, -1), diag=diag).to_dense()[self.rows]

    def matrix(self, a: Tensor, b: Tensor) -> Tensor:
        return self.variance * self._call(a, b)

    def diagonal(self, z: Tensor) -> Tensor:
        return self.variance[:, 0] * self._call(z, z, diag=True)

    def expand(self, basis: Tensor, z: Tensor, weights: Tensor, slope: bool, known: Tensor | None) -> Tensor:
        z = z.expand(len(basis), -1, -1).clone().requires_grad_(slope)
        with torch.set_grad_enabled(slope):
            value = weights @ self.matrix(basis, z)
            if not slope:
                return value[:, :, None]
            gradients = [torch.autograd.grad(v.sum(), z, retain_graph=True)[0].mT for v in value.unbind(1)]
        return torch.cat([value.detach()[:, :, None], torch.stack(gradients, 1)], 2)

    def curvature(self, z: Tensor) -> Tensor:
        # Autograd's second derivatives are wrong where the two points meet, so difference the first ones around it.
        columns = []
        for h in 1e-4 * torch.eye(z.shape[2], dtype=z.dtype, device=z.device):
            other = z.expand(len(self.variance), -1, -1).clone().requires_grad_()
            with torch.enable_grad():
                change = self._call(z + h, other, diag=True) - self._call(z - h, other, diag=True)
                columns.append(torch.autograd.grad(change.sum(), other)[0] / 2e-4)
        return self.variance[..., None] * torch.stack(columns, 3)


def terms_of(kernel: kernels.Kernel, rows: Tensor | slice = slice(None)) -> list[Term]:
    """Split the chosen rows of a batch of kernels into terms."""

    def visit(part: kernels.Kernel, variance: Tensor, columns: slice) -> list[Term]:
        kind = type(part)
        if kind is kernels.AdditiveKernel:
            return [term for child in part.kernels for term in visit(child, variance, _narrow(columns, child))]
        if kind is kernels.ScaleKernel:
            return visit(part.base_kernel, variance * part.outputscale[rows, None, None], columns)
        if kind is kernels.LinearKernel:
            return [Linear(columns, variance * part.variance[rows])]
        rough = kind is kernels.MaternKernel and part.nu == 2.5
        if rough or kind in (kernels.RBFKernel, ClockKernel):
            return [Stationary(columns, variance, part.lengthscale[rows], rough, kind is ClockKernel)]
        return [Generic(columns, variance, part, rows)]

    one = next(kernel.parameters()).new_ones(kernel.batch_shape[0], 1, 1)
    return visit(kernel, one[rows], _narrow(slice(0, None), kernel))


def _narrow(columns: slice, kernel: kernels.Kernel) -> slice:
    """The columns that a kernel sees. They must be adjacent, so that terms work on views."""
    if kernel.active_dims is None:
        return columns
    first, count = int(kernel.active_dims[0]), len(kernel.active_dims)
    if kernel.active_dims.tolist() != list(range(first, first + count)):
        raise ValueError(f"a kernel's active_dims must be adjacent columns, got {kernel.active_dims.tolist()}")
    return slice(columns.start + first, columns.start + first + count)


def matrices(terms: list[Term], a: Tensor, b: Tensor) -> list[Tensor]:
    return [term.matrix(a[..., term.columns], b[..., term.columns]) for term in terms]


def total(parts: list[Tensor]) -> Tensor:
    return sum(parts[1:], parts[0])
