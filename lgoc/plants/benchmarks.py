"""The four benchmark machines. Each function takes the true and the nominal parameters and returns a plant.

Further keywords go to `Problem`, so a config can add bounds, a delay or a list of sensors.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lgoc.costs import TrackingCost
from lgoc.numerics.integrators import Field, discretize
from lgoc.plants.base import Plant
from lgoc.problem import Problem

G = 9.81
Parameters = dict[str, Any]


def smooth_move(horizon: int, dt: float, start: float, duration: float) -> tuple[Tensor, Tensor]:
    """A minimum-jerk move from 0 to 1 and its rate, each (T+1,)."""
    tau = ((torch.arange(horizon + 1, dtype=torch.float64) * dt - start) / duration).clamp(0, 1)
    return tau**3 * (10 - 15 * tau + 6 * tau**2), 30 * (tau * (1 - tau)) ** 2 / duration


def signals(states: str, inputs: str) -> dict[str, Any]:
    """Names and units for `Problem`, from lists like "angle:rad rate:rad/s"."""
    x, u = ({name: unit for name, _, unit in (s.partition(":") for s in text.split())} for text in (states, inputs))
    return {"state_names": list(x), "input_names": list(u), "units": x | u}


def twins(
    field: Callable[..., Tensor], actual: Parameters, nominal: Parameters, x0: Any, horizon: int, dt: float,
    cost: TrackingCost, method: str = "rk4", **options: Any,
) -> Plant:  # fmt: skip
    """A machine and its model that share a vector field and differ in its parameters."""
    model, truth = (discretize(partial(field, **p), dt, method) for p in (nominal, actual))
    return Plant(Problem(model, x0, horizon, dt, cost, **options), truth)


def pendulum_field(x: Tensor, u: Tensor, linear: float, cubic: float) -> Tensor:
    angle, rate = x
    friction = linear * rate + cubic * rate**3 if cubic else linear * rate
    return torch.stack([rate, u.squeeze(0) - G * angle.sin() - friction])


def pendulum(actual: Parameters, nominal: Parameters, horizon: int = 10_000, dt: float = 1e-3, **options: Any) -> Plant:
    """The paper's example: a step from hanging to 30°, against friction that the model lacks."""
    x_ref = torch.zeros(horizon + 1, 2, dtype=torch.float64)
    x_ref[horizon // 2 :, 0] = math.pi / 6
    cost = TrackingCost([10, 1], [1e-3], [10, 100], x_ref, G * x_ref[:-1, :1].sin())
    names = signals("angle:rad rate:rad/s", "torque:Nm")
    return twins(pendulum_field, actual, nominal, [0, 0], horizon, dt, cost, "euler", **names, **options)


def cartpole_field(x: Tensor, u: Tensor, cart: float, pole: float, length: float, friction: float) -> Tensor:
    _, speed, angle, rate = x
    sin, cos, force = angle.sin(), angle.cos(), u.squeeze(0) - friction * speed
    swing, inertia = pole * length * rate**2 * sin, 4 * (cart + pole) - 3 * pole * cos**2
    acceleration = (2 * swing + 3 * pole * G * sin * cos + 4 * force) / inertia
    spin = -(3 * swing * cos + 6 * (cart + pole) * G * sin + 6 * force * cos) / (length * inertia)
    return torch.stack([speed, acceleration, rate, spin])


def _kinematics(x: Tensor, u: Tensor) -> Tensor:
    return torch.stack([x[1], 0 * x[1], x[3], 0 * x[3]])


def cartpole(
    actual: Parameters, nominal: Parameters | None = None, horizon: int = 60, dt: float = 0.05, **options: Any
) -> Plant:
    """A swing-up. Without nominal parameters, the model knows only that speeds are the rates of positions."""
    cost = TrackingCost([2, 0.05, 2, 0.05], [0.01], [100, 10, 100, 10], [0, 0, math.pi, 0])
    model = discretize(partial(cartpole_field, **nominal) if nominal else _kinematics, dt)
    names = signals("position:m speed:m/s angle:rad rate:rad/s", "force:N")
    problem = Problem(model, [0, 0, 0, 0], horizon, dt, cost, **names, **options)
    return Plant(problem, discretize(partial(cartpole_field, **actual), dt))


def arm_field(x: Tensor, u: Tensor, payload: float, viscous: float, coulomb: float) -> Tensor:
    (q1, q2, w1, w2), length = x, 0.5
    inertia = payload * length**2
    c, h, hang = inertia * q2.cos(), inertia * q2.sin(), payload * G * length * (q1 + q2).sin()
    u1, u2 = u - viscous * x[2:] - coulomb * (x[2:] / 0.2).tanh() if viscous or coulomb else u
    f1 = u1 + h * (2 * w1 + w2) * w2 - (1 + payload) * G * length * q1.sin() - hang
    f2 = u2 - h * w1**2 - hang
    m11, m12 = length**2 + 2 * inertia + 2 * c, inertia + c
    determinant = m11 * inertia - m12**2
    return torch.stack([w1, w2, (inertia * f1 - m12 * f2) / determinant, (m11 * f2 - m12 * f1) / determinant])


def _troubled(field: Field, disturbance: float, lag: float) -> Field:
    """The arm with a clock and two lagging torques as further states."""

    def extended(x: Tensor, u: Tensor) -> Tensor:
        clock, torque = x[4], x[5:]
        push = disturbance * torch.stack([2 * (2 * math.pi * clock).sin(), (3 * math.pi * clock).sin()])
        follow = (u - torque) / lag if lag else 0 * torque
        return torch.cat([field(x[:4], (torque if lag else u) + push), torch.ones_like(x[:1]), follow])

    return extended


def arm(
    actual: Parameters, nominal: Parameters, horizon: int = 300, dt: float = 0.01, move: float = 1.0,
    disturbance: float = 0.0, lag: float = 0.0, **options: Any,
) -> Plant:  # fmt: skip
    """Two links lift an unknown payload. A `disturbance` repeats in time; `lag` is the motors' hidden time constant."""
    s, rate = smooth_move(horizon, dt, 0.25, 2.0)
    weights = torch.tensor([100, 100, 1, 1])
    cost = TrackingCost(weights, [1e-3, 1e-3], 10 * weights, move * torch.stack([2 * s, s, 2 * rate, rate], 1))
    names = signals("q1:rad q2:rad w1:rad/s w2:rad/s", "u1:Nm u2:Nm")
    problem = Problem(discretize(partial(arm_field, **nominal), dt), [0] * 4, horizon, dt, cost, **names, **options)
    if disturbance or lag:
        return Plant(problem, discretize(_troubled(partial(arm_field, **actual), disturbance, lag), dt), [0, 0, 0])
    return Plant(problem, discretize(partial(arm_field, **actual), dt))


def quadrotor_field(x: Tensor, u: Tensor, mass: float, drag: float, ground: float, wind: float) -> Tensor:
    (_, _, height, vx, vy, vz, *angles, wx, wy, wz), (u1, u2, u3, u4) = x, u
    (sr, cr), (sp, cp), (sy, cy) = ((angle.sin(), angle.cos()) for angle in angles)
    odd, even = u1 + u3, u2 + u4
    thrust = (odd + even) / mass * (1 + ground * (-2 * height).exp()) if ground else (odd + even) / mass
    tilt, r = sp * cr, (wy * sr + wz * cr) / cp
    ax, ay, az = thrust * (cy * tilt + sy * sr), thrust * (sy * tilt - cy * sr), thrust * cp * cr - G
    if drag:
        k = drag / mass * ((vx - wind) ** 2 + vy**2 + vz**2 + 0.01).sqrt()
        ax, ay, az = ax - k * (vx - wind), ay - k * vy, az - k * vz
    turn = [wx + r * sp, wy * cr - wz * sr, r]
    return torch.stack([vx, vy, vz, ax, ay, az, *turn, 20 * (u2 - u4) - wy * wz, 20 * (u3 - u1) + wx * wz, odd - even])


def quadrotor(actual: Parameters, nominal: Parameters, horizon: int = 300, dt: float = 0.02, **options: Any) -> Plant:
    """A figure of eight, with more mass than modelled, drag, wind and ground effect."""
    a, rate = (2 * math.pi * part for part in smooth_move(horizon, dt, 0.0, 6.0))
    x_ref = torch.zeros(horizon + 1, 12, dtype=torch.float64)
    x_ref[:, :3] = torch.stack([1.5 * a.sin(), 0.5 * (2 * a).sin(), 1 - 0.5 * a.cos()], 1)
    x_ref[:, 3:6] = torch.stack([1.5 * a.cos(), (2 * a).cos(), 0.5 * a.sin()], 1) * rate[:, None]
    weights = torch.tensor([100, 100, 100, 1, 1, 1, 0.1, 0.1, 10, 0.01, 0.01, 0.01], dtype=torch.float64)
    cost = TrackingCost(weights, [0.1] * 4, 10 * weights, x_ref, [G / 4] * 4)
    states = "px:m py:m pz:m vx:m/s vy:m/s vz:m/s roll:rad pitch:rad yaw:rad wx:rad/s wy:rad/s wz:rad/s"
    names = signals(states, "u1:N u2:N u3:N u4:N")
    return twins(quadrotor_field, actual, nominal, x_ref[0], horizon, dt, cost, **names, **options)
