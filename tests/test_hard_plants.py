"""Machines outside the benchmarks, each of which tempts the learner into one kind of dear trial."""

import math
from unittest import mock

import numpy as np
import pytest
import torch
from conftest import costs, lagging, learn, loop, move, setup_of

import lgoc
from lgoc.optim.subproblem import Limits
from lgoc.plants.base import Noise
from lgoc.plants.benchmarks import G, twins
from lgoc.simulation import optimum, run_trial, simulate


def birotor(actual, duration, goal, u_max):
    """A planar flier. Its model has a mass of 1, an inertia of 0.1 and no drag."""

    def field(x, u, mass, inertia, drag):
        angle, speed, thrust = x[2], x[3:5], u.sum(0) / mass
        push = torch.stack([-thrust * angle.sin(), thrust * angle.cos() - G]) - drag * speed * (speed**2 + 0.1).sqrt()
        return torch.cat([x[3:], push, (u[:1] - u[1:]) / inertia])

    reference = move(200, 0.02, 0.3, duration, [*goal, 0, 0, 0, 0], [0, 0, 0, *goal, 0])
    cost = lgoc.TrackingCost([50, 50, 0.5, 1, 1, 0.05], [0.05, 0.05], None, reference, [4.9, 4.9])
    nominal = {"mass": 1.0, "inertia": 0.1, "drag": 0.0}
    return twins(field, actual, nominal, [0] * 6, 200, 0.02, cost, u_min=0, u_max=u_max)


def smoothing_and_costs(plant, seed, state):
    """The share of a sensor's noise that is left in the first trial's path, and the costs of two trials."""
    learner = lgoc.Learner(plant.problem, seed=seed)
    truth = run_trial(plant, learner).path
    left = (learner.trials[0].path - truth)[:, state].std() / plant.noise.sensor[state]
    return left, *costs(learn(plant, 1, learner))


def test_noisy_speeds_beside_a_steady_error_are_smoothed_and_do_not_spoil_the_second_trial():
    plant = birotor({"mass": 1.3, "inertia": 0.09, "drag": 0.1}, 2.5, [2, 1], 9)
    plant.noise = Noise(sensor=[3e-4, 2e-4, 1e-4, 0.02, 0.01, 0.01])
    left, first, second = smoothing_and_costs(plant, seed=8, state=3)
    assert left < 0.3 and second < 0.7 * first and second < 1.01 * optimum(plant)


@pytest.mark.parametrize("seed", [0, 1])
def test_a_smooth_error_larger_than_the_noise_does_not_hide_it_from_the_smoother(seed):
    def crane(x, u, rope, friction, gain):
        push = gain * u[0] - friction * x[1]
        return torch.stack([x[1], push, x[3], -(G * x[2].sin() + push * x[2].cos()) / rope])

    cost = lgoc.TrackingCost([30, 1, 60, 1], [0.05], None, move(300, 0.02, 0.5, 2.5, [3, 0, 0, 0], [0, 3, 0, 0]))
    models = {"rope": 1.35, "friction": 0.6, "gain": 0.8}, {"rope": 1.0, "friction": 0.0, "gain": 1.0}
    plant = twins(crane, *models, [0] * 4, 300, 0.02, cost, u_min=-6, u_max=6)
    plant.noise = Noise(sensor=[1e-3, 5e-3, 1e-4, 2e-3])
    left, _, second = smoothing_and_costs(plant, seed, state=1)
    assert left < 0.3 and second < 1.005 * optimum(plant)


@pytest.mark.parametrize("seed", [0, 2])
def test_noisy_levels_that_move_together_do_not_get_steep_slopes_between_them(seed):
    def tanks(x, u, outlet, split, pump):
        drains = outlet * (1962 * x.clamp_min(1e-2)).sqrt()
        return (torch.cat([drains[2:] + split * pump * u, (1 - split) * pump * u.flip(0)]) - drains) / 30

    reference = move(150, 3.0, 30, 120, [4, -2, 0, 0], [0] * 4) + torch.tensor([12, 12, 0, 0])
    cost = lgoc.TrackingCost([1, 1, 0, 0], [0.02, 0.02], None, reference, [3, 3])
    models = {"outlet": 0.08, "split": 0.58, "pump": 3.0}, {"outlet": 0.07, "split": 0.7, "pump": 3.3}
    plant = twins(tanks, *models, [12, 12, 1.5, 1.5], 150, 3.0, cost, u_min=0, u_max=10)
    plant.noise = Noise(sensor=[6e-3, 2e-3, 5e-3, 4e-3])
    assert costs(learn(plant, 2, seed=seed))[1] < 1.15 * optimum(plant)


def test_a_somersault_in_the_first_trial_is_not_kept_as_the_optimum():
    plant = birotor({"mass": 1.25, "inertia": 0.138, "drag": 0.19}, 2.0, [3, 2], 7.5)
    learner = learn(plant, 2)
    assert learner.trials[0].path[:, 2].abs().max() > 2 * math.pi
    assert costs(learner)[1] < 1.05 * optimum(plant)


def test_a_quadrotor_that_its_motors_lag_has_overturned_flies_in_the_next_trial():
    prompt = setup_of("plant=quadrotor").plant
    plant, learner = lagging(prompt, 6.0), lgoc.Learner(prompt.problem)
    outcome = plant.run(learner.ask(), np.random.default_rng(0))
    rows = int((outcome.path[:, 6:8].abs().amax(1) < 1).cumprod(0).sum())  # an interlock watches the tilt
    learner.tell(outcome.readings[:rows], outcome.commands[: rows - 1])
    assert rows < 60 and costs(learn(plant, 1, learner))[1] < 15 * optimum(prompt)


def balancer(length):
    """An upright pole on a cart. Its model takes the length for 0.5."""

    def field(x, u, length, friction):
        push = u[0] - friction * x[1]
        return torch.stack([x[1], push, x[3], (G * x[2].sin() - push * x[2].cos()) / length])

    cost = lgoc.TrackingCost([50, 1, 5, 0.1], [0.01], None, move(250, 0.02, 1.2, 2.0, [1, 0, 0, 0], [0, 1, 0, 0]))
    models = {"length": length, "friction": 0.3}, {"length": 0.5, "friction": 0.0}
    return twins(field, *models, [0] * 4, 250, 0.02, cost, u_min=-12, u_max=12)


@pytest.mark.parametrize("noise", [0.0, 1e-3])
def test_a_loop_that_rings_is_neither_taken_for_noise_nor_kept(noise):
    plant = balancer(0.15)
    plant.noise = Noise(sensor=noise)
    learner, best = learn(plant, 2), optimum(plant)
    assert costs(learner)[0] > 30 * best and costs(learner)[1] < 1.03 * best
    assert learner.memory.identifier.smoother.noise.sqrt().max() < 0.01  # the rate rings by 0.7


def test_hum_that_alternates_with_the_samples_is_not_taken_for_ringing():
    def hum(rng, rows, columns):
        return (-1.0) ** torch.arange(rows)[:, None] + 0.02 * torch.from_numpy(rng.standard_normal((rows, columns)))

    plant = balancer(0.45)
    plant.noise = Noise(sensor=[1e-3, 3e-3, 1e-3, 1e-2])
    with mock.patch("lgoc.plants.base.normal", hum):
        assert costs(learn(plant, 2))[1] < 1.03 * optimum(plant)


def test_a_trial_that_strays_far_is_whole_without_its_last_state():
    plant = balancer(1.3)
    learners = [lgoc.Learner(plant.problem, model="nominal") for _ in range(2)]
    for learner, rows in zip(learners, (251, 250), strict=True):
        outcome = plant.run(learner.ask(), np.random.default_rng(0))
        learner.tell(outcome.readings[:rows], outcome.commands)
    assert 1e5 < costs(learners[0])[0] == pytest.approx(costs(learners[1])[0], rel=0.01)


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


@pytest.mark.parametrize("load", [1.3, 1.45])
def test_sharp_friction_on_coupled_joints_is_not_learned_as_a_bend_in_the_inputs(load):
    def scara(x, u, load, friction):
        (_, elbow, w1, w2), m22 = x, 0.2 * load
        coriolis = m22 * elbow.sin() * torch.stack([(2 * w1 + w2) * w2, -(w1**2)])
        f1, f2 = u + coriolis - friction * (0.2 * x[2:] + (x[2:] / 0.08).tanh())
        m11, m12 = 0.8 + m22 * (1 + 2 * elbow.cos()), m22 * (1 + elbow.cos())
        return torch.cat([x[2:], torch.stack([m22 * f1 - m12 * f2, m11 * f2 - m12 * f1]) / (m11 * m22 - m12**2)])

    cost = lgoc.TrackingCost([200, 200, 1, 1], [3e-3, 3e-3], None, loop(200, 0.01, 0.2, 1.6, 0.4, 0.3))
    plant = twins(scara, {"load": load, "friction": 0.8}, {"load": 1.0, "friction": 0.0}, [0] * 4, 200, 0.01, cost)
    first, second = costs(learn(plant, 2))
    assert second < min(first, 1.04 * optimum(plant))


def test_gains_for_the_slopes_inside_a_backlash_do_not_make_the_drive_run_away():
    def field(x, u, stiffness, play, load):
        twist = x[0] - x[1]
        torque = stiffness * (twist - twist.clamp(-play, play)) + 0.02 * (x[2] - x[3])
        return torch.stack([x[2], x[3], (u[0] - torque) / 0.01, (torque - 0.01 * x[3]) / load])

    reference = move(400, 2e-3, 0.05, 0.4, [0, 1, 0, 0], [0, 0, 0, 1])
    cost = lgoc.TrackingCost([0, 1e3, 0, 0.1], [1e-2], None, reference)
    models = {"stiffness": 24.5, "play": 0.009, "load": 0.0255}, {"stiffness": 30.0, "play": 0.0, "load": 0.02}
    first, *later = costs(learn(twins(field, *models, [0] * 4, 400, 2e-3, cost, u_min=-3, u_max=3), 5))
    assert max(later) < 2 * first and min(later) < 0.1 * first


def test_the_spike_that_a_step_calls_for_is_not_priced_as_chatter():
    def field(x, u, valve, gain):
        return (gain * u - valve * x.clamp_min(1e-3).sqrt()) / 9

    reference = 12.0 + 3 * (torch.arange(151) >= 20)[:, None]
    models = {"valve": 1.1, "gain": 0.85}, {"valve": 1.0, "gain": 1.0}
    plant = twins(field, *models, [12], 150, 5.0, lgoc.TrackingCost([1], [0.005], None, reference, [4.5]))
    learner = learn(plant, 4)
    assert costs(learner)[-1] < 1.0002 * optimum(plant) and learner.stop_reason


def test_steps_stay_finite_where_bounded_inputs_cannot_hold_the_linearised_plant():
    def field(x, u, spread, recovery):
        infections = spread * (1 - u[0]) * x[0] * x[1]
        return torch.stack([-infections, infections - recovery * x[1]])

    models = {"spread": 0.36, "recovery": 0.09}, {"spread": 0.3, "recovery": 0.1}
    cost, limits = lgoc.TrackingCost([0, 10], [1], [0, 100]), {"u_min": 0, "u_max": 0.8, "x_max": [2, 0.08]}
    plant = twins(field, *models, [0.99, 0.01], 150, 1.0, cost, delay=1, **limits)
    plant.noise, gaps = Noise(sensor=[2e-3, 3e-4]), []
    step = Limits.step
    with mock.patch.object(Limits, "step", lambda *args: gaps.append((found := step(*args)).gap) or found):
        learn(plant, 3)
    assert len(gaps) > 20 and all(map(math.isfinite, gaps))


def test_the_gap_is_not_measured_against_an_optimum_stuck_in_a_dead_zone(tmp_path):
    def field(x, u, dead):
        return u - u.clamp(-dead, dead) - x

    plant = twins(field, {"dead": 0.5}, {"dead": 0.0}, [0], 40, 0.1, lgoc.TrackingCost([10], [0.01], None, [1.0]))
    learner = lgoc.Learner(plant.problem)
    summary = simulate(plant, learner, tmp_path, 3, False, {})
    assert optimum(plant) > 5 * summary["best_cost"]
    assert 0 <= summary["gap"] < 0.01 < learner.history[0]["gap"]
