"""What a user may say about g, and the GP that follows from it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from gpytorch.kernels import AdditiveKernel, Kernel, LinearKernel, ScaleKernel

from lgoc.errors import LgocError
from lgoc.model import kernels
from lgoc.model.features import Features
from lgoc.model.gp import ResidualGP
from lgoc.numerics.arrays import as_tensor
from lgoc.problem import Problem, indices, whole_number

NOISE_FLOOR = 1e-6  # variance, relative to the targets'; it keeps the likelihood well conditioned on clean data
MAX_BASIS = 4096


@dataclass(frozen=True)
class GP:
    """Settings of the residual GP. The defaults learn everything from the data."""

    kernel: str | kernels.KernelFactory = "rbf_linear"
    angles: Sequence[int] = ()  # states in radians on which g depends periodically
    exact: Sequence[int] = ()  # states that the nominal model predicts without error
    depends_on: Sequence[int] | None = None  # positions in (x, u) that g may depend on
    max_basis: int = 256
    device: str = "cpu"
    # Given length scales and noise, nothing is fitted and the GP is the paper's, in the signals' own units.
    lengthscales: Sequence[float] | None = None
    signal: float = 1.0  # σ_φ
    noise: float | None = None  # σ_ε

    @property
    def fixed(self) -> bool:
        return self.lengthscales is not None

    def features(self, problem: Problem) -> Features:
        """Check these settings against the problem, and return the GP's view of it."""
        nx, nz = problem.nx, problem.nx + problem.nu
        whole_number(self.max_basis, "max_basis", 2, MAX_BASIS)
        indices(self.exact, "exact", nx)
        if isinstance(self.kernel, str) and self.kernel not in kernels.KERNELS:
            raise LgocError(f"kernel must be one of {', '.join(kernels.KERNELS)} or a factory, got {self.kernel!r}")
        if self.fixed != (self.noise is not None) or (self.signal != 1 and not self.fixed):
            raise LgocError("fixed hyperparameters need both lengthscales and noise; leave all out to learn them")
        try:
            torch.zeros(1, dtype=torch.float64, device=self.device).cpu()
        except (AssertionError, RuntimeError, TypeError) as error:
            raise LgocError(f"device {self.device!r} is not available: {str(error).splitlines()[0]}") from None
        signals = indices(range(nz) if self.depends_on is None else self.depends_on, "depends_on", nz)
        if not signals:
            raise LgocError("depends_on must list at least one signal")
        increments, angles = not self.fixed and self.depends_on is None, indices(self.angles, "angles", nx)
        features = Features(nx, nz, problem.horizon, sorted(signals), angles, increments, time=not self.fixed)
        if self.fixed:
            values = [*as_tensor(self.lengthscales, "lengthscales").flatten().tolist(), self.signal, self.noise or 0]
            if len(values) - 2 != features.size or not all(0 < value < math.inf for value in values):
                raise LgocError(f"need {features.size} positive lengthscales, signal and noise, got {values}")
        self.build(features, 1)
        return features

    def build(self, features: Features, outputs: int, noise_floor: torch.Tensor | None = None) -> ResidualGP:
        """An empty GP over the features. Learned hyperparameters are per output; fixed ones are shared."""
        batch = torch.Size([1 if self.fixed else outputs])
        factory = kernels.KERNELS[self.kernel] if isinstance(self.kernel, str) else self.kernel
        kernel = factory(ard_num_dims=features.signals, batch_shape=batch)
        if not isinstance(kernel, Kernel) or any(p.shape[:1] != batch for p in kernel.parameters()):
            raise LgocError("a kernel factory must return a GPyTorch kernel with the batch_shape that it was given")
        if not isinstance(kernel, ScaleKernel | AdditiveKernel):
            kernel = kernels.scaled(kernel)
        if self.fixed:
            self._set(kernel.double())
        else:
            if kernel.active_dims is None:
                kernel.active_dims = torch.arange(features.signals)
            columns = list(range(features.signals, features.size - 1))
            extra = [kernels.linear(len(columns), batch, active_dims=columns)] if columns else []
            kernel = AdditiveKernel(kernel, *extra, kernels.clock(features.size - 1, batch))
        floor = torch.tensor(0.0 if self.fixed else NOISE_FLOOR, dtype=torch.float64)
        floor = floor if noise_floor is None else floor + noise_floor[:, None]
        gp = ResidualGP(kernel, features.size, outputs, self.max_basis, floor)
        gp.likelihood.raw_noise.data.fill_(2 * math.log(self.noise or 0.03))
        gp.to(self.device).forget()
        return gp

    def _set(self, kernel: Kernel) -> None:
        lengthscales = as_tensor(self.lengthscales, "lengthscales")
        for part in kernel.modules():
            if isinstance(part, ScaleKernel):
                part.outputscale = lengthscales.new_tensor(self.signal**2)
            elif isinstance(part, LinearKernel):
                part.variance = (self.signal / lengthscales) ** 2
            elif isinstance(part, Kernel) and part.has_lengthscale:
                part.lengthscale = lengthscales
