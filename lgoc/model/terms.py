"""A GPyTorch kernel as a sum of terms that evaluate quickly and give their own derivatives.

Terms only read the kernel's parameters. Shapes: B kernels, points (B or 1, n, d), and weights (B, P, M) for P
expansions Σ_m α_m κ(b_m, z) over a basis (B, M, d).
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, reduce
from typing import Any, Protocol

import torch
from gpytorch import kernels
from torch import Tensor
from torch.nn.functional import pad

from lgoc.model.kernels import ClockKernel, CurveKernel, MirrorKernel
from lgoc.model.profiles import profile
from lgoc.numerics.thin import product

# From points z to values (B, P, 1, n), followed along axis 2 by their d derivatives if `slope` is true.
# The third argument is κ(basis, z), if the caller has it.
Expansion = Callable[[Tensor, bool, Tensor | None], Tensor]
# From points b to κ(a, b) as (B, m, n). Given the sum of earlier terms, it adds to that in place: fresh memory is dear.
Columns = Callable[[Tensor, Tensor | None], Tensor]


class Term(Protocol):
    @property
    def columns(self) -> slice: ...

    def against(self, a: Tensor) -> Columns:
        """Do all the work of κ(a, b) that does not depend on b."""

    def diagonal(self, z: Tensor) -> Tensor:
        """κ(z, z) as (B, n or 1)."""

    def expansion(self, basis: Tensor, weights: Tensor) -> Expansion:
        """Do all the work that does not depend on where the expansions are evaluated."""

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

    def _profile(self, a: Tensor, b: Tensor, onto: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return profile(a, b, self.lengthscale, self.variance, self.rough, self.gated, onto)

    @cached_property
    def _bend(self) -> Tensor:
        return (5 / 3 if self.rough else 1.0) * self.lengthscale**-2

    def against(self, a: Tensor) -> Columns:
        if self.variance.requires_grad or self.lengthscale.requires_grad:
            return lambda b, K: _plus(K, _Fitted.apply(a, b, self.lengthscale, self.variance, self.rough, self.gated))
        return lambda b, K: self._profile(a, b, K)[0]

    def diagonal(self, z: Tensor) -> Tensor:
        return self.variance[:, 0] * (z[..., 0] >= 0) if self.gated else self.variance[:, 0]

    def expansion(self, basis: Tensor, weights: Tensor) -> Expansion:
        bend = self._bend.mT
        factors = pad(basis.mT * bend, (0, 0, 1, 0), value=1.0)  # (B, 1 + d, M)
        lifted = cache(lambda: (weights[:, :, None] * factors[:, None]).flatten(1, 2))

        def expand(z: Tensor, slope: bool, known: Tensor | None) -> Tensor:
            K, D = self._profile(basis, z) if known is None or self.rough else (known, known)
            if not slope:
                return (weights @ K)[:, :, None]
            # The factors go with the weights or with the points, whichever are fewer.
            few = z.shape[1] < weights.shape[1]
            left, right = (weights, (factors.mT[..., None] * D[:, :, None]).flatten(2)) if few else (lifted(), D)
            result = product(left, right)
            result = result.view(*weights.shape[:2], -1, z.shape[1])
            value, slopes = result.tensor_split([1], 2)
            slopes.addcmul_(value, (z.mT * bend).contiguous()[:, None], value=-1)
            if self.rough:
                result[:, :, 0] = weights @ K
            return result

        return expand

    def curvature(self, z: Tensor) -> Tensor:
        return (self.diagonal(z)[..., None] * self._bend.expand(-1, -1, z.shape[2])).diag_embed()


class _Fitted(torch.autograd.Function):
    """`profile` for fitting. Its derivatives are multiples of κ and D, so autograd need not retrace it."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, length: Tensor, variance: Tensor, rough: bool, gated: bool) -> Tensor:
        K, D = profile(a, b, length.detach(), variance.detach(), rough, gated)
        ctx.rough = rough
        ctx.save_for_backward(a - a[:, :1], b - a[:, :1], length, variance, K, D)
        return K

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor) -> tuple[Tensor | None, ...]:
        (a, b, length, variance, K, D), (seed,) = ctx.saved_tensors, seeds
        weights = seed * D
        rows, columns = weights.sum(2, True), weights.sum(1, True)
        squares = (a * (a * rows - 2 * (weights @ b))).sum(1, True) + columns @ b.square()  # Σ weights · (a − b)²
        by_variance = (seed * K if ctx.rough else rows).sum((1, 2), True) / variance
        return None, None, (5 / 3 if ctx.rough else 1.0) * squares / length**3, by_variance, None, None


@dataclass
class Linear:
    columns: slice
    variance: Tensor  # (B, 1, d or 1)

    def against(self, a: Tensor) -> Columns:
        left = a * self.variance
        return lambda b, K: _plus_product(K, left, b)

    def diagonal(self, z: Tensor) -> Tensor:
        return (z * z * self.variance).sum(2)

    def expansion(self, basis: Tensor, weights: Tensor) -> Expansion:
        gradient = weights @ basis * self.variance

        def expand(z: Tensor, slope: bool, known: Tensor | None) -> Tensor:
            value = (gradient @ z.mT)[:, :, None]
            return torch.cat([value, gradient[..., None].expand(-1, -1, -1, z.shape[1])], 2) if slope else value

        return expand

    def curvature(self, z: Tensor) -> Tensor:
        return self.variance.expand(-1, -1, z.shape[2]).diag_embed()


@dataclass
class Curves:
    columns: slice
    spectrum: Tensor  # (B, 1, d · waves)
    kernel: CurveKernel

    def against(self, a: Tensor) -> Columns:
        left = self.kernel.waves(a).flatten(2) * self.spectrum
        return lambda b, K: _plus_product(K, left, self.kernel.waves(b).flatten(2))

    def diagonal(self, z: Tensor) -> Tensor:
        return (self.spectrum @ self.kernel.waves(z).flatten(2).square().squeeze(0).mT)[:, 0]

    def expansion(self, basis: Tensor, weights: Tensor) -> Expansion:
        waves = self.kernel.waves(basis)
        amplitudes = (weights @ waves.flatten(2) * self.spectrum).unflatten(2, waves.shape[2:])

        def expand(z: Tensor, slope: bool, known: Tensor | None) -> Tensor:
            value = (amplitudes.flatten(2) @ self.kernel.waves(z[0]).flatten(1).T)[:, :, None]
            if not slope:
                return value
            slopes = z.new_zeros(*weights.shape[:2], z.shape[2], z.shape[1])
            slopes[:, :, self.kernel.columns] = torch.einsum(
                "bpdw,ndw->bpdn", amplitudes, self.kernel.waves(z[0], True)
            )
            return torch.cat([value, slopes], 2)

        return expand

    def curvature(self, z: Tensor) -> Tensor:
        slopes, variances = self.kernel.waves(z, slope=True), z.new_zeros(len(self.spectrum), *z.shape[1:])
        variances[..., self.kernel.columns] = (self.spectrum.unflatten(2, slopes.shape[2:]) * slopes**2).sum(3)
        return variances.diag_embed()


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

    def against(self, a: Tensor) -> Columns:
        return lambda b, K: _plus(K, self.variance * self._call(a, b))

    def diagonal(self, z: Tensor) -> Tensor:
        return self.variance[:, 0] * self._call(z, z, diag=True)

    def expansion(self, basis: Tensor, weights: Tensor) -> Expansion:
        def expand(z: Tensor, slope: bool, known: Tensor | None) -> Tensor:
            z = z.expand(len(basis), -1, -1).clone().requires_grad_(slope)
            with torch.set_grad_enabled(slope):
                value = weights @ self.against(basis)(z, None)
                if not slope:
                    return value[:, :, None]
                gradients = [torch.autograd.grad(v.sum(), z, retain_graph=True)[0].mT for v in value.unbind(1)]
            return torch.cat([value.detach()[:, :, None], torch.stack(gradients, 1)], 2)

        return expand

    def curvature(self, z: Tensor) -> Tensor:
        # Autograd's second derivatives are wrong where the two points meet, so difference the first ones around it.
        columns = []
        for h in 1e-4 * torch.eye(z.shape[2], dtype=z.dtype, device=z.device):
            other = z.expand(len(self.variance), -1, -1).clone().requires_grad_()
            with torch.enable_grad():
                change = self._call(z + h, other, diag=True) - self._call(z - h, other, diag=True)
                columns.append(torch.autograd.grad(change.sum(), other)[0] / 2e-4)
        return self.variance[..., None] * torch.stack(columns, 3)


@dataclass
class Mirrored(Generic):
    """A `MirrorKernel`: the terms of its base, on a basis and its mirror image."""

    terms: list[Term]
    negated: list[Term]

    def against(self, a: Tensor) -> Columns:
        same, opposite = joint_columns(self.terms, a), joint_columns(self.negated, a * self.kernel.signs)
        return lambda b, K: opposite(b, same(b, K))

    def expansion(self, basis: Tensor, weights: Tensor) -> Expansion:
        both = torch.cat([basis, basis * self.kernel.signs], 1), torch.cat([weights, -weights], 2)
        expand = joint_expansion(self.terms, *both)
        return lambda z, slope, known: expand(z, slope, None)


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
        if kind is CurveKernel:
            return [Curves(columns, variance * part.spectrum()[rows], part)] if part.columns else []
        if kind is MirrorKernel:
            halves = (visit(part.base_kernel, share * variance, slice(0, None)) for share in (0.5, -0.5))
            return [Mirrored(columns, variance, part, rows, *halves)]
        rough = kind is kernels.MaternKernel and part.nu == 2.5
        if rough or kind in (kernels.RBFKernel, ClockKernel):
            return [Stationary(columns, variance, part.lengthscale[rows], rough, kind is ClockKernel)]
        return [Generic(columns, variance, part, rows)]

    first = next(kernel.parameters())  # it has the batch shape, which GPyTorch would take a millisecond to work out
    return visit(kernel, first.new_ones(len(first), 1, 1)[rows], _narrow(slice(0, None), kernel))


def _narrow(columns: slice, kernel: kernels.Kernel) -> slice:
    """The columns that a kernel sees. They must be adjacent, so that terms work on views."""
    if kernel.active_dims is None:
        return columns
    first, count = int(kernel.active_dims[0]), len(kernel.active_dims)
    if kernel.active_dims.tolist() != list(range(first, first + count)):
        raise ValueError(f"a kernel's active_dims must be adjacent columns, got {kernel.active_dims.tolist()}")
    return slice(columns.start + first, columns.start + first + count)


def joint_columns(terms: list[Term], a: Tensor) -> Columns:
    """`against` for a sum of terms."""
    parts = [(term.against(a[..., term.columns]), term.columns) for term in terms]

    def columns_at(b: Tensor, K: Tensor | None) -> Tensor:
        for part, columns in parts:
            K = part(b[..., columns], K)
        assert K is not None
        return K

    return columns_at


def joint_expansion(terms: list[Term], basis: Tensor, weights: Tensor) -> Expansion:
    """`expansion` for a sum of terms."""
    expansions, d = [term.expansion(basis[..., term.columns], weights) for term in terms], basis.shape[2]

    def expand(z: Tensor, slope: bool, known: Tensor | None) -> Tensor:
        parts = [
            expansion(z[..., term.columns], slope, known if len(terms) == 1 else None)
            for term, expansion in zip(terms, expansions, strict=True)
        ]
        if not slope or all(part.shape[2] == 1 + d for part in parts):
            return reduce(Tensor.add_, parts)
        result = z.new_zeros(*weights.shape[:2], 1 + d, z.shape[1])
        for term, part in zip(terms, parts, strict=True):
            result[:, :, 0] += part[:, :, 0]
            result[:, :, 1:][:, :, term.columns] += part[:, :, 1:]
        return result

    return expand


def _plus(K: Tensor | None, part: Tensor) -> Tensor:
    return part.contiguous() if K is None else K.add_(part)


def _plus_product(K: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    return (left @ right.mT).contiguous() if K is None else K.baddbmm_(left, right.mT.expand(len(left), -1, -1))
