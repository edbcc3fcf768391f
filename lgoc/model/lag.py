"""Actuators that follow their command through a first-order lag which the nominal model lacks.

A lag makes the error depend on past inputs, so no g(x, u) can stand for it, and a GP that tries learns that the input
has little effect. Where the data show one, the actuators become further states of the nominal model.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from lgoc.experiment import Experiment
from lgoc.extension import extend
from lgoc.numerics.arrays import TINY, rms, zeros
from lgoc.problem import Problem

EVIDENCE = 2.0  # a lag must cut the unexplained roughness of some state by this factor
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


def _unexplained(rows: Tensor, count: int) -> Tensor:
    """The mean absolute error (count,) of a linear fit of the last `count` columns on the others."""
    rows = rows.nan_to_num(0.0, 0.0, 0.0)
    signals, targets = rows[:, :-count] / (rms(rows[:, :-count]) + TINY), rows[:, -count:]
    gram = signals.T @ signals
    gram.diagonal().add_(1e-8 * len(rows))
    errors = targets - signals @ torch.linalg.solve(gram, signals.T @ targets)
    return errors.abs().mean(0) + 1e-4 * rms(targets) + TINY


def find_lag(problem: Problem, trials: Sequence[Experiment]) -> Tensor:
    """The lag (2, nu) that the trials show, or zeros.

    A kink in the command passes straight into the state unless the actuator lags. So the right time constant is the
    one at which the rough part of the residual is a linear function of the rough part of the signals.
    """
    nx, nu = problem.nx, problem.nu
    trials = trials[-max(1, ROWS // problem.horizon) :]
    logs = [(e.readings[: len(e.path)], e.commands[: len(e.steps)]) for e in trials if len(e.steps) > 3]
    none = zeros(2, nu)
    if problem.measured != list(range(nx)) or sum(len(u) - 2 for _, u in logs) < 3 * (2 * nx + nu):
        return none

    def roughness(lag: Tensor) -> Tensor:
        wide, blocks = with_lag(problem, lag), []
        for states, commands in logs:
            path = wide.path(states, commands)[:-1]
            change = wide.nominal.step(path, problem.steps[: len(path)]) - path[:, : wide.nx]
            # The actuators' mean over a sample follows from how much they move in it.
            acting = path[:, -nu:] - (lag[0] * change[:, nx:] if wide is not problem else 0)
            blocks.append(torch.cat([states[:-1], acting, change[:, :nx], states.diff(dim=0)], 1))
        # Differences bring out the kinks; the plain rows keep the time constant from drifting upwards.
        return torch.stack([_unexplained(torch.cat([b.diff(n=n, dim=0) for b in blocks]), nx) for n in (0, 1)])

    def score(lag: Tensor) -> float:
        return float(roughness(lag).log().sum())

    starts = torch.stack([zeros(nu), problem.at_rest()[0, nx:]]).unique(dim=0)
    constants = [0.5 * 2.5**n for n in range(8) if 0.5 * 2.5**n < problem.horizon / 5]
    best = min((torch.stack([zeros(nu) + c, start]) for c in constants for start in starts), key=score, default=none)
    plain = roughness(none)
    if not (plain / roughness(best)).max() > 1.3:
        return none
    for factor in (1.6, 1.25, 1.1, 1.05, 1.02):
        for stretch in (factor - 1) * torch.eye(nu, dtype=torch.float64):
            options = (torch.stack([best[0] * (1 + stretch) ** power, best[1]]) for power in (0, 1, -1))
            best = min(options, key=score)
    gain = (plain / roughness(best))[1]
    return best if gain.max() > EVIDENCE and gain.prod() > EVIDENCE else none
