"""Time-varying gains on the measured signals, designed for the delay and the noise."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from lgoc.model.features import signal_scale
from lgoc.numerics.arrays import TINY, rms, zeros
from lgoc.numerics.kalman import spread
from lgoc.numerics.memory import remember
from lgoc.numerics.riccati import forward
from lgoc.optim.situation import Situation
from lgoc.optim.subproblem import lq_gains

RUNAWAY = 2e3  # growth of the variance while the time doubles; chains of up to five integrators stay below it


def design(situation: Situation, path: Tensor, jacobian: Tensor, hessian: Tensor) -> tuple[Tensor, str | None]:
    """Gains (T, nu, nx) along a path, and the reason if they cannot hold the plant to it."""
    problem = situation.problem
    perfect = len(problem.measured) == problem.nx and not situation.identifier.smoother.noise.any()
    if situation.feedback and perfect and not problem.delay:
        return lq_gains(jacobian, hessian), None

    loop = _Loop(situation, path, jacobian, hessian)
    means, limit = "without feedback", RUNAWAY**2  # whoever turns feedback off expects some growth
    gains = zeros(problem.horizon, problem.nu, len(loop.process))
    if situation.feedback:
        names = ", ".join(problem.state_names[i] for i in problem.measured)
        means, limit = f"by gains on {names} with a delay of {problem.delay} samples", RUNAWAY
        gains = loop.optimised() if len(problem.measured) == problem.stated else loop.softened()
    size = loop.deviation(gains)[1].cummax(0).values + TINY
    half = torch.arange(min(2 * len(loop.process), problem.horizon // 2), problem.horizon // 2 + 1)
    held = (size[2 * half] / size[half]).max() < limit
    reason = None if held else f"the plant is unstable along the plan and cannot be held {means}"
    return gains[..., : problem.nx].contiguous(), reason


def _averaged(rows: Tensor, reach: int) -> Tensor:
    """A moving average down the first axis, over `reach` rows to each side with falling weights."""
    steps = torch.arange(len(rows))
    shifts = [(reach + 1 - abs(k), (steps + k).clamp(0, len(rows) - 1)) for k in range(-reach, reach + 1)]
    return sum((weight * rows[shift] for weight, shift in shifts), zeros()) / (reach + 1) ** 2


class _Loop:
    """The linearised plant, with the commands in flight as further states, under model errors and sensor noise."""

    def __init__(self, situation: Situation, path: Tensor, jacobian: Tensor, hessian: Tensor) -> None:
        problem, nx, self.noise = situation.problem, situation.problem.nx, situation.identifier.smoother.noise
        moves = rms(path[:, :nx].diff(dim=0)) + signal_scale(path, jacobian)[:nx] / problem.horizon
        error = 0.1 * moves
        if situation.trials and len(situation.trials[-1].process):
            error = (situation.trials[-1].process.sqrt() + 0.003 * moves).minimum(moves)
        self.delay = problem.delay
        self.jacobian, self.hessian, _ = remember(jacobian, hessian, problem.delay, delayed=True)
        self.sensors, extra = torch.tensor(problem.measured), (0, self.jacobian.shape[1] - nx)
        self.weights = pad(hessian.diagonal(dim1=1, dim2=2).mean(0)[:nx], extra)
        # Model errors persist, so they count as white noise of a larger size.
        self.process = pad(error**2 * max(1.0, problem.horizon / 60), extra)
        self.errors = pad(error.diag(), extra)
        self.start = self.process + pad(situation.identifier.start(situation.trials)[1], extra)

    def deviation(self, gains: Tensor) -> tuple[Tensor, Tensor]:
        """What a reading tells of the state (T, n, n), and the weighted variance of the state (T+1,)."""
        view, variances = spread(self.jacobian, gains, self.sensors, self.process, self.noise, self.start)
        return view.nan_to_num(0.0, 0.0, 0.0), (variances @ self.weights).nan_to_num(math.inf, math.inf)

    def size(self, gains: Tensor) -> float:
        return float(self.deviation(gains)[1].sum())

    def drift(self, gains: Tensor) -> float:
        """Like `size`, for errors that last the whole trial. Stiffness without damping helps against these alone."""
        T, nu, n = gains.shape
        paths = (forward(self.jacobian, error.expand(T, n), gains, zeros(T, nu)) for error in self.errors)
        return sum(float((path[:, :n].square().sum(0) @ self.weights).nan_to_num(math.inf)) for path in paths)

    def optimised(self) -> Tensor:
        """The best static gains: sweeps for the covariance and the cost-to-go alternate.

        Under a delay, gains that fire in bursts would look best, and shake the machine. So the view is averaged.
        """
        view, last = self.deviation(lq_gains(self.jacobian, self.hessian))[0], math.inf
        best, least = None, math.inf
        for _ in range(30):
            gains = lq_gains(self.jacobian, self.hessian, _averaged(view, self.delay))
            view, sizes = self.deviation(gains)
            size = float(sizes.sum())
            if size < 1.1 * least:
                best, least = gains, min(size, least)
            if abs(size - last) < 0.02 * size:
                break
            last = size
        return gains if best is None else best

    def softened(self) -> Tensor:
        """The measured columns of LQR gains, at the strength that works best.

        Optimised gains would stand in for a missing sensor by swinging in sign, which no real machine forgives.
        """
        gains = lq_gains(self.jacobian, self.hessian)
        measured = torch.zeros_like(gains).index_copy_(2, self.sensors, gains[..., self.sensors])
        strengths = [0.0, *(0.5**n for n in range(15))]
        sizes = [self.size(strength * measured) + self.drift(strength * measured) for strength in strengths]
        sizes[2:] = map(max, sizes[2:], (size / 10 for size in sizes[1:]))  # twice the strength must be bearable
        # Of those near the best, the softest has the most margin.
        return measured * min(s for s, size in zip(strengths, sizes, strict=True) if size <= 1.2 * min(sizes))
