"""Past inputs as further states, for delays and rate bounds."""

import torch
from torch import Tensor

from lgoc.numerics.arrays import eye, zeros


def remember(jacobian: Tensor, hessian: Tensor, slots: int, delayed: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Append the last `slots` inputs to the state, oldest first. If `delayed`, the oldest acts instead of the newest.

    Returns the larger Jacobian and Hessian, and where the columns of z went.
    """
    T, nx, nz = jacobian.shape
    if not slots:
        return jacobian, hessian, torch.arange(nz)
    nu, extra = nz - nx, slots * (nz - nx)
    columns = torch.cat([torch.arange(nx), torch.arange(nx, nz) + (0 if delayed else extra)])
    large, weights = zeros(T, nx + extra, nz + extra), zeros(len(hessian), nz + extra, nz + extra)
    large[:, :nx, columns], large[:, nx:, nx + nu :] = jacobian, eye(extra)
    weights[:, columns[:, None], columns] = hessian
    return large, weights, columns
