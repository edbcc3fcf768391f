"""Actuators that follow their command through a first-order lag which the nominal model lacks.

A lag makes the error depend on past inputs, so no g(x, u) can stand for it, and a GP that tries learns that the input
has little effect. Where the data show one, the actuators become further states of the nominal model.
"""

from collections.abc import Callable, Sequence
from itertools import product

import torch
from torch import Tensor
from torch.nn.functional import normalize

from lgoc.experiment import Experiment
from lgoc.extension import extend
from lgoc.numerics.arrays import TINY, eye, rms, zeros
from lgoc.problem import Problem

EVIDENCE = 2.0  # a lag must cut the unexplained motion of some state by this factor
SHORT_EVIDENCE = 10.0  # and by this one in logs that are shorter than a window
SPARE = 15  # rows that a window must have beyond its signals
ORDER = 3  # of the differences; lower ones leave so much of a smooth g that some lag explains it by chance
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


def _unexplained(rows: Tensor, count: int, width: int) -> Tensor:
    """The log RMS error (count,) of affine fits of the last `count` columns on the others, over windows of rows."""
    rows = rows.nan_to_num(0.0, 0.0, 0.0)
    windows = rows.unfold(0, width, width // 2)
    signals, targets = (windows - windows.mean(2, True)).split([rows.shape[1] - count, count], 1)
    signals = normalize(signals, dim=2, eps=TINY)
    gram = signals @ signals.mT + 1e-8 * eye(signals.shape[1])
    errors = targets.mT - signals.mT @ torch.linalg.solve(gram, signals @ targets.mT)
    sizes = rms(errors.transpose(0, 1)) + 1e-7 * rms(rows[:, -count:]) + TINY
    return (sizes.mean(0).log() + sizes.log().mean(0)) / 2  # a few kinks count, and so do many quiet windows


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


def find_lag(problem: Problem, trials: Sequence[Experiment], known: Tensor) -> Tensor:
    """The lag (2, nu) that the trials show; else the `known` one while it fits better than none; else zeros.

    A kink in the command passes straight into the state unless the actuator lags. So the right time constant is the
    one at which, over any short window, the residual is a linear function of the signals.
    """
    nx, nu = problem.nx, problem.nu
    trials = trials[-max(1, ROWS // problem.horizon) :]
    logs = [(e.mended, e.commands[: len(e.steps)]) for e in trials if len(e.steps) > ORDER]
    none, signals, lengths = zeros(2, nu), 2 * nx + nu, [len(commands) for _, commands in logs]
    width, needed = 5 * signals, EVIDENCE
    if (available := sum(n - ORDER for n in lengths)) < width:  # a lag may itself have ended a trial early
        width, needed = available, SHORT_EVIDENCE
    if problem.measured != list(range(nx)) or width < signals + SPARE:
        return none
    x, moves = (torch.cat(part) for part in zip(*((s[:-1], s.diff(dim=0)) for s, _ in logs), strict=True))
    steps = torch.cat([problem.steps[:n] for n in lengths])

    def unexplained(lag: Tensor) -> Tensor:
        wide = with_lag(problem, lag)
        paths = (wide.path(states, commands) for states, commands in logs)
        # The actuators' mean over a sample follows from how much they move in it.
        acting = [p[:-1, -nu:] - (lag[0] * p[:, nx:-nu].diff(dim=0) if wide is not problem else 0) for p in paths]
        z = torch.cat([x, torch.cat(acting)], 1)
        rows = torch.cat([z, problem.nominal.step(z, steps) - x, moves], 1)
        # Differences bring out the kinks; the plain rows keep the time constant from drifting upwards.
        kinks = torch.cat([part.diff(n=ORDER, dim=0) for part in rows.split(lengths)])
        return (_unexplained(rows, nx, width) + _unexplained(kinks, nx, width)) / 2

    def score(lag: Tensor) -> float:
        # Noise would draw the time constants upwards without end.
        return float(unexplained(lag).sum()) if lag[0].max() < max(lengths) / 2 else torch.inf

    starts = torch.stack([zeros(nu), problem.at_rest()[0, nx:]]).unique(dim=0)
    constants = [0.5 * 2.5**n for n in range(8) if 0.5 * 2.5**n < problem.horizon / 5]
    guesses = sorted((torch.stack([zeros(nu) + c, start]) for c in constants for start in starts), key=score)
    plain = unexplained(none)
    kept = known if known[0].any() and score(known) < plain.sum() else none  # calm trials dilute the evidence
    if not guesses or not (plain - unexplained(guesses[0])).exp().max() > 1.3:
        return kept
    rough = min((_descend(score, guess, (1.6, 1.3)) for guess in guesses[:4]), key=score)
    best = _descend(score, rough, (1.15, 1.07, 1.03))
    gain = (plain - unexplained(best)).exp()
    return best if min(gain.max(), gain.prod()) > needed else kept
