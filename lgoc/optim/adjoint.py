"""The descent direction of Algorithms 1 and 2."""

from torch import Tensor
from torch.nn.functional import pad

from lgoc.costs import PathCost
from lgoc.numerics.arrays import zeros
from lgoc.numerics.memory import remember
from lgoc.numerics.riccati import costate


def descent_direction(cost: PathCost, path: Tensor, jacobian: Tensor, gains: Tensor, delay: int = 0) -> Tensor:
    """v = −∇J (T, nu) by the adjoint system along a path (T+1, nz).

    With the true Jacobians (T, nx, nz) this is (7); with those of nominal + GP it is (15). Non-zero gains (T, nu, nx)
    close the loop, and v is then the direction for the feedforward input.
    """
    gradient, nu = cost.gradient(path), gains.shape[1]
    if delay:  # the input of the path is then the oldest remembered command
        jacobian = remember(jacobian, zeros(0, path.shape[1], path.shape[1]), delay, delayed=True)[0]
        gradient, gains = pad(gradient, (0, delay * nu)), pad(gains, (0, delay * nu))
    return -costate(jacobian, gradient, gains)[:-1, -nu:]
