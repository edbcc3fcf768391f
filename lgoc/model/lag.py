"""Actuators that follow their command late, through a first-order lag or a delay which the nominal model lacks.

Either makes the error depend on past inputs, so no g(x, u) can stand for it, and a GP that tries learns that the input
has little effect. Where the data show one, it joins the nominal model.
"""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from lgoc.experiment import Experiment
from lgoc.extension import extend
from lgoc.model.innovations import FEWEST, Misfit, misfit
from lgoc.numerics.arrays import eye, rms
from lgoc.problem import Problem, within_limits

CHANCE = 20.0  # log likelihood that a new lag must gain, to rule out chance
LIKENESS = 0.03  # and this much more for each row and state, since some lag may resemble other errors
BRIEF, FEIGNED = 2.0, 1.0  # samples of lag that a smooth error can feign, and the sum of both gains per state
ROWS = 4000  # of recent data that the search looks at
LONGEST = 32  # samples of delay that it looks for
COARSE, FINE = (1.6, 1.3), (1.15, 1.07, 1.03)  # factors by which it stretches time constants


class Lag(NamedTuple):
    times: tuple[float, ...]  # the time constant of each actuator, in samples; all positive, or all zero
    starts: tuple[float, ...]  # their values when a trial begins
    delay: int = 0  # in samples, beyond the stated one

    @classmethod
    def none(cls, nu: int) -> "Lag":
        return cls((0.0,) * nu, (0.0,) * nu)


def with_lag(problem: Problem, lag: Lag) -> Problem:
    """The problem with the longer delay, and with the actuators as further states if they lag."""
    times, starts = problem.x0.new_tensor(lag[:2])
    if lag.delay:
        problem = copy.copy(problem)
        problem.before = problem.before if problem.delay else starts
        problem.delay, problem.found_delay = problem.delay + lag.delay, lag.delay
    if not times.any():
        return problem
    nx, decay = problem.nx, (-1 / times).exp()
    held = times * (1 - decay)  # the share of the actuator's old value in its mean over one sample

    def dynamics(x: Tensor, u: Tensor) -> Tensor:
        behind = x[nx:] - u
        return torch.cat([problem.dynamics(x[:nx], u + held * behind), u + decay * behind])

    wide = extend(problem, dynamics, starts)
    wide.decay = decay
    return wide


def _driven(problem: Problem, z: Tensor, t: Tensor) -> Tensor:
    """A mask (nx,) of the states that inputs move directly rather than through others, or that the model leaves blank.

    A position's residual is mostly the noise on its rate, which any smoothed signal helps to foretell.
    """
    nx, some = problem.nx, slice(None, None, 1 + len(z) // 50)
    jacobian = problem.nominal.linearise(z[some], t[some])[1].nan_to_num(0.0, 0.0, 0.0) - eye(z.shape[1])[:nx]
    first = jacobian[..., nx:] * z[:, nx:].std(0)
    return (first.norm(dim=(0, 2)) > (jacobian[..., :nx] @ first).norm(dim=(0, 2))) | ~jacobian.any(2).any(0)


class _Search:
    """How well lags explain some logs of readings (n+1, nx) and commands (n, nu)."""

    def __init__(self, problem: Problem, logs: Sequence[tuple[Tensor, Tensor]]) -> None:
        self.problem, self.logs, self.lengths = problem, logs, [len(commands) for _, commands in logs]
        z = torch.cat([problem.path(*log)[:-1] for log in logs])
        self.x, self.moves = z[:, : problem.nx], torch.cat([readings.diff(dim=0) for readings, _ in logs])
        self.steps = torch.cat([problem.steps[:n] for n in self.lengths])
        self.driven, self._seen = _driven(problem, z, self.steps), dict[Lag, Misfit]()
        self.floor = 1e-7 * rms(self.moves)[self.driven]

    def misfit(self, lag: Lag) -> Misfit:
        if lag not in self._seen:
            nx, nu, wide = self.problem.nx, self.problem.nu, with_lag(self.problem, lag)
            paths, times = (wide.path(*log) for log in self.logs), self.x.new_tensor(lag.times)
            # The actuators' mean over a sample follows from how much they move in it.
            acting = [p[:-1, -nu:] - (times * p[:, nx:-nu].diff(dim=0) if wide.nx > nx else 0) for p in paths]
            z = torch.cat([self.x, torch.cat(acting)], 1)
            expected = self.problem.nominal.step(z, self.steps) - self.x
            rows = torch.cat([z, expected, (self.moves - expected)[:, self.driven]], 1)
            self._seen[lag] = misfit(rows.split(self.lengths), self.floor)
        return self._seen[lag]

    def score(self, lag: Lag, lean: float = 0.5) -> float:
        """A long lag with a strong input looks much like a short one. So favour the model's strength, and the short."""
        corrected, plain, _ = self.misfit(lag)
        return corrected + lean * plain + 2 * sum(time + lag.delay for time in lag.times) / self.problem.horizon

    def gains(self, lag: Lag, rival: Lag) -> tuple[float, float]:
        """By how much a lag lowers the corrected and the plain misfit."""
        new, old = self.misfit(lag), self.misfit(rival)
        return old.corrected - new.corrected, old.plain - new.plain

    def evidence(self, lag: Lag, rival: Lag) -> float:
        """Any further signal helps to fit a smooth g. But a real lag seldom makes the uncorrected model worse."""
        corrected, plain = self.gains(lag, rival)
        return corrected + 10 * min(0.0, plain)

    def feigned(self, lag: Lag, none: Lag) -> bool:
        """Feedback answers friction about a sample late. On exact readings, that looks like a brief and faint lag."""
        return max(lag.times) + lag.delay < BRIEF and sum(self.gains(lag, none)) < FEIGNED * self.misfit(none).smooth

    def refine(self, guesses: Sequence[Lag]) -> Lag:
        """Follow the best guesses with all time constants together, then the best of them with each one."""
        rough = (_descend(self.score, guess, COARSE, singly=False) for guess in sorted(guesses, key=self.score)[:4])
        return _descend(self.score, min(rough, key=self.score), COARSE + FINE)


def _descend(score: Callable[[Lag], float], lag: Lag, factors: Sequence[float], singly: bool = True) -> Lag:
    """Stretch the time constants by each factor while that helps: together, since they make a valley, then singly."""
    inputs = range(len(lag.times))
    for factor, group, sign in product(factors, [inputs, *([a] for a in inputs if singly)], (1, -1)):
        for _ in range(3):
            other = lag._replace(times=tuple(t * factor ** (sign * (a in group)) for a, t in enumerate(lag.times)))
            if not score(other) < score(lag):
                break
            lag = other
    return lag


def _delays(problem: Problem, lag: Lag) -> list[int]:
    """Those that a lag may stand for, and that the size limits allow."""
    longest = min(2 + int(2 * max(lag.times)), LONGEST, problem.horizon // 5 - problem.delay)
    signals = problem.nx + (problem.delay + 2) * problem.nu
    return [delay for delay in range(1, longest + 1) if within_limits(problem.horizon, signals + delay * problem.nu)]


def find_lag(problem: Problem, trials: Sequence[Experiment], known: Lag) -> Lag:
    """The lag that the trials show; else the `known` one while it fits better than none; else none.

    A kink in the command, or the feedback's answer to noise, passes straight into the state unless the actuator lags.
    So the right lag is the one under which the residual is easiest to foretell.
    """
    nx, nu, none = problem.nx, problem.nu, Lag.none(problem.nu)
    recent = [e for e in trials[-max(1, ROWS // problem.horizon) :] if len(e.steps) >= FEWEST]
    if problem.measured != list(range(nx)) or not recent:
        return known
    search = _Search(problem, [(e.mended, e.commands[: len(e.steps)]) for e in recent])
    if not search.driven.any():
        return known
    best = known if search.evidence(known, none) > 0 else none
    needed = CHANCE / len(search.x) + LIKENESS * int(search.driven.sum())
    starts = sorted({none.starts, tuple(problem.at_rest()[0, nx:].tolist())})
    constants = [0.5 * 2.5**n for n in range(8) if 0.5 * 2.5**n < problem.horizon / 5]
    guesses = [Lag((constant,) * nu, start) for constant in constants for start in starts]
    if not any(max(search.gains(guess, none)) > needed / 2 for guess in guesses):
        return best
    found = smooth = search.refine(guesses)
    if delays := _delays(problem, smooth):
        found = min(smooth, *(Lag(none.times, start, delay) for delay in delays for start in starts), key=search.score)
        both = search.refine([Lag(tuple(max(t - d, 0.5) for t in smooth.times), smooth.starts, d) for d in delays])
        found = both if search.evidence(both, found) > needed else found
    if not search.evidence(found, best) > needed or search.feigned(found, none):
        return best
    return _descend(partial(search.score, lean=0.1), found, FINE)  # a wrong strength would bias the time constants
