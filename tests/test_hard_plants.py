"""Machines outside the benchmarks, each of which tempts the learner into one kind of dear trial."""

import math

import torch
from conftest import costs, learn, setup_of

import lgoc
from lgoc.plants.base import Noise
from lgoc.plants.benchmarks import G, smooth_move, twins
from lgoc.simulation import optimum, run_trial


def move(horizon, dt, start, duration, positions, speeds):
    """A reference whose columns are multiples of a smooth move and of its rate."""
    s, rate = smooth_move(horizon, dt, start, duration)
    return s[:, None] * torch.tensor(positions) + rate[:, None] * torch.tensor(speeds)


def test_a_somersault_in_the_first_trial_is_not_kept_as_the_optimum():
    def field(x, u, mass, inertia, drag):
        angle, speed, thrust = x[2], x[3:5], u.sum(0) / mass
        push = torch.stack([-thrust * angle.sin(), thrust * angle.cos() - G]) - drag * speed * (speed**2 + 0.1).sqrt()
        return torch.cat([x[3:], push, (u[:1] - u[1:]) / inertia])

    reference = move(200, 0.02, 0.3, 2.0, [3, 2, 0, 0, 0, 0], [0, 0, 0, 3, 2, 0])
    cost = lgoc.TrackingCost([50, 50, 0.5, 1, 1, 0.05], [0.05, 0.05], None, reference, [4.9, 4.9])
    models = {"mass": 1.25, "inertia": 0.138, "drag": 0.19}, {"mass": 1.0, "inertia": 0.1, "drag": 0.0}
    plant = twins(field, *models, [0] * 6, 200, 0.02, cost, u_min=0, u_max=7.5)
    learner = learn(plant, 2)
    assert learner.trials[0].path[:, 2].abs().max() > 2 * math.pi
    assert costs(learner)[1] < 1.05 * optimum(plant)


def test_noise_on_a_signal_that_hardly_moves_is_not_learned_as_dynamics():
    def field(x, u, force, resistance, offset):
        gap, speed, current = x
        return torch.stack([speed, G - force * (current / (gap + offset)) ** 2, (u[0] - resistance * current) / 0.4])

    reference = move(500, 1e-3, 0.05, 0.25, [-0.005, 0, -0.495], [0, -0.005, 0]) + torch.tensor([0.012, 0, 1.387])
    cost = lgoc.TrackingCost([1e6, 10, 0], [1e-4], None, reference, 10 * reference[:-1, 2:])
    actual = {"force": 8.64e-4, "resistance": 11.36, "offset": 2.45e-3}
    nominal = {"force": 1e-3, "resistance": 10.0, "offset": 2e-3}
    plant = twins(field, actual, nominal, reference[0], 500, 1e-3, cost, u_min=0, u_max=40, delay=1)
    plant.noise = Noise(sensor=[1e-5, 1e-3, 3e-3])
    learner = learn(plant, 1, seed=1)
    z, t = learner.trials[0].path[:-1], plant.problem.steps
    error = learner.model.linearise(z, t)[1] - plant.dynamics.linearise(z, t)[1]
    assert error[:, 1, 1].abs().max() < 0.05  # a model that took noise for damping would be near one
    assert costs(learn(plant, 1, learner))[1] < 0.05 * costs(learner)[0]


def test_gains_for_a_state_bound_do_not_saturate_the_first_trial_into_a_runaway():
    def field(x, u, roll, tilt, lag):
        position, speed, angle, rate = x
        return torch.stack([speed, roll * (position * rate**2 - G * (angle + tilt).sin()), rate, (u[0] - rate) / lag])

    cost = lgoc.TrackingCost([100, 1, 1, 0.01], [0.1], None, [0.3, 0, 0, 0])
    models = {"roll": 0.63, "tilt": 0.016, "lag": 0.09}, {"roll": 5 / 7, "tilt": 0.0, "lag": 0.05}
    bounds = {"x_min": [-math.inf, -math.inf, -0.2, -math.inf], "x_max": [0.32, math.inf, 0.2, math.inf]}
    plant = twins(field, *models, [-0.3, 0, 0, 0], 150, 0.02, cost, u_min=-1.5, u_max=1.5, **bounds)
    path = run_trial(plant, lgoc.Learner(plant.problem)).path
    assert path[:, 0].max() < 0.45 and abs(path[-1, 0] - 0.3) < 0.05


def test_an_arm_that_falls_behind_a_saturated_plan_is_not_shaken():
    setup = setup_of("plant=arm_delayed")
    first, *later = costs(learn(setup.plant, 3, **setup.options))
    assert max(later) < 0.4 * first
