"""From continuous to discrete time."""

from collections.abc import Callable

import numpy as np
from numpy import ndarray as Array
from torch import Tensor

from lgoc.errors import LgocError
from lgoc.numerics.arrays import compiled, on_tensors

Field = Callable[[Tensor, Tensor], Tensor]

# For each stage: how far along the previous slope it is evaluated, and its weight in the step.
SCHEMES = {"euler": [(0.0, 1.0)], "rk4": [(0.0, 1 / 6), (0.5, 1 / 3), (0.5, 1 / 3), (1.0, 1 / 6)]}
LANES = 32  # points that the chain rule takes at once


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

    def points(self, field: Field, x: Tensor, u: Tensor) -> list[Tensor]:
        """Where the stages evaluate `field`, which is this one's in batched form."""
        points = []

        def visit(number: int, point: Tensor) -> Tensor:
            points.append(point)
            return field(point, u) if number + 1 < len(self.stages) else point

        self.march(visit, x)
        return points


def discretize(field: Field, dt: float, method: str = "rk4", substeps: int = 1) -> Field:
    """Turn ẋ = field(x, u) into x⁺ = f(x, u), with the input held for dt; `method` is "rk4" or "euler"."""
    if substeps < 1 or not dt > 0:
        raise LgocError(f"dt and substeps must be positive, got {dt} and {substeps}")
    if method not in SCHEMES:
        raise LgocError(f"method must be 'rk4' or 'euler', got {method!r}")
    h = dt / substeps
    return Discretized(field, [(h * advance, h * weight) for advance, weight in SCHEMES[method]] * substeps)


@compiled
def _one_stage(repeats: Array, A: Array, B: Array, weight: float, kept: float) -> Array:
    """Jacobians (nx, nz, n) of kept · x + weight · f, from the `Slopes` of f."""
    nx, nu, n = len(repeats), B.shape[1], B.shape[2]
    F, k = np.empty((nx, nx + nu, n)), 0
    for i in range(nx):
        for j in range(nx + nu):
            constant = kept * (i == j) + weight * (repeats[i] == j)
            if repeats[i] >= 0:
                F[i, j] = constant
            else:
                slope = A[k, j] if j < nx else B[k, j - nx]
                for p in range(n):
                    F[i, j, p] = constant + weight * slope[p]
        k += repeats[i] < 0
    return F


@compiled
def _chain_rule(repeats: Array, A: Array, B: Array, stages: Array) -> Array:
    """The step's Jacobians (n, nx, nz), from the field's `Slopes` at the n points of each stage in turn."""
    nx, nz, n = len(repeats), len(repeats) + B.shape[1], B.shape[2] // len(stages)
    F, size = np.empty((n, nx * nz)), nx * nz * LANES
    total, start, point, slope = np.zeros(size), np.zeros(size), np.zeros(size), np.zeros(size)
    points, slopes = point.reshape(nx, nz, LANES), slope.reshape(nx, nz, LANES)
    for first in range(0, n, LANES):
        width = min(LANES, n - first)
        for q in range(size):
            total[q] = slope[q] = 0.0
        for i in range(nx):
            total[(i * nz + i) * LANES :][:LANES] = 1.0
        for s in range(len(stages)):
            advance, weight, k = stages[s, 0], stages[s, 1], 0
            for q in range(size):
                start[q] = start[q] if advance else total[q]
                point[q], slope[q] = start[q] + advance * slope[q], 0.0
            for i in range(nx):
                if repeats[i] >= 0:
                    for j in range(nz):
                        for p in range(width):
                            slopes[i, j, p] = points[repeats[i], j, p]
                    continue
                for j in range(nx, nz):
                    b = B[k, j - nx, s * n + first :]
                    for p in range(width):
                        slopes[i, j, p] = b[p]
                for m in range(nx):
                    a = A[k, m, s * n + first :]
                    if a[:width].any():
                        for j in range(nz):
                            for p in range(width):
                                slopes[i, j, p] += a[p] * points[m, j, p]
                k += 1
            for q in range(size):
                total[q] += weight * slope[q]
        for p in range(width):
            for q in range(nx * nz):
                F[first + p, q] = total[q * LANES + p]
    return F.reshape(n, nx, nz)


one_stage = on_tensors(_one_stage)
chain_rule = on_tensors(_chain_rule)
