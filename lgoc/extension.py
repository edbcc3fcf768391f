"""Variants of a problem: with further states on which the user put no cost, bound or sensor, or with all known."""

import copy
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from lgoc.costs import PathCost
from lgoc.numerics.arrays import zeros
from lgoc.numerics.dynamics import Autograd
from lgoc.numerics.integrators import Field
from lgoc.problem import Problem


@dataclass
class _Embedded:
    """A cost over some columns of a wider path."""

    cost: PathCost
    columns: Tensor
    width: int

    def __post_init__(self) -> None:
        self.reference = None if self.cost.reference is None else self._widen(self.cost.reference)

    def _widen(self, rows: Tensor) -> Tensor:
        return zeros(len(rows), self.width).index_copy_(1, self.columns, rows)

    def value(self, path: Tensor) -> Tensor:
        return self.cost.value(path[:, self.columns])

    def gradient(self, path: Tensor) -> Tensor:
        return self._widen(self.cost.gradient(path[:, self.columns]))

    def hessian(self, path: Tensor) -> Tensor:
        narrow = self.cost.hessian(path[:, self.columns])
        wide = zeros(len(narrow), self.width, self.width)
        wide[:, self.columns[:, None], self.columns] = narrow
        return wide


def idealised(problem: Problem) -> Problem:
    """The problem with a sensor on every state and no prescribed first input: what an oracle may solve."""
    ideal = copy.copy(problem)
    ideal.stated, ideal.measured, ideal.u_init = problem.nx, list(range(problem.nx)), None
    return ideal


def extend(problem: Problem, dynamics: Field, start: Tensor) -> Problem:
    """The problem on `dynamics` whose state is the stated one, followed by states that begin at `start`."""
    wide, extra, nx = copy.copy(problem), len(start), problem.nx
    wide.nx, wide.x0 = nx + extra, torch.cat([problem.x0, start])
    wide.dynamics, wide.nominal = dynamics, Autograd(dynamics, wide.nx)
    wide.x_min, wide.x_max = (
        pad(problem.x_min, (0, extra), value=-torch.inf),
        pad(problem.x_max, (0, extra), value=torch.inf),
    )
    columns = torch.cat([torch.arange(nx), wide.nx + torch.arange(problem.nu)])
    wide.objective = _Embedded(problem.objective, columns, wide.nx + problem.nu)
    return wide
