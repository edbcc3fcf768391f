"""From continuous to discrete time."""

from collections.abc import Callable

import numpy as np
import torch
from numpy import ndarray as Array
from torch import Tensor

from lgoc.errors import LgocError
from lgoc.numerics.arrays import compiled, on_tensors

Field = Callable[[Tensor, Tensor], Tensor]

# For each stage: how far along the previous slope it is evaluated, and its weight in the step.
SCHEMES = {"euler": [(0.0, 1.0)], "rk4": [(0.0, 1 / 6), (0.5, 1 / 3), (0.5, 1 / 3), (1.0, 1 / 6)]}


class Discretized:
    """A step that keeps its field in view: one backward pass through that can then serve all stages."""

    def __init__(self, field: Field, stages: list[tuple[float, float]]) -> None:
        self.field, self.stages = field, stages  # as in SCHEMES, times the step; an advance of zero begins a substep

    def __call__(self, x: Tensor, u: Tensor) -> Tensor:
        return self.march(lambda _, point: self.field(point, u), x)

    def march(self, slope_at: Callable[[int, Tensor], Tensor], x: Tensor) -> Tensor:
        """The next state, from the slope at each numbered stage and its point."""
        for number, (advance, weight) in enumerate(self.stages):
            if not advance:
                start = slope = x
            slope = slope_at(number, start.add(slope, alpha=advance) if advance else start)
            x = x.add(slope, alpha=weight)
        return x

    def points(self, x: Tensor, u: Tensor) -> Tensor:
        """Where the stages evaluate the field, one after the other."""
        points = []

        def visit(number: int, point: Tensor) -> Tensor:
            points.append(point)
            return self.field(point, u) if number + 1 < len(self.stages) else point

        self.march(visit, x)
        return torch.cat(points)


def discretize(field: Field, dt: float, method: str = "rk4", substeps: int = 1) -> Field:
    """Turn ẋ = field(x, u) into x⁺ = f(x, u), with the input held for dt; `method` is "rk4" or "euler"."""
    if substeps < 1 or not dt > 0:
        raise LgocError(f"dt and substeps must be positive, got {dt} and {substeps}")
    if method not in SCHEMES:
        raise LgocError(f"method must be 'rk4' or 'euler', got {method!r}")
    h = dt / substeps
    return Discretized(field, [(h * advance, h * weight) for advance, weight in SCHEMES[method]] * substeps)


@compiled
def _chain_rule(A: Array, B: Array, stages: Array) -> Array:
    """The step's Jacobians (n, nx, nz) from the field's at its S stages, A (nx, nx, S, n) and B (nx, nu, S, n)."""
    nx, nu, S, n = B.shape
    nz = nx + nu
    F, start, point, slope = np.zeros((n, nx * nz)), np.zeros(nx * nz), np.zeros(nx * nz), np.zeros(nx * nz)
    rows, sums = point.reshape(nx, nz), slope.reshape(nx, nz)
    for p in range(n):
        for i in range(nx):
            F[p, i * nz + i] = 1.0
        for s in range(S):
            advance, weight = stages[s, 0], stages[s, 1]
            if advance == 0:
                for k in range(nx * nz):
                    start[k] = F[p, k]
            for k in range(nx * nz):
                point[k], slope[k] = start[k] + advance * slope[k], 0.0
            for i in range(nx):
                for j in range(nu):
                    sums[i, nx + j] = B[i, j, s, p]
                for m in range(nx):
                    a = A[i, m, s, p]
                    if a != 0:
                        for j in range(nz):
                            sums[i, j] += a * rows[m, j]
            for k in range(nx * nz):
                F[p, k] += weight * slope[k]
    return F.reshape(n, nx, nz)


chain_rule = on_tensors(_chain_rule)
