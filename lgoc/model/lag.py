"""Actuators that follow their command through a first-order lag which the nominal model lacks.

A lag makes the error depend on past inputs, so no g(x, u) can stand for it, and a GP that tries learns that the input
has little effect. Where the data show one, the actuators become further states of the nominal model.
"""

from collections.abc import Callable, Sequence
from itertools import product
from operator import sub

import torch
from torch import Tensor

from lgoc.experiment import Experiment
from lgoc.extension import extend
from lgoc.model.innovations import FEWEST, Misfit, misfit
from lgoc.numerics.arrays import eye, rms, zeros
from lgoc.problem import Problem

CHANCE = 20.0  # log likelihood that a new lag must gain, to rule out chance
LIKENESS = 0.03  # and this much more for each row and state, since some lag may resemble other errors
ROWS = 4000  # of recent data that the search looks at


def with_lag(problem: Problem, lag: Tensor) -> Problem:
    """The problem with actuator states. `lag` (2, nu) holds their time constants in samples, and their start values."""
    if not lag[0].any():
        return problem
    nx, decay = problem.nx, (-1 / lag[0]).exp()
    held = lag[0] * (1 - decay)  # the share of the actuator's old value in its mean over one sample

    def dynamics(x: Tensor, u: Tensor) -> Tensor:
        behind = x[nx:] - u
        return torch.cat([problem.dynamics(x[:nx], u + held * behind), u + decay * behind])

    wide = extend(problem, dynamics, lag[1])
    wide.decay = decay
    return wide


def _descend(score: Callable[[Tensor], float], lag: Tensor, factors: Sequence[float]) -> Tensor:
    """Stretch the time constants by each factor while that helps: together, since they make a valley, then singly."""
    nu, least = lag.shape[1], score(lag)
    stretches = torch.cat([eye(nu), zeros(1, nu) + 1]).unique(dim=0).flip(0)
    for factor, stretch, sign in product(factors, stretches, (1, -1)):
        for _ in range(3):
            other = torch.stack([lag[0] * factor ** (sign * stretch), lag[1]])
            if not (value := score(other)) < least:
                break
            lag, least = other, value
    return lag


def _driven(problem: Problem, z: Tensor, t: Tensor) -> Tensor:
    """A mask (nx,) of the states that inputs move directly rather than through others, or that the model leaves blank.

    A position's residual is mostly the noise on its rate, which any smoothed signal helps to foretell.
    """
    nx, some = problem.nx, slice(None, None, 1 + len(z) // 50)
    jacobian = problem.nominal.linearise(z[some], t[some])[1].nan_to_num(0.0, 0.0, 0.0) - eye(z.shape[1])[:nx]
    first = jacobian[..., nx:] * z[:, nx:].std(0)
    return (first.norm(dim=(0, 2)) > (jacobian[..., :nx] @ first).norm(dim=(0, 2))) | ~jacobian.any(2).any(0)


class _Logs:
    """Readings (n+1, nx) and commands (n, nu) of some trials, and how well a lag explains them."""

    def __init__(self, problem: Problem, logs: Sequence[tuple[Tensor, Tensor]]) -> None:
        self.problem, self.logs, self.lengths = problem, logs, [len(commands) for _, commands in logs]
        z, self.moves = (
            torch.cat([problem.path(*log)[:-1] for log in logs]),
            torch.cat([x.diff(dim=0) for x, _ in logs]),
        )
        self.x, self.steps = z[:, : problem.nx], torch.cat([problem.steps[:n] for n in self.lengths])
        self.driven, self._seen = _driven(problem, z, self.steps), dict[tuple[float, ...], Misfit]()

    def misfit(self, lag: Tensor) -> Misfit:
        problem, nx, nu, key = self.problem, self.problem.nx, self.problem.nu, tuple(lag.flatten().tolist())
        if key not in self._seen:
            wide = with_lag(problem, lag)
            paths = (wide.path(*log) for log in self.logs)
            # The actuators' mean over a sample follows from how much they move in it.
            acting = [p[:-1, -nu:] - (lag[0] * p[:, nx:-nu].diff(dim=0) if wide is not problem else 0) for p in paths]
            z = torch.cat([self.x, torch.cat(acting)], 1)
            expected = problem.nominal.step(z, self.steps) - self.x
            rows = torch.cat([z, expected, (self.moves - expected)[:, self.driven]], 1)
            self._seen[key] = misfit(rows.split(self.lengths), 1e-7 * rms(self.moves)[self.driven])
        return self._seen[key]

    def score(self, lag: Tensor) -> float:
        """A long lag with a strong input looks much like a short one. So favour the model's strength, and the short."""
        corrected, plain = self.misfit(lag)
        return corrected + plain / 2 + 2 * float(lag[0].sum()) / self.problem.horizon

    def evidence(self, lag: Tensor, rival: Tensor) -> float:
        """Any further signal helps to fit a smooth g. But a real lag seldom makes the uncorrected model worse."""
        new, old = self.misfit(lag), self.misfit(rival)
        return old.corrected - new.corrected - 10 * max(0.0, new.plain - old.plain)


def find_lag(problem: Problem, trials: Sequence[Experiment], known: Tensor) -> Tensor:
    """The lag (2, nu) that the trials show; else the `known` one while it fits better than none; else zeros.

    A kink in the command, or the feedback's answer to noise, passes straight into the state unless the actuator lags.
    So the right time constants are those under which the residual is easiest to foretell.
    """
    nx, nu, none = problem.nx, problem.nu, zeros(2, problem.nu)
    recent = [e for e in trials[-max(1, ROWS // problem.horizon) :] if len(e.steps) >= FEWEST]
    if problem.measured != list(range(nx)) or not recent:
        return known
    logs = _Logs(problem, [(e.mended, e.commands[: len(e.steps)]) for e in recent])
    if not logs.driven.any():
        return known
    kept = known if logs.evidence(known, none) > 0 else none
    needed = CHANCE / len(logs.x) + LIKENESS * int(logs.driven.sum())
    starts = torch.stack([zeros(nu), problem.at_rest()[0, nx:]]).unique(dim=0)
    constants = [0.5 * 2.5**n for n in range(8) if 0.5 * 2.5**n < problem.horizon / 5]
    guesses = sorted((torch.stack([zeros(nu) + c, start]) for c in constants for start in starts), key=logs.score)
    if not any(max(map(sub, logs.misfit(none), logs.misfit(guess))) > needed / 2 for guess in guesses):
        return kept
    rough = min((_descend(logs.score, guess, (1.6, 1.3)) for guess in guesses[:4]), key=logs.score)
    best = _descend(logs.score, rough, (1.15, 1.07, 1.03))
    return best if logs.evidence(best, kept) > needed else kept
