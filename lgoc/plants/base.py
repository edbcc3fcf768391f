"""A plant is a problem and, in simulation, the machine behind it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lgoc.errors import LgocError
from lgoc.experiment import Plan
from lgoc.numerics.arrays import normal, per_step
from lgoc.numerics.dynamics import Autograd, Dynamics, Shifted, check_function
from lgoc.numerics.integrators import Field
from lgoc.numerics.rollout import Loop, rollout
from lgoc.problem import Problem


@dataclass(frozen=True)
class Noise:
    """Imperfections of a simulated experiment. Each size is one number or one per state."""

    sensor: Any = 0.0  # standard deviation of a reading
    quantum: Any = 0.0  # readings are rounded to multiples of it
    outliers: float = 0.0  # share of readings whose noise is 50 times as large
    process: Any = 0.0  # standard deviation added to the state at each step
    start: Any = 0.0  # standard deviation of the start state
    target: Any = 0.0  # σ_ε, added to the GP's targets as in (11)


@dataclass
class Outcome:
    readings: Tensor  # (T+1, n_measured)
    commands: Tensor  # (T, nu)
    path: Tensor  # (T+1, nz): the true states and the acting inputs; NaN after a blow-up
    target_noise: Tensor | None


@dataclass
class Plant:
    """`truth` steps the machine. Its state is the problem's, followed by `hidden` ones that start as given."""

    problem: Problem
    truth: Field | None = None
    hidden: Sequence[float] = ()
    noise: Noise = field(default_factory=Noise)

    @cached_property
    def dynamics(self) -> Dynamics:
        """The true dynamics, over stated and hidden states."""
        if self.truth is None:
            raise LgocError("this plant has no true dynamics to simulate: give it `truth`, or run it with lgoc.rig")
        x0 = torch.cat([self.problem.x0, self.problem.x0.new_tensor(self.hidden)])
        check_function(self.truth, x0, self.problem.at_rest()[0, self.problem.nx :], "the true dynamics")
        return Autograd(self.truth, len(x0))

    @cached_property
    def _sizes(self) -> dict[str, Tensor]:
        names = "sensor", "quantum", "process", "start", "target"
        sizes = {name: per_step(getattr(self.noise, name), f"noise.{name}", 1, self.problem.nx)[0] for name in names}
        return {name: size for name, size in sizes.items() if size.any()}

    @property
    def transparent(self) -> bool:
        """Whether the readings are the true states."""
        return len(self.problem.measured) == self.problem.nx and not {"sensor", "quantum"} & set(self._sizes)

    def run(self, plan: Plan, rng: np.random.Generator) -> Outcome:
        """One experiment."""
        problem, sizes, extra = self.problem, self._sizes, len(self.hidden)
        T, nx = problem.horizon, problem.nx
        rows = {"sensor": T + 1, "process": T, "start": 1, "target": T}
        draws = {name: sizes[name] * normal(rng, rows[name], nx) for name in rows if name in sizes}
        if self.noise.outliers and "sensor" in draws:
            draws["sensor"][torch.from_numpy(rng.random((T + 1, nx)) < self.noise.outliers)] *= 50
        loop = plan.loop(problem)
        if "sensor" in draws:
            loop = loop._replace(noise=draws["sensor"].numpy())
        if "quantum" in sizes:
            loop = loop._replace(quantum=sizes["quantum"].contiguous().numpy())
        states = plan.states
        if extra:
            states = torch.cat([states, states.new_tensor(self.hidden).expand(T + 1, -1)], 1)
            wide = [_widen(part, extra) for part in (loop.states, loop.gains, loop.noise, loop.quantum)]
            loop = loop._replace(states=wide[0], gains=wide[1], noise=wide[2], quantum=wide[3])
        guess = problem.path(states, plan.inputs)
        guess[0, :nx] = problem.x0 + draws["start"][0] if "start" in draws else problem.x0
        kicks = torch.nn.functional.pad(draws["process"], (0, extra)) if "process" in draws else None
        path, commands = self.simulate(loop, guess, kicks)
        if extra:
            path = torch.cat([path[:, :nx], path[:, nx + extra :]], 1)
        readings = path[:, :nx] + draws["sensor"] if "sensor" in draws else path[:, :nx]
        if "quantum" in sizes:
            readings = torch.where(
                sizes["quantum"] > 0, (readings / sizes["quantum"]).round() * sizes["quantum"], readings
            )
        if problem.measured != list(range(nx)):
            readings = readings[:, problem.measured]
        return Outcome(readings, commands, path, draws.get("target"))

    def simulate(self, loop: Loop, guess: Tensor, kicks: Tensor | None) -> tuple[Tensor, Tensor]:
        """The path from guess[0] and the commands, with `kicks` (T, n) added to the state."""
        return rollout(self.dynamics if kicks is None else Shifted(self.dynamics, kicks), loop, guess)


def _widen(array: np.ndarray, extra: int) -> np.ndarray:
    return np.concatenate([array, np.zeros((*array.shape[:-1], extra))], -1)
