"""A user's own plant: a servo lifts an arm by a quarter turn."""

import math

import torch

import lgoc
from lgoc.plants import Plant


def plant(inertia, load, friction, horizon=200, dt=0.01, **options):
    def model(x, u):  # what we know: a bare inertia
        return torch.stack([x[1], u[0] / inertia])

    def machine(x, u):  # needed only to simulate; a real rig has no such function
        return torch.stack([x[1], (u[0] - load * x[0].sin() - friction * (x[1] / 0.3).tanh()) / (1.3 * inertia)])

    phase = (torch.arange(horizon + 1) / (0.7 * horizon)).clamp(max=1) * math.pi
    reference = torch.stack([math.pi / 4 * (1 - phase.cos()), 0 * phase], 1)
    problem = lgoc.Problem(
        lgoc.discretize(model, dt),
        x0=[0, 0],
        horizon=horizon,
        dt=dt,
        cost=lgoc.TrackingCost(Q=[100, 0.1], R=[0.1], x_ref=reference),
        state_names=["angle", "rate"],
        input_names=["torque"],
        units={"angle": "rad", "rate": "rad/s", "torque": "Nm"},
        **options,  # bounds, delay and sensors from the config
    )
    return Plant(problem, truth=lgoc.discretize(machine, dt))
