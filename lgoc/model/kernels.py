"""GPyTorch kernels for inputs and outputs of size one. Their parameters are logarithms, and start at the prior mean."""

import math
from collections.abc import Callable
from typing import Any

import torch
from gpytorch.constraints import Positive
from gpytorch.kernels import Kernel, LinearKernel, MaternKernel, RBFKernel, ScaleKernel
from torch import Tensor
from torch.nn import Parameter

KernelFactory = Callable[..., Kernel]  # called with ard_num_dims and batch_shape, like a GPyTorch kernel class
WAVES = 32  # cosines per curve
FINEST = 2.5  # samples; a finer clock would learn one trial's noise by heart
SQUEEZE = 2.0  # a curve has its finest detail within this distance of the centre


def _log() -> Positive:
    return Positive(transform=torch.exp, inv_transform=torch.log)


def scaled(kernel: Kernel, variance: float = 1.0) -> Kernel:
    result = ScaleKernel(kernel, batch_shape=kernel.batch_shape, outputscale_constraint=_log()).double()
    result.raw_outputscale.data.fill_(math.log(variance))
    return result


def _stationary(kind: type[Kernel], ard_num_dims: int, **options: Any) -> Kernel:
    kernel = kind(ard_num_dims=ard_num_dims, lengthscale_constraint=_log(), **options).double()
    # Distances grow like the root of the dimension, and so must the length scales.
    kernel.raw_lengthscale.data.fill_(math.log(math.sqrt(ard_num_dims)))
    return kernel


def linear(ard_num_dims: int, batch_shape: torch.Size, **options: Any) -> Kernel:
    kernel = LinearKernel(ard_num_dims=ard_num_dims, batch_shape=batch_shape, variance_constraint=_log(), **options)
    kernel.double().raw_variance.data.fill_(-math.log(ard_num_dims))
    return kernel


def rbf(ard_num_dims: int, batch_shape: torch.Size) -> Kernel:
    """The squared exponential (8), with a length scale per input."""
    return scaled(_stationary(RBFKernel, ard_num_dims, batch_shape=batch_shape))


def matern52(ard_num_dims: int, batch_shape: torch.Size) -> Kernel:
    return scaled(_stationary(MaternKernel, ard_num_dims, batch_shape=batch_shape, nu=2.5))


def rbf_linear(ard_num_dims: int, batch_shape: torch.Size) -> Kernel:
    return rbf(ard_num_dims, batch_shape) + linear(ard_num_dims, batch_shape)


def matern52_linear(ard_num_dims: int, batch_shape: torch.Size) -> Kernel:
    """The default. Near a kink, such as friction at rest, a Matérn kernel stays honest where (8) would oscillate."""
    return matern52(ard_num_dims, batch_shape) + linear(ard_num_dims, batch_shape)


KERNELS: dict[str, KernelFactory] = {f.__name__: f for f in (rbf, matern52, rbf_linear, matern52_linear)}


class CurveKernel(Kernel):
    """A sum of curves, each over one of the `columns`: friction, drag and stiffness mostly depend on one state alone.

    A curve is a cosine series with the spectrum of a Matérn 5/2, on an axis that is squeezed into (−1, 1). So it
    levels off beyond the data, and costs no more to evaluate on a large basis than on a small one.
    Every second cosine is odd in the input, and `odd` curves keep only those.
    """

    def __init__(self, inputs: int, columns: list[int], odd: bool, batch_shape: torch.Size) -> None:
        super().__init__(None, batch_shape, tuple(range(inputs)))
        # All inputs have parameters, so that a warm start outlasts a change of columns.
        start = torch.zeros(*batch_shape, 1, inputs, dtype=torch.float64)
        self.columns = columns
        self.log_lengthscale, self.log_variance = Parameter(start), Parameter(start + math.log(0.05))
        self.register_buffer("frequencies", math.pi / 2 * torch.arange(1, WAVES + 1, 1 + odd, dtype=torch.float64))

    def spectrum(self) -> Tensor:
        """The variance of each cosine, (B, 1, d · waves)."""
        length, variance = (p[..., self.columns, None].exp() for p in (self.log_lengthscale, self.log_variance))
        shape = (1 + (length * self.frequencies / SQUEEZE) ** 2 / 5) ** -3
        return (2 * variance * shape / shape.sum(3, True)).flatten(2)

    def waves(self, z: Tensor, slope: bool = False) -> Tensor:
        """The cosines (…, d, waves) of the d chosen columns of z, or their derivatives."""
        z = z[..., self.columns]
        squeeze = (z * z + SQUEEZE**2).rsqrt()
        phase = (z * squeeze + 1)[..., None] * self.frequencies
        return phase.sin() * (-(SQUEEZE**2) * squeeze[..., None] ** 3 * self.frequencies) if slope else phase.cos()

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        left, right = self.waves(x1).flatten(-2) * self.spectrum(), self.waves(x2).flatten(-2)
        return (left * right).sum(-1) if diag else left @ right.mT


class MirrorKernel(Kernel):
    """The part of a kernel that changes sign when its first `odd` inputs do."""

    def __init__(self, base: Kernel, odd: int) -> None:
        super().__init__(batch_shape=base.batch_shape, active_dims=base.active_dims.tolist())
        self.base_kernel = base
        self.register_buffer("signs", torch.where(base.active_dims < odd, -1.0, 1.0).double())

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        same, opposite = (self.base_kernel.forward(x1, x, diag=diag).to_dense() for x in (x2, x2 * self.signs))
        return (same - opposite) / 2


class ClockKernel(RBFKernel):
    """A squared exponential over the time within a trial. It is zero at negative times, which mark other logs."""

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        inside = (x1 >= 0)[..., 0] & (x2 >= 0)[..., 0] if diag else (x1 >= 0) & (x2 >= 0).mT
        return super().forward(x1, x2, diag=diag, **params) * inside


def clock(column: int, horizon: int, batch_shape: torch.Size) -> Kernel:
    """Errors that repeat in time, over a column that runs from 0 to 1."""
    kernel = ClockKernel(batch_shape=batch_shape, active_dims=[column], lengthscale_constraint=_log()).double()
    kernel.raw_lengthscale.data.fill_(math.log(max(0.1, FINEST / horizon)))
    kernel.least = {"raw_lengthscale": torch.tensor(math.log(FINEST / horizon))}
    return scaled(kernel, 0.1)
