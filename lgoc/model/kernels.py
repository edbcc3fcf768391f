"""GPyTorch kernels for inputs and outputs of size one. Their parameters are logarithms, and start at the prior mean."""

import math
from collections.abc import Callable
from typing import Any

import torch
from gpytorch.constraints import Positive
from gpytorch.kernels import Kernel, LinearKernel, MaternKernel, RBFKernel, ScaleKernel
from torch import Tensor

KernelFactory = Callable[..., Kernel]  # called with ard_num_dims and batch_shape, like a GPyTorch kernel class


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


class ClockKernel(RBFKernel):
    """A squared exponential over the time within a trial. It is zero at negative times, which mark other logs."""

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        inside = (x1 >= 0)[..., 0] & (x2 >= 0)[..., 0] if diag else (x1 >= 0) & (x2 >= 0).mT
        return super().forward(x1, x2, diag=diag, **params) * inside


def clock(column: int, batch_shape: torch.Size) -> Kernel:
    """Errors that repeat in time, over a column that runs from 0 to 1."""
    kernel = ClockKernel(batch_shape=batch_shape, active_dims=[column], lengthscale_constraint=_log()).double()
    kernel.raw_lengthscale.data.fill_(math.log(0.1))
    return scaled(kernel, 0.1)
