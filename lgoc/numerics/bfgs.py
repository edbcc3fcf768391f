"""Many small, independent minimisations in step with each other."""

from collections.abc import Callable

import torch
from torch import Tensor

Objective = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def minimise(objective: Objective, start: Tensor, tolerance: float, evaluations: int) -> tuple[Tensor, Tensor]:
    """BFGS on each row of start (B, n). Returns the best points and their values (B,).

    `objective(points, rows)` takes all B points and returns values and gradients for the numbered rows only, so that
    finished rows cost nothing. A value that is not finite counts as a failed step, so no row ends worse than it began.
    """
    x, rows = start.clone(), torch.arange(len(start), device=start.device)
    value, gradient = objective(x, rows)
    identity = torch.eye(x.shape[1], dtype=x.dtype, device=x.device)
    inverse = identity / gradient.abs().clamp_min(1.0)[:, None]
    length, quiet = torch.ones_like(value), torch.zeros_like(value)
    rows = rows[value.isfinite()]
    for _ in range(evaluations):
        if not len(rows):
            break
        H, g = inverse[rows], gradient[rows]
        s = -(H @ g[..., None])[..., 0]
        s *= (length[rows] / (s.abs().amax(1) / 2).clamp_min(1.0))[:, None]
        trial = x.index_add(0, rows, s)
        new_value, new_gradient = objective(trial, rows)
        slope, change, y = (s * g).sum(1), new_value - value[rows], new_gradient - g
        better, curvature = change <= 1e-4 * slope, (s * y).sum(1)
        # A failed step still shows the curvature along it.
        usable = (curvature > 1e-10) & change.isfinite()
        rho, y = torch.where(usable, 1 / curvature, 0.0)[:, None], y.where(usable[:, None], 0.0)
        Hy = (H @ y[..., None])[..., 0]
        v = rho * ((1 + rho * (y * Hy).sum(1, True)) * s / 2 - Hy)
        inverse[rows] = H.baddbmm_(torch.stack([s, v], 2), torch.stack([v, s], 1))
        moved = rows[better]
        x[moved], value[moved], gradient[moved] = trial[moved], new_value[better], new_gradient[better]
        length[rows] = torch.where(better, torch.where(usable, 1.0, 2 * length[rows]), 0.5 * length[rows])
        quiet[rows] = torch.where(-slope < tolerance, quiet[rows] + 1, 0.0)
        rows = rows[quiet[rows] < 3]
    return x, value
