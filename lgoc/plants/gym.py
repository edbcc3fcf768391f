"""Gymnasium environments as black-box plants, and three of them with deliberately rough models."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lgoc.costs import TrackingCost
from lgoc.errors import LgocError
from lgoc.numerics.arrays import zeros
from lgoc.numerics.dynamics import Differences, Dynamics
from lgoc.numerics.integrators import discretize
from lgoc.numerics.rollout import Loop, act
from lgoc.plants.base import Plant
from lgoc.plants.benchmarks import G, signals, smooth_move
from lgoc.problem import Problem


class GymPlant(Plant):
    """The problem's state is the simulator's own (`state`, or MuJoCo's qpos and qvel), or its entries `states`."""

    def __init__(self, problem: Problem, env: str, states: Sequence[int] | None = None) -> None:
        super().__init__(problem)
        try:
            import gymnasium
        except ImportError:
            raise LgocError(
                "this plant needs Gymnasium: install lgoc with its extra, as in pip install '.[gym]'"
            ) from None
        self.env: Any = gymnasium.make(env).unwrapped
        self.env.reset(seed=0)
        self.mujoco = hasattr(self.env, "state_vector")
        self.rest = self._state()
        self.states = list(range(len(self.rest)) if states is None else states)
        space = self.env.action_space
        if len(self.states) != problem.nx or space.shape != (problem.nu,):
            raise LgocError(
                f"{env} has {len(self.states)} states and actions {space}, not {problem.nx} and {problem.nu}"
            )
        if (problem.u_min.numpy() < space.low - 1e-6).any() or (problem.u_max.numpy() > space.high + 1e-6).any():
            raise LgocError(f"{env} clips its actions without notice: keep u_min and u_max within {space}")
        if not math.isclose(getattr(self.env, "dt", problem.dt), problem.dt):
            raise LgocError(f"{env} steps by {self.env.dt} s, but the problem has dt = {problem.dt}")

    def _state(self) -> np.ndarray:
        # Observations would not do: they are float32, and often a function of the state.
        return np.array(self.env.state_vector() if self.mujoco else self.env.state, dtype=np.float64)

    def _step(self, z: np.ndarray) -> np.ndarray:
        nx, env, state = self.problem.nx, self.env, self.rest.copy()
        failed = np.full(nx, np.nan)
        if not np.isfinite(z).all():
            return failed
        state[self.states] = z[:nx]
        if self.mujoco:
            env.set_state(state[: env.model.nq], state[env.model.nq :])
            env.data.time = 1.0  # after a blow-up MuJoCo resets silently, and only its clock shows it
        else:
            env.state = state
        env.step(z[nx:])
        return failed if self.mujoco and env.data.time < 1 else self._state()[self.states]

    @cached_property
    def dynamics(self) -> Dynamics:
        return Differences(lambda rows: torch.from_numpy(np.stack([self._step(z) for z in rows.numpy()])))

    def simulate(self, loop: Loop, guess: Tensor, kicks: Tensor | None) -> tuple[Tensor, Tensor]:
        path, commands, nx = guess.clone(), zeros(*loop.inputs.shape), self.problem.nx
        for t in range(len(commands)):
            act(loop, path, commands, t)
            path[t + 1, :nx] = torch.from_numpy(self._step(path[t].numpy())) + (0 if kicks is None else kicks[t])
        return path, commands


def pendulum(gravity: float, gain: float, horizon: int, **options: Any) -> Plant:
    """Pendulum-v1: swing up from hanging with too little torque to lift it directly. The angle is zero upright."""
    model = discretize(lambda x, u: torch.stack([x[1], gravity * x[0].sin() + gain * u[0]]), 0.05)
    cost, names = TrackingCost([1, 0.1], [0.01], [100, 10]), signals("angle:rad rate:rad/s", "torque:Nm")
    return GymPlant(Problem(model, [math.pi, 0], horizon, 0.05, cost, **names, **options), "Pendulum-v1")


def inverted_pendulum(gain: float, length: float, horizon: int, **options: Any) -> Plant:
    """InvertedPendulum-v5: catch the tilted pole and carry it half a metre. The model's pole has no mass."""

    def field(x: Tensor, u: Tensor) -> Tensor:
        return torch.stack([x[2], x[3], gain * u[0], (G * x[1].sin() - gain * u[0] * x[1].cos()) / length])

    s, rate = smooth_move(horizon, 0.04, 0.8, 1.2)
    cost = TrackingCost([10, 10, 0.1, 0.1], [1.0], [100, 100, 1, 1], 0.5 * torch.stack([s, 0 * s, rate, 0 * s], 1))
    names = signals("position:m angle:rad speed:m/s rate:rad/s", "action")
    problem = Problem(discretize(field, 0.04), [0, 0.1, 0, 0], horizon, 0.04, cost, **names, **options)
    return GymPlant(problem, "InvertedPendulum-v5")


def reacher(gain: float, horizon: int, **options: Any) -> Plant:
    """Reacher-v5: a fast move of both joints. The model is two frictionless, uncoupled rotors."""
    model = discretize(lambda x, u: torch.cat([x[2:], gain * u]), 0.02)
    s, rate = smooth_move(horizon, 0.02, 0.1, 0.6)
    cost = TrackingCost([100, 100, 1, 1], [10, 10], None, torch.stack([2 * s, -1.5 * s, 2 * rate, -1.5 * rate], 1))
    problem = Problem(
        model, [0] * 4, horizon, 0.02, cost, **signals("q1:rad q2:rad w1:rad/s w2:rad/s", "a1 a2"), **options
    )
    return GymPlant(problem, "Reacher-v5", states=[0, 1, 4, 5])
