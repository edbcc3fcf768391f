"""Closed-loop rollouts by Newton's method over the whole horizon, instead of a Python loop over time."""

from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray as Array
from torch import Tensor

from lgoc.numerics.arrays import compiled, on_tensors, packed, zeros
from lgoc.numerics.dynamics import Dynamics


class Loop(NamedTuple):
    """Everything between the plant's state and its input: sensors, a plan's control law, and the actuator."""

    inputs: Array  # (T, nu)
    states: Array  # (T+1, nx)
    gains: Array  # (T, nu, nx)
    lower: Array  # (T, nu)
    upper: Array  # (T, nu)
    rate: Array  # (nu,) largest change from one command to the next
    delay: int
    before: Array  # (nu,) what acts until the first command arrives
    noise: Array  # (T+1, nx) added to each reading
    quantum: Array  # (nx,) readings are rounded to multiples of it, unless it is zero


@compiled
def read(value: float, quantum: float) -> float:
    return np.rint(value / quantum) * quantum if quantum > 0 else value


@compiled
def _follow(loop: Loop, path: Array, commands: Array, value: Array, F: Array, start: int) -> None:
    """Run the loop, in place, on dynamics that give `value` (n, nx) and Jacobians F at the rows path[start:start+n]."""
    inputs, states, gains, lower, upper, rate, delay, before, noise, quantum = loop
    steps, nx, nz = F.shape
    change, reached = np.zeros(nz), np.zeros(nx)
    for n in range(steps):
        t = start + n
        for a in range(nz - nx):
            u = inputs[t, a]
            for j in range(nx):
                if gains[t, a, j] != 0:
                    u += gains[t, a, j] * (read(path[t, j] + noise[t, j], quantum[j]) - states[t, j])
            if t > 0 and rate[a] < np.inf:
                u = min(max(u, commands[t - 1, a] - rate[a]), commands[t - 1, a] + rate[a])
            commands[t, a] = min(max(u, lower[t, a]), upper[t, a])
            acting = commands[t - delay, a] if t >= delay else before[a]
            change[nx + a], path[t, nx + a] = acting - path[t, nx + a], acting
        for i in range(nx):
            total = value[n, i]
            for j in range(nz):
                total += F[n, i, j] * change[j]
            reached[i] = total
        for i in range(nx):
            change[i], path[t + 1, i] = reached[i] - path[t + 1, i], reached[i]


@compiled
def _settled(path: Array, value: Array, F: Array, start: int) -> tuple:
    """How many rows from `start` on obey the dynamics to rounding, and the largest relative defect."""
    steps, nx, nz = F.shape
    size, good, worst = np.zeros(nz), steps, 0.0
    for n in range(steps):
        for j in range(nz):
            size[j] = max(size[j], abs(path[start + n, j]))
        for i in range(nx):
            scale = abs(value[n, i]) + 1e-300
            for j in range(nz):
                scale += abs(F[n, i, j]) * size[j]
            defect = abs(value[n, i] - path[start + n + 1, i])
            if not defect <= 1e-13 * scale < np.inf:
                good = min(good, n)
                worst = max(worst, defect / scale) if defect < np.inf else np.inf
    return good, worst


follow = on_tensors(_follow)
settled = on_tensors(_settled)


def follow_linear(loop: Loop, path: Tensor, value: Tensor, jacobian: Tensor) -> tuple[Tensor, Tensor]:
    """The path and the commands (T, nu) of the loop on dynamics linearised along `path`."""
    path, commands = path.clone(), zeros(*loop.inputs.shape)
    follow(loop, path, commands, value, jacobian, 0)
    return path, commands


def act(loop: Loop, path: Tensor, commands: Tensor, t: int) -> None:
    """Fill in the command and the acting input of step t, for a caller that steps the plant itself."""
    nx = loop.states.shape[1]
    follow(loop, path, commands, zeros(1, nx), zeros(1, nx, path.shape[1]), t)


def rollout(dynamics: Dynamics, loop: Loop, guess: Tensor) -> tuple[Tensor, Tensor]:
    """The path from guess[0] and its commands (T, nu), exact to rounding. States after a blow-up are NaN.

    Rows that have settled are kept, and the window shrinks while Newton's method fails, down to plain stepping.
    """
    T, nx = len(guess) - 1, loop.states.shape[1]
    path, commands, t = guess.clone(), zeros(*loop.inputs.shape), torch.arange(T)
    start, width, tries = 0, T, 0
    while start < T:
        rows = slice(start, min(start + width, T))
        value, jacobian = dynamics.linearise(path[rows], t[rows])
        value, jacobian = packed(value), jacobian.contiguous().nan_to_num_(0.0, 0.0, 0.0)
        worst = np.inf
        for _ in range(4):  # close to the solution, the same Jacobians serve again
            follow(loop, path, commands, value, jacobian, start)
            value = packed(dynamics.step(path[rows], t[rows]))
            before, (good, worst) = worst, settled(path, value, jacobian, start)
            if 0.3 * before < worst < 1e-7:  # the dynamics' own rounding is coarser, as a GP's is
                good, worst = len(value), 0.0
            if not 0 < worst < 1e-6:
                break
        if good < len(value):  # the first unsettled row has an exact state, so one plain step from it is exact
            exact = start + good + 1
            path[exact, :nx] = value[good]
            if not value[good].isfinite().all():
                path[exact:, :nx] = torch.nan
                break
            tries += 1
            if tries == 8 or not worst < np.inf:
                width, tries = max(1, len(value) // 2), 0
                path[exact + 1 :, :nx], path[exact:-1, nx:] = value[good], path[exact - 1, nx:]
            start = exact
        else:
            start, width, tries = rows.stop, 2 * width, 0
    return path, commands
