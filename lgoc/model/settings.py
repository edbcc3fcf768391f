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
from lgoc.model.outputs import Outputs
from lgoc.numerics.arrays import as_tensor, eye, zeros
from lgoc.problem import Problem, indices, whole_number

NOISE_FLOOR = 1e-7  # variance, relative to the targets'; it keeps the likelihood well conditioned on clean data
MAX_BASIS = 4096
DETAIL = 30.0  # a length scale shrinks by this factor at most; beyond, the kernel learns noise by heart


@dataclass(frozen=True)
class GP:
    """Settings of the residual GP. The defaults learn everything from the data."""

    kernel: str | kernels.KernelFactory = "matern52_linear"
    angles: Sequence[int] = ()  # states in radians on which g depends periodically
    exact: Sequence[int] = ()  # states that the nominal model predicts without error
    depends_on: Sequence[int] | None = None  # positions in (x, u) that g may depend on
    max_basis: int | None = None  # per output; by default 512, and down to 256 where there are many outputs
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
        if self.max_basis is not None:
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
        rich, angles = not self.fixed and self.depends_on is None, indices(self.angles, "angles", nx)
        features = Features(problem, sorted(signals), angles, rich, time=not self.fixed)
        if self.fixed:
            values = [*as_tensor(self.lengthscales, "lengthscales").flatten().tolist(), self.signal, self.noise or 0]
            if len(values) - 2 != features.size or not all(0 < value < math.inf for value in values):
                raise LgocError(f"need {features.size} positive lengthscales, signal and noise, got {values}")
        self.build(features, Outputs(zeros(nx) + 1, zeros(nx, nx), zeros(nx)))
        return features

    def build(self, features: Features, outputs: Outputs) -> ResidualGP:
        """An empty GP. Learned hyperparameters are per output and start at their prior mean; fixed ones are shared."""
        batch = torch.Size([1 if self.fixed else len(outputs.states)])
        factory = kernels.KERNELS[self.kernel] if isinstance(self.kernel, str) else self.kernel
        kernel = factory(ard_num_dims=features.signals, batch_shape=batch)
        if not isinstance(kernel, Kernel) or any(p.shape[:1] != batch for p in kernel.parameters()):
            raise LgocError("a kernel factory must return a GPyTorch kernel with the batch_shape that it was given")
        kernel = kernel.double() if isinstance(kernel, ScaleKernel | AdditiveKernel) else kernels.scaled(kernel)
        if self.fixed:
            self._set(kernel)
        else:
            kernel = _complete(kernel, features, outputs)
        floor = zeros(1, 1) if self.fixed else NOISE_FLOOR + outputs.floor[outputs.states, None]
        resolution = 2e-4 if self.fixed else 0.02  # finer if the sums are never rebuilt from raw data
        cap = self.max_basis or min(512, max(256, 2048 // batch[0]))
        gp = ResidualGP(kernel, features.size, len(outputs.states), cap, floor, resolution)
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


def _complete(kernel: Kernel, features: Features, outputs: Outputs) -> Kernel:
    """To the chosen kernel over the signals, add a clock, a linear one over the nominal terms, and curves.

    Each state that has an error of its own gets a curve, which all outputs may use.
    """
    batch, terms = torch.Size([len(outputs.states)]), range(features.signals, features.size - 1)
    # Machines are close to affine in their inputs, and a planner would exploit any false curvature.
    stretch = torch.tensor([15.0 if i >= features.stated else 1.0 for i in features.plain + 2 * features.angles])
    for part in kernel.modules():
        if isinstance(part, Kernel) and part.has_lengthscale and part.ard_num_dims == features.signals:
            part.lengthscale = part.lengthscale * stretch
            finest = (part.lengthscale[0].detach() / DETAIL).maximum(features.sharpest())
            part.least = {"raw_lengthscale": part.raw_lengthscale_constraint.inverse_transform(finest)}
    if kernel.active_dims is None:
        kernel.active_dims = torch.arange(features.signals)
    mirror = features.symmetry.mirror
    if mirror:
        kernel = kernels.MirrorKernel(kernel, features.signals - len(features.angles))
    parts = [kernel, kernels.clock(features.size - 1, features.horizon, batch)]
    if features.rich:  # a state's own terms are expected to be off by about 30%, the others' to matter less
        own = (eye(features.nx).repeat(1, 2) * features.scale[terms] / outputs.size[:, None])[outputs.states]
        parts.append(kernels.linear(len(terms), batch, active_dims=list(terms)))
        parts[-1].variance = 0.1 * parts[-1].variance + (0.3 * own[:, None].clamp_max(30.0)) ** 2
    # On smoothed paths, a curve would trace what the smoother left of the noise.
    columns = [column for column, i in enumerate(features.plain) if i in outputs.states and not outputs.floor[i]]
    return AdditiveKernel(*parts, kernels.CurveKernel(features.signals, columns, mirror, batch))
