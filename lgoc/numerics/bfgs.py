"""Many small, independent minimisations in step with each other."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

Objective = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
RECENT = 8  # evaluations that show the pace of a search


def minimise(
    objective: Objective, starts: Tensor, tolerance: float, evaluations: int, goal: float = math.inf
) -> tuple[Tensor, Tensor]:
    """BFGS on B rows, each from the best of its starts (S, B, n). Returns the best points and their values (B,).

    `objective(points, rows)` takes all B points and returns values and gradients for the numbered rows only, so that
    finished rows cost nothing. A value that is not finite counts as a failed step, so no row ends worse than it began.
    The search gives up once, at its recent pace, the sum of the values could not fall to `goal` in time.
    """
    rows = torch.arange(starts.shape[1])
    values, gradients = map(torch.stack, zip(*(objective(start, rows) for start in starts), strict=True))
    best = values.nan_to_num(torch.inf).argmin(0)
    x, value, gradient = starts[best, rows], values[best, rows], gradients[best, rows]
    length, quiet = torch.ones_like(value), torch.zeros_like(value)
    rows = rows[value.isfinite()]
    H = gradient[rows].abs().clamp_min(1.0).reciprocal().diag_embed()  # inverse Hessians of the running rows alone
    sums = [math.inf] * RECENT
    for left in range(evaluations, 0, -1):
        sums.append(float(value.sum()))
        if not len(rows) or sums[-1] - left * (sums[-1 - RECENT] - sums[-1]) / RECENT > goal:
            break
        g, trial = gradient[rows], x.clone()
        s = -(H @ g[..., None])[..., 0]
        s *= (length[rows] / (s.abs().amax(1) / 2).clamp_min(1.0))[:, None]
        trial[rows] += s
        new_value, new_gradient = objective(trial, rows)
        slope, change, y = (s * g).sum(1), new_value - value[rows], new_gradient - g
        better, curvature = change <= 1e-4 * slope, (s * y).sum(1)
        # A failed step still shows the curvature along it.
        usable = (curvature > 1e-10) & change.isfinite()
        rho, y = torch.where(usable, 1 / curvature, 0.0)[:, None], y.where(usable[:, None], 0.0)
        Hy = (H @ y[..., None])[..., 0]
        v = rho * ((1 + rho * (y * Hy).sum(1, True)) * s / 2 - Hy)
        H.baddbmm_(torch.stack([s, v], 2), torch.stack([v, s], 1))
        moved = rows[better]
        x[moved], value[moved], gradient[moved] = trial[moved], new_value[better], new_gradient[better]
        length[rows] = torch.where(better, torch.where(usable, 1.0, 2 * length[rows]), 0.5 * length[rows])
        quiet[rows] = torch.where(-slope < tolerance, quiet[rows] + 1, 0.0)
        if not (running := quiet[rows] < 3).all():
            rows, H = rows[running], H[running]
    return x, value
