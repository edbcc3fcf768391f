"""Time-varying gains on the measured signals, designed for the delay and the noise."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from lgoc.model.features import signal_scale
from lgoc.numerics.arrays import TINY, rms, zeros
from lgoc.numerics.kalman import spread
from lgoc.numerics.memory import remember
from lgoc.optim.situation import Situation
from lgoc.optim.subproblem import lq_gains

RUNAWAY = 2e3  # growth of the variance while the time doubles; chains of up to five integrators stay below it


def design(situation: Situation, path: Tensor, jacobian: Tensor, hessian: Tensor) -> tuple[Tensor, str | None]:
    """Gains (T, nu, nx) along a path, and the reason if they cannot hold the plant to it.

    With perfect sensors on every state and no delay, these are the LQR gains. Otherwise sweeps for the covariance and
    the cost-to-go alternate, and each lowers the expected cost over static gains on the current reading.
    """
    problem, noise = situation.problem, situation.identifier.smoother.noise
    nx, sensors = problem.nx, torch.tensor(problem.measured)
    if situation.feedback and len(sensors) == nx and not problem.delay and not noise.any():
        return lq_gains(jacobian, hessian), None

    # Model errors persist, so they count as white noise many times their size.
    moves = rms(path[:, :nx].diff(dim=0)) + signal_scale(path, jacobian)[:nx] / problem.horizon
    error = 0.1 * moves
    if situation.trials and noise.any():
        error = (situation.trials[-1].process.sqrt() + 0.003 * moves).minimum(moves)
    weights = hessian.diagonal(dim1=1, dim2=2).mean(0)[:nx]
    jacobian, hessian, _ = remember(jacobian, hessian, problem.delay, delayed=True)
    extra = (0, jacobian.shape[1] - nx)
    process = pad(error**2 * max(1.0, problem.horizon / 60), extra)
    start = process + pad(situation.identifier.start(situation.trials)[1], extra)

    gains = lq_gains(jacobian, hessian) if situation.feedback else zeros(problem.horizon, problem.nu, len(process))
    view, variances = spread(jacobian, gains, sensors, process, noise, start)
    last = math.inf
    for _ in range(30 if situation.feedback else 0):
        gains = lq_gains(jacobian, hessian, view.nan_to_num(0.0, 0.0, 0.0))
        view, variances = spread(jacobian, gains, sensors, process, noise, start)
        size = float((variances[:, :nx] @ weights).sum())
        if abs(size - last) < 0.02 * size:
            break
        last = size

    size_by_time = (variances[:, :nx] @ weights).nan_to_num(math.inf).cummax(0).values + TINY
    half = torch.arange(min(2 * len(process), problem.horizon // 2), problem.horizon // 2 + 1)
    reason = None
    if not (size_by_time[2 * half] / size_by_time[half]).max() < RUNAWAY:
        means = "without feedback"
        if situation.feedback:
            names = ", ".join(problem.state_names[i] for i in problem.measured)
            means = f"by gains on {names} with a delay of {problem.delay} samples"
        reason = f"the plant is unstable along the plan and cannot be held {means}"
    return gains[..., :nx].contiguous(), reason
