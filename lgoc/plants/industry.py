"""Machines from other fields, in their own units. They test whether the defaults carry over."""

import math
from typing import Any

import torch
from torch import Tensor

from lgoc.costs import TrackingCost
from lgoc.plants.base import Plant
from lgoc.plants.benchmarks import G, Parameters, signals, smooth_move, twins


def reactor_field(x: Tensor, u: Tensor, speed: float, activation: float, cooling: float) -> Tensor:
    concentration, temperature = x
    reaction = speed / 60 * (activation * (1 / 350 - 1 / temperature)).exp() * concentration
    heating = (350 - temperature) / 60 + 0.209 * reaction + cooling / 60 * (u[0] - temperature)
    return torch.stack([(1000 - concentration) / 60 - reaction, heating])


def reactor(actual: Parameters, nominal: Parameters, horizon: int, dt: float, **options: Any) -> Plant:
    """A cooled tank with an exothermic reaction goes from its cool operating point to an unstable, productive one."""
    s = smooth_move(horizon, dt, 30.0, 240.0)[0]
    cost = TrackingCost([1e-4, 1e-2], [1e-3], [1e-3, 1e-1], torch.stack([877 - 377 * s, 324.5 + 25.5 * s], 1), [300])
    names = signals("concentration:mol/m³ temperature:K", "coolant:K")
    return twins(reactor_field, actual, nominal, [877, 324.5], horizon, dt, cost, **names, **options)


def stage_field(x: Tensor, u: Tensor, mass: float, cogging: float, friction: float, cable: float) -> Tensor:
    position, speed = x
    ripple = cogging * (2 * math.pi * position / 0.004).sin()
    force = 40 * u[0] * (1 - 0.02 * ripple) - ripple - friction * (speed / 0.02).tanh() - cable * position
    return torch.stack([speed, force / mass])


def stage(actual: Parameters, nominal: Parameters, horizon: int, dt: float, **options: Any) -> Plant:
    """A linear motor moves 10 mm in 0.1 s, against cogging, friction and a cable."""
    s, rate = smooth_move(horizon, dt, 0.02, 0.1)
    cost = TrackingCost([1e10, 1e3], [0.1], None, 0.01 * torch.stack([s, rate], 1))
    names = signals("position:m speed:m/s", "current:A")
    return twins(stage_field, actual, nominal, [0, 0], horizon, dt, cost, **names, **options)


def car_field(x: Tensor, u: Tensor, mass: float, front: float, rear: float, grip: float) -> Tensor:
    (_, heading, sideways, turn), speed = x, 25.0
    slips = u[0] - ((sideways + 1.2 * turn) / speed).atan(), -((sideways - 1.5 * turn) / speed).atan()
    limit = grip * mass * G / 2
    ahead, behind = (limit * (k * slip / limit).tanh() for k, slip in zip((front, rear), slips, strict=True))
    drift = speed * heading.sin() + sideways * heading.cos()
    return torch.stack(
        [drift, turn, (ahead + behind) / mass - speed * turn, (1.2 * ahead - 1.5 * behind) / (1.7 * mass)]
    )


def car(actual: Parameters, nominal: Parameters, horizon: int, dt: float, **options: Any) -> Plant:
    """A double lane change at 90 km/h, near the grip of tyres that the model takes as almost linear."""
    x_ref = torch.zeros(horizon + 1, 4, dtype=torch.float64)
    x_ref[:, 0] = 3.5 * (smooth_move(horizon, dt, 0.5, 1.8)[0] - smooth_move(horizon, dt, 2.8, 1.8)[0])
    cost = TrackingCost([10, 1, 0.1, 0.1], [20], [100, 100, 1, 1], x_ref)
    names = signals("offset:m heading:rad sideways:m/s turn:rad/s", "steering:rad")
    return twins(car_field, actual, nominal, [0] * 4, horizon, dt, cost, **names, **options)


def chain_field(x: Tensor, u: Tensor, stiffness: float, hardening: float, damping: float) -> Tensor:
    position, speed = x.chunk(2)
    stretch = torch.nn.functional.pad(position, (1, 1)).diff()
    force = (stiffness * stretch + hardening * stretch**3).diff() - damping * speed
    pushed = torch.arange(len(position)) % 3 != 1
    return torch.cat([speed, force + pushed * u[(pushed.cumsum(0) - 1)]])


def chain(actual: Parameters, nominal: Parameters, masses: int, horizon: int, dt: float, **options: Any) -> Plant:
    """Masses on hardening springs follow a travelling wave; two of every three have a motor."""
    s, _ = smooth_move(horizon, dt, 0.0, 2.0)
    phase = 2 * dt * torch.arange(horizon + 1.0).double()[:, None] - 0.6 * torch.arange(masses)
    x_ref = torch.cat([0.8 * s[:, None] * phase.sin(), 1.6 * s[:, None] * phase.cos()], 1)
    cost = TrackingCost([10] * masses + [0.1] * masses, [0.01] * (masses - (masses + 1) // 3), None, x_ref)
    return twins(chain_field, actual, nominal, [0] * 2 * masses, horizon, dt, cost, **options)
