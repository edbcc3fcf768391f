"""What goes to the machine, and what comes back."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from lgoc.errors import LgocError
from lgoc.numerics.arrays import as_tensor, zeros
from lgoc.numerics.rollout import Loop
from lgoc.problem import Problem, check_size

BOUND_TOLERANCE = 1e-3  # a trial within this share of its state bounds counts as keeping them


@dataclass(frozen=True, eq=False)
class Plan:
    """A control law for one experiment: u_t = clip(inputs[t] + gains[t] @ (x_t − states[t]))."""

    inputs: Tensor  # (T, nu)
    states: Tensor  # (T+1, nx)
    gains: Tensor  # (T, nu, nx); the columns of unmeasured states are zero
    info: dict[str, float] = field(default_factory=dict)  # what the optimizer noted, such as the predicted cost

    def copy(self) -> "Plan":
        return Plan(self.inputs.clone(), self.states.clone(), self.gains.clone(), dict(self.info))

    def narrow(self, problem: Problem) -> "Plan":
        """Without the states that an extended problem adds."""
        return Plan(self.inputs, self.states[:, : problem.stated], self.gains[..., : problem.stated], self.info)

    def widen(self, problem: Problem) -> "Plan":
        """With zero columns for the states that an extended problem adds."""
        extra = problem.nx - self.states.shape[1]
        return (
            Plan(self.inputs, pad(self.states, (0, extra)), pad(self.gains, (0, extra)), self.info) if extra else self
        )

    def path(self, problem: Problem) -> Tensor:
        return problem.path(self.states, self.inputs)

    def loop(self, problem: Problem, bounded: bool = True) -> Loop:
        """This plan on the problem's actuator, with perfect sensors."""
        wide = self.widen(problem)
        parts = self.inputs, wide.states, wide.gains, problem.u_min, problem.u_max, problem.u_rate * problem.dt
        inputs, states, gains, lower, upper, rate = (part.contiguous().numpy() for part in parts)
        if not bounded:
            lower, upper, rate = np.full_like(lower, -np.inf), np.full_like(upper, np.inf), np.full_like(rate, np.inf)
        noise, quantum = np.zeros(states.shape), np.zeros(problem.nx)
        return Loop(inputs, states, gains, lower, upper, rate, problem.delay, problem.before.numpy(), noise, quantum)


@dataclass(eq=False)
class Experiment:
    """One log as it was told, and what has been inferred from it."""

    readings: Tensor  # (n+1, n_measured)
    commands: Tensor  # (n, nu)
    trial: int | None = None  # None for a log that is no trial
    plan: Plan | None = None
    x0: Tensor | None = None  # the start that its task stated
    source: dict[str, str] = field(default_factory=dict)  # where it came from, in the teller's words
    stored_as: str | None = None  # the name of its file, once saved
    target_noise: Tensor | None = None  # ε of (11), for simulations that follow the paper; used once

    of_task: bool = False  # whether it is a trial of the current horizon and start, and not just data
    mended: Tensor = field(default_factory=lambda: zeros(0, 0))  # the readings of the valid part, without glitches
    path: Tensor = field(default_factory=lambda: zeros(0, 0))  # estimated states and acting inputs of the valid part
    steps: Tensor = field(default_factory=lambda: zeros(0))  # the sample number of each transition, or −1
    process: Tensor = field(default_factory=lambda: zeros(0))  # variance (nx,) of what the model leaves, if smoothed
    evident: Tensor | None = None  # sensor variances that show without a GP, once they were asked for
    whole: Tensor = field(default_factory=lambda: zeros(0, 0))  # the path, with a missing last state predicted
    cost: float = math.inf  # stays infinite unless it is a whole trial of the current task
    violation: float = 0.0

    def disturb(self, targets: Tensor) -> Tensor:
        """Add the ε of (11), if there is one, to targets (n, nx) in place."""
        if (noise := self.target_noise) is not None:
            targets[:, : noise.shape[1]] += noise[: len(targets)]
        return targets

    @property
    def glitches(self) -> Tensor:
        """Which of the `mended` readings are not as told."""
        return self.mended != self.readings[: len(self.mended)]

    @property
    def rank(self) -> tuple[bool, float, float]:
        """Lower is better: first finish, then keep the bounds, then cost little."""
        return math.isinf(self.cost), max(self.violation, BOUND_TOLERANCE), self.cost


def checked(problem: Problem, states: Any, inputs: Any, longest: float = math.inf) -> tuple[Tensor, Tensor]:
    """Readings (n+1, n_measured) and commands (n, nu) from what a user told."""
    readings, commands = _columns(states, "states", len(problem.measured)), _columns(inputs, "inputs", problem.nu)
    if len(commands) == len(readings) != longest:  # a last command without a successor matters only to end a trial
        commands = commands[:-1]
    if len(readings) - len(commands) not in (0, 1) or len(commands) > longest:
        steps = "n" if math.isinf(longest) else f"n ≤ {longest}"
        raise LgocError(f"expected n + 1 states and {steps} inputs, got {len(readings)} and {len(commands)} rows")
    check_size(len(commands), problem.nx + problem.nu)
    valid = finite_rows(readings, commands)
    if valid < len(readings) and readings[valid + 1 :].isfinite().all(1).any():
        name, row = ("inputs", valid - 1) if readings[valid].isfinite().all() else ("states", valid)
        raise LgocError(f"{name} hold NaN or inf in row {row}, with valid rows after it")
    if valid < 2:
        raise LgocError("the log holds no valid step: it needs two rows of states without NaN or inf")
    return readings, commands


def as_run(problem: Problem, issued: Plan | None, readings: Tensor, commands: Tensor) -> Plan:
    """The plan that a trial ran: the one handed out if its law explains the commands, else the commands themselves."""
    T = problem.horizon
    if issued is not None and issued.gains.shape != (T, problem.nu, problem.nx):
        issued = None
    if issued and issued.inputs.equal(commands):
        return issued
    n = finite_rows(readings, commands) - 1
    if issued:
        rows = slice(0, n, 1 + n // 200)
        error = readings[rows] - issued.states[rows][:, problem.measured]
        law = issued.inputs[rows] + (issued.gains[rows][..., problem.measured] * error[:, None]).sum(2)
        mismatch = (law.clamp(problem.u_min[rows], problem.u_max[rows]) - commands[rows]).abs()
        if (mismatch.median(0).values <= 0.1 * commands[rows].abs().mean(0)).all():
            return issued
    held = torch.arange(T + 1).clamp_max(n)
    states = problem.x0.repeat(T + 1, 1)
    states[:, problem.measured] = readings[held]
    return Plan(
        commands[torch.arange(T).clamp_max(n - 1 + (len(commands) == len(readings) == n + 1))],
        states,
        zeros(T, problem.nu, problem.nx),
    )


def finite_rows(readings: Tensor, commands: Tensor) -> int:
    """How many readings come before the first NaN or inf in either array."""
    if math.isfinite(readings.sum() + commands.sum()):
        return len(readings)
    valid = readings.isfinite().all(1)
    valid[1:] &= commands[: len(valid) - 1].isfinite().all(1)
    return int(valid.cumprod(0).sum())


def _columns(value: Any, name: str, size: int) -> Tensor:
    array = as_tensor(value, name)
    if array.ndim == 1 and size == 1:
        array = array[:, None]
    if array.ndim != 2 or array.shape[1] != size:
        raise LgocError(f"{name} must have shape (rows, {size}), got {tuple(array.shape)}")
    return array
