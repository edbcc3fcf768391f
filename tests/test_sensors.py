"""Noise, glitches, missing sensors and delays."""

import math

import numpy as np
import pytest
import torch
from conftest import costs, learn, setup_of, small_plant
from hypothesis import given
from hypothesis import strategies as st

import lgoc
from lgoc.model.glitches import mend
from lgoc.model.hidden import defining
from lgoc.numerics.arrays import normal, zeros
from lgoc.plants import Noise, Plant
from lgoc.simulation import optimum

WAVE = (torch.arange(101.0).double()[:, None] / 15).sin()


@pytest.mark.parametrize(
    "noise",
    [
        Noise(sensor=[2e-3, 2e-2]),
        Noise(sensor=[2e-3, 2e-2], outliers=0.02),
        Noise(quantum=[0.004, 0.04]),
        Noise(sensor=[2e-3, 2e-2], process=[0, 5e-3], start=0.005),
    ],
)
def test_imperfect_sensors(noise):
    plant = small_plant(horizon=150)
    plant.noise = noise
    learner = learn(plant, 5, feedback=not noise.outliers)
    assert min(costs(learner)[2:]) < 1.02 * optimum(plant)
    assert learner.history[-1]["cost"] == pytest.approx(learner.history[-1]["true_cost"], rel=0.02)
    if noise.sensor:
        assert learner.memory.identifier.smoother.noise.sqrt().tolist() == pytest.approx(noise.sensor, rel=0.3)


@pytest.mark.parametrize("seed", [0, 1])
def test_learning_stops_once_only_noise_is_left(seed):
    plant = small_plant(horizon=150)
    plant.noise, learner = Noise(sensor=[4e-3, 4e-2]), lgoc.Learner(plant.problem, seed=seed)
    while not learner.stop_reason:
        learn(plant, 1, learner)
    assert len(learner.trials) <= 6 and learner.stop_reason.startswith("converged")
    assert costs(learner)[-1] < 1.003 * optimum(plant)


def test_noise_in_a_short_log_is_not_learned_as_dynamics():
    plant = small_plant()
    plant.noise = Noise(sensor=[1e-2, 5e-2])
    learner = learn(plant, 4, seed=2)
    assert learner.memory.identifier.smoother.noise.sqrt().tolist() == pytest.approx([1e-2, 5e-2], rel=0.2)
    assert costs(learner)[-1] < 1.01 * optimum(plant)


@pytest.mark.parametrize("plant", [small_plant, lambda: setup_of("plant=cartpole").plant])
def test_clean_readings_are_taken_as_they_are(plant):
    learner = learn(plant(), 2)
    assert all(trial.path[:, :-1].equal(trial.readings) for trial in learner.trials)


@pytest.mark.parametrize("delay", [0, 2])
def test_gains_use_measured_states_only(delay):
    plant = small_plant(measured=[0], delay=delay, horizon=80)
    learner = learn(plant, 6)
    assert not learner.ask().gains[..., 1].any() and learner.ask().gains[..., 0].any()
    assert min(costs(learner)) < 1.05 * optimum(plant)


@given(st.integers(0, 100), st.integers(1, 5), st.sampled_from([-40.0, 3.0, 9999.0]), st.integers(-6, 6))
def test_a_glitch_is_mended_anywhere_and_in_any_unit(row, length, height, exponent):
    unit = 10.0**exponent
    clean = unit * (WAVE + 1e-3 * normal(np.random.default_rng(row), 101, 1))
    readings = clean.clone()
    readings[row : row + length] += unit * height
    mended = mend(readings, zeros(100, 1), lambda: zeros(100, 1))
    assert (mended - clean).abs().max() < 0.1 * unit
    assert (mended != readings).sum() == len(readings[row : row + length])


@pytest.mark.parametrize("rows", [slice(-1, None), slice(-2, None), slice(-2, -1), slice(0, 2)])
def test_a_glitch_at_either_end_of_a_clean_log_is_mended_where_the_input_bends(rows):
    plant = setup_of("plant=arm").plant
    learner = lgoc.Learner(plant.problem, model="nominal")
    outcome = plant.run(learner.ask(), np.random.default_rng(0))
    readings = outcome.readings.clone()
    readings[rows, 2] = -999.0
    learner.tell(readings, outcome.commands)
    assert learner.history[0]["cost"] == pytest.approx(float(plant.problem.objective.value(outcome.path)), rel=1e-3)


def test_a_spike_that_the_input_or_the_model_explains_is_kept():
    readings, kick, expected = 0.01 * WAVE, zeros(100, 1), zeros(100, 1)
    readings[41] += 0.5
    kick[40], kick[41] = 0.5, -0.5
    assert not mend(readings, expected, lambda: expected).equal(readings)
    assert mend(readings, kick, lambda: kick).equal(readings)
    step = 0.01 * WAVE + (torch.arange(101) > 40)[:, None]
    assert mend(step, expected, lambda: expected).equal(step)


def test_a_dropout_in_a_clean_log_does_not_spoil_the_next_plan():
    plant, plans = small_plant(horizon=100), []
    for dropout in (False, True):
        learner = lgoc.Learner(plant.problem)
        outcome = plant.run(learner.ask(), np.random.default_rng(0))
        if dropout:
            outcome.readings[60:63, 0] = -999.0
        learner.tell(outcome.readings, outcome.commands)
        assert learner.trials[0].readings.equal(outcome.readings)
        plans.append(plant.run(learner.ask(), np.random.default_rng(0)).path)
    clean, spoiled = (float(plant.problem.objective.value(path)) for path in plans)
    assert spoiled == pytest.approx(clean, rel=0.01)


@pytest.mark.parametrize(
    ("unmeasured", "exact"),
    [([False, True], [True, False]), ([True, False], [True, False]), ([False] * 2, [False] * 2)],
)
def test_a_position_without_a_sensor_or_a_rate_sensor_stays_the_integral_of_its_rate(unmeasured, exact):
    z, nominal = normal(np.random.default_rng(0), 40, 3), small_plant().problem.nominal
    assert defining(nominal, z, torch.arange(40), torch.tensor(unmeasured)).tolist() == exact


def servo(**options):
    def field(x, u, wrong):
        return torch.stack([x[1], (u[0] - wrong * (0.8 * x[0].sin() + 0.1 * (x[1] / 0.3).tanh())) / 0.05])

    model, truth = (lgoc.discretize(lambda x, u, wrong=wrong: field(x, u, wrong), 0.01) for wrong in (0, 1))
    angle = (1 - (torch.arange(201.0) / 140).clamp(max=1).mul(math.pi).cos()) * math.pi / 4
    cost = lgoc.TrackingCost([100, 0.1], [0.1], x_ref=torch.stack([angle, 0 * angle], 1))
    return Plant(lgoc.Problem(model, [0, 0], 200, 0.01, cost, u_min=-2, u_max=2, **options), truth)


def test_a_servo_with_only_an_encoder_and_a_delay_converges():
    plant = servo(measured=[0], delay=2)
    plant.noise = Noise(quantum=2 * math.pi / 4096)
    learner = learn(plant, 6)
    assert min(costs(learner)) < 1.05 * optimum(plant) and max(costs(learner)) <= 1.5 * costs(learner)[0]


def test_gains_under_a_delay_do_not_fire_in_bursts():
    plant = servo(delay=4)
    plant.noise = Noise(sensor=[5e-4, 1e-2])
    gains = learn(plant, 2).ask().gains[20:-20, 0]
    assert (gains.diff(dim=0).abs().mean(0) < 0.1 * gains.abs().mean(0)).all()
