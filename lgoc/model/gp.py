"""An ExactGP that keeps every measurement in bounded memory.

Each output has a basis Z with κ(Z, Z) = L Lᵀ and features φ(z) = L⁻¹ κ(Z, z), whose weights are N(0, I) a priori.
The data enter through the sums Σ φ φᵀ and Σ φ y, which equal M pseudo-observations of those weights.
While the basis spans the data, the posterior is exactly (9).
"""

import math
from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Any

import gpytorch
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from torch import Tensor
from torch.linalg import solve_triangular
from torch.nn.functional import pad

from lgoc.model.terms import joint_columns, joint_expansion, terms_of
from lgoc.numerics.pivoting import TIE, pivoted_cholesky
from lgoc.numerics.thin import solve_lower, weighted_sums

BLOCK = 2**18  # kernel entries evaluated at once; more would leave the cache
SUMS = ("basis", "used", "chol", "gram", "moment", "missed", "count")


class ResidualGP(gpytorch.models.ExactGP):
    """Independent outputs over inputs (n, d): B batched kernels, each shared by P = outputs / B of them."""

    def __init__(
        self, kernel: Kernel, dims: int, outputs: int, max_basis: int, noise_floor: Tensor, resolution: float = 0.02
    ) -> None:
        floor = gpytorch.constraints.GreaterThan(0.0, transform=torch.exp, inv_transform=torch.log).double()
        floor.lower_bound = noise_floor  # the constructor would round it to float32
        likelihood = gpytorch.likelihoods.GaussianLikelihood(batch_shape=kernel.batch_shape, noise_constraint=floor)
        super().__init__(None, None, likelihood)
        self.covar_module, self.dims, self.outputs, self.max_basis = kernel, dims, outputs, max_basis
        self.resolution = resolution  # share of the noise variance that the basis may leave unexplained
        self.double().requires_grad_(False).eval()
        self.forget()

    def forget(self) -> None:
        """Drop all data and reread the hyperparameters: a change of them invalidates the sums."""
        self.raw = list(self.parameters())  # listed here, since a fit needs them at every step
        self.terms, self.noise = terms_of(self.covar_module), self.likelihood.noise.clone()
        B, new = len(self.noise), self.noise.new_zeros
        self._set_basis(new(B, 1, self.dims), new(B, 1), new(B, 1, 1) + 1)
        self.gram, self.moment = new(B, 1, 1), new(B, self.outputs // B, 1)
        self.missed = new(B, 1)  # the largest prior variance that a full basis left unexplained
        self.count = torch.zeros((), dtype=torch.float64)
        self._condition()

    def silence(self, outputs: Tensor) -> None:
        """Take all targets so far as zero for a mask (outputs,), so that their mean vanishes."""
        self.moment = self.moment * ~outputs.view(*self.moment.shape[:2], 1).to(self.moment.device)
        self._condition()

    def state(self) -> dict[str, Tensor]:
        return {name: getattr(self, name).cpu() for name in SUMS}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """Take over the data of a `state` that had the current hyperparameters."""
        self.forget()
        for name in SUMS:
            setattr(self, name, state[name].to(getattr(self, name).device))
        self._set_basis(self.basis, self.used, self.chol)
        self._condition()

    def _set_basis(self, basis: Tensor, used: Tensor, chol: Tensor) -> None:
        self.basis, self.used, self.chol = basis, used, chol
        self._columns, self._padded = joint_columns(self.terms, basis), not used.all()

    def add(self, z: Tensor, y: Tensor, priority: Tensor | None = None) -> Tensor | None:
        """Fold in targets y (n, outputs) at z (n, d). A full basis favours points of high `priority` (n,).

        Returns the kernel matrix at z if it fits one block, for `mean` to reuse.
        """
        self.count = self.count + len(z)
        # Variance far below the noise cannot be seen in the data, nor that below rounding in the arithmetic.
        prior, small = self._prior(z), float(self.count) <= self.max_basis
        largest = prior.amax(1, True)
        tolerance = 1e-13 * largest if small else torch.maximum(self.resolution * self.noise, 1e-10 * largest)
        full = None
        for attempt in range(8):
            sums, novelty, known = self._sums(z, y, prior)
            worst = novelty.amax(1, True)
            self.missed = self.missed if full is None else worst * full
            if attempt == 7 or not (worst > 2 * torch.maximum(tolerance, 2 * self.missed)).any():
                break
            self._choose_basis(z, novelty / tolerance, priority, tolerance)
            full = self.used.sum(1, True) >= self.max_basis
        self.gram, self.moment = sums
        self._condition()
        return known

    def _sums(self, z: Tensor, y: Tensor, prior: Tensor) -> tuple[list[Tensor], Tensor, Tensor | None]:
        sums, novelty = [self.gram, self.moment], []
        targets = y.T.unflatten(0, self.moment.shape[:2])
        for rows in self._blocks(len(z)):
            K = self._masked(self._columns(z[None, rows], None))
            *more, missed = weighted_sums(self.chol, K, targets[..., rows], prior[:, rows], self.noise)
            sums = list(map(torch.add, sums, more))
            novelty.append(missed)
        return sums, torch.cat(novelty, 1), K if len(novelty) == 1 else None

    def _choose_basis(self, z: Tensor, novelty: Tensor, priority: Tensor | None, tolerance: Tensor) -> None:
        """Choose anew among the old basis and the most novel point of each stretch of z; carry the sums over."""
        novel = (novelty > 1).any(0).nonzero()[:, 0]
        width = math.ceil(len(novel) / (2 * self.max_basis))
        stretches = pad(novelty[:, novel], (0, -len(novel) % width), value=-torch.inf).unflatten(1, (-1, width))
        best = (TIE * stretches >= stretches.amax(2, True)).byte().argmax(2)  # the first of them
        picks = novel[best + width * torch.arange(stretches.shape[1], device=z.device)]
        points = torch.cat([self.basis, z[picks]], 1)
        # With room to spare, an even choice needs the fewest points.
        old = self.used * (0.1 if 2 * self.used.shape[1] > self.max_basis else 1.0)
        favour = torch.cat([old, torch.ones_like(picks) if priority is None else priority[picks]], 1)
        K = points.new_empty(*favour.shape, favour.shape[1], device="cpu")
        for rows in self._blocks(favour.shape[1], favour.numel()):
            K[:, rows, : rows.stop] = joint_columns(self.terms, points[:, rows])(points[:, : rows.stop], None)
        choices = [
            pivoted_cholesky(matrix, weights, float(floor), self.max_basis)
            for matrix, weights, floor in zip(K, favour.cpu(), tolerance, strict=True)
        ]
        B, M = len(points), max(1, *(len(chosen) for chosen, _ in choices))
        basis, used = points[:, :1].repeat(1, M, 1), z.new_zeros(B, M)
        chol = torch.eye(M, dtype=z.dtype, device=z.device).repeat(B, 1, 1)
        for b, (chosen, lower) in enumerate(choices):
            m = len(chosen)
            basis[b, :m], used[b, :m], chol[b, :m, :m] = points[b, chosen], 1.0, lower
        old_features = self.features(basis) if self.gram.any() else None
        self._set_basis(basis, used, chol)
        if old_features is None:
            self.gram, self.moment = z.new_zeros(B, M, M), z.new_zeros(*self.moment.shape[:2], M)
        else:
            projection = self._whiten(old_features.mT)
            self.gram, self.moment = projection @ self.gram @ projection.mT, self.moment @ projection.mT

    def _condition(self) -> None:
        """Cache the posterior weights of the current sums."""
        precision = self.gram.clone()
        # Rounding in the sums grows with their size, so the prior must not drown in it.
        diagonal = precision.diagonal(dim1=1, dim2=2).mul_(1 + 1e-13).add_(1.0)
        self.factor, failed = torch.linalg.cholesky_ex(precision)
        if failed.any():
            diagonal += 1e-12 * diagonal.amax(1, True)
            self.factor = torch.linalg.cholesky(precision)
        whitened = torch.cholesky_solve(self.moment.mT, self.factor)
        self.weights = solve_triangular(self.chol.mT, whitened, upper=True).mT
        self._expand = joint_expansion(self.terms, self.basis, self.weights)

    def _blocks(self, n: int, width: int = 0) -> Iterator[slice]:
        """Split n points, each of which meets `width` others, or the basis."""
        size = max(384, BLOCK * (1 if self.used.is_cpu else 64) // (width or self.used.numel()))
        return (slice(start, start + size) for start in range(0, n, size))

    def _prior(self, z: Tensor) -> Tensor:
        """κ(z, z) as (B, n) for z (n, d)."""
        blocks = []
        for part in (z[None, rows] for rows in self._blocks(len(z), len(self.noise) * self.dims)):
            variance = reduce(torch.add, (term.diagonal(part[..., term.columns]) for term in self.terms))
            blocks.append(variance.expand(-1, part.shape[1]))
        return torch.cat(blocks, 1)

    def _masked(self, K: Tensor) -> Tensor:
        return K.mul_(self.used[..., None]) if self._padded else K

    def _whiten(self, K: Tensor) -> Tensor:
        """L⁻¹ K for K (B, M, n). An explicit inverse would lose digits."""
        return solve_lower(self.chol, self._masked(K))

    def features(self, z: Tensor) -> Tensor:
        """φ at z (B or 1, n, d), as (B, M, n)."""
        return self._whiten(self._columns(z, None))

    def mean(self, z: Tensor, slope: bool = False, known: Tensor | None = None) -> Tensor:
        """The mean (9a) as (outputs, 1, n); with `slope`, the d rows of its derivative (10a) follow along axis 1."""
        blocks = [self._expand(z[None, rows], slope, known) for rows in self._blocks(len(z))]
        return (torch.cat(blocks, 3) if len(blocks) > 1 else blocks[0]).flatten(0, 1)

    def errors(self, z: Tensor, draws: Tensor) -> Tensor:
        """Posterior samples of g − m at z, as (outputs, S, n), from standard normal draws (outputs, S, M+1).

        What the basis misses is taken as fully correlated between points.
        """
        draws = draws.reshape(len(self.noise), -1, draws.shape[2])
        weights = solve_triangular(self.factor, draws[..., :-1], upper=False, left=False)
        blocks = []
        for rows in self._blocks(len(z)):
            features = self.features(z[None, rows])
            missed = (self._prior(z[rows]) - features.square().sum(1)).clamp_min(0).sqrt()
            blocks.append(weights @ features + draws[..., -1:] * missed[:, None])
        return torch.cat(blocks, 2).reshape(self.outputs, -1, len(z))

    def leverage(self, z: Tensor) -> Tensor:
        """The share (B, n) that an observation at z has in the mean there."""
        roots = (solve_lower(self.factor, self.features(z[None, b])) for b in self._blocks(len(z)))
        return torch.cat([root.square().sum(1) for root in roots], 1) / self.noise

    def slope_covariance(self, z: Tensor) -> Tensor:
        """The covariance (10b) of the derivative at z, as (outputs, n, d, d)."""
        B = len(self.used)
        slopes = joint_expansion(self.terms, self.basis, self.used.diag_embed())(z[None], True, None)[:, :, 1:]
        features = self._whiten(slopes.mT.flatten(2))
        result = z.new_zeros(B, len(z), self.dims, self.dims)
        for term in self.terms:
            result[..., term.columns, term.columns] += term.curvature(z[None, :, term.columns])
        for sign, root in ((-1, features), (1, solve_lower(self.factor, features))):
            for covariance, roots in zip(result, root.unflatten(2, (len(z), self.dims)).transpose(1, 2), strict=True):
                covariance.baddbmm_(roots.mT, roots, alpha=sign)
        return result.repeat_interleave(self.outputs // B, 0)

    def posterior(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Mean (9a) and variance (9b) at z, each (outputs, n), by GPyTorch's inference on the pseudo-observations."""
        values, vectors = torch.linalg.eigh(self.factor @ self.factor.mT)
        root = ((values - 1).clamp_min(1e-12) / self.noise).sqrt()
        self.loadings = (self.noise * root)[..., None] * vectors.mT
        targets = (self.moment @ vectors / root[:, None]).transpose(0, 1)
        B, M = self.used.shape
        numbers = torch.arange(M, dtype=z.dtype, device=z.device).expand(B, M)[..., None]
        inputs = torch.cat([self.basis, numbers], 2)
        means, variances = [], []
        with (
            gpytorch.settings.fast_computations(False, False, False),
            gpytorch.settings.debug(False),
            gpytorch.settings.cholesky_jitter(double_value=0.0),
        ):
            for target in targets:
                self.set_train_data(inputs, target, strict=False)
                blocks = [self(pad(part, (0, 1), value=-1.0).expand(B, -1, -1)) for part in z.split(256)]
                means.append(torch.cat([block.mean for block in blocks], 1))
                # .variance would apply an absolute floor.
                diagonals = [block.lazy_covariance_matrix.diagonal(dim1=-2, dim2=-1) for block in blocks]
                variances.append(torch.cat(diagonals, 1).clamp_min(0))
        return torch.stack(means, 1).flatten(0, 1), torch.stack(variances, 1).flatten(0, 1)

    def forward(self, x: Tensor, **_: Any) -> MultivariateNormal:
        """The joint prior of g at points (last column −1) and of pseudo-observations (last column their number)."""
        z, number = x[..., :-1], x[0, :, -1].long()
        loadings, points = self.loadings[:, number], (number < 0).nonzero()[:, 0]
        operators = gpytorch.linear_operator.operators
        # The pseudo-observations are independent, and saying so spares GPyTorch a factorisation.
        covariance = operators.DiagLinearOperator(loadings.square().sum(2))
        if len(points):
            joint, cross = covariance.to_dense(), self.features(z[:, points]).mT @ loadings.mT
            joint[:, points], joint[:, :, points] = cross, cross.mT
            joint[:, points[:, None], points] = self.covar_module(z[:, points]).to_dense()
            covariance = operators.DenseLinearOperator(joint)
        return MultivariateNormal(torch.zeros_like(z[..., 0]), covariance)

    def confidence_factor(self, norm_bound: float, delta: float) -> Tensor:
        """ρ of Lemma 3.2 for each output, given B_g ≥ ‖g‖²_κ. The information gained so far stands in for γ."""
        gamma = self.factor.diagonal(dim1=1, dim2=2).log().sum(1)
        rho = (2 * norm_bound + 300 * gamma * math.log((self.count + 1) / delta) ** 3).sqrt()
        return rho.repeat_interleave(self.outputs // len(rho))
