"""Actuators that follow their commands late, and errors that only resemble that."""

import numpy as np
import pytest
import torch
from conftest import costs, delaying, lagging, learn, loop, move, setup_of, small_plant
from hypothesis import given
from hypothesis import strategies as st

import lgoc
from lgoc.experiment import Experiment
from lgoc.model.innovations import RIDGE, SPECTRA, misfit
from lgoc.model.lag import Lag, find_lag
from lgoc.numerics.arrays import normal, rms, zeros
from lgoc.plants import Noise
from lgoc.plants.benchmarks import G, arm_field, twins
from lgoc.runs.diagnostics import prediction_errors
from lgoc.simulation import optimum


def dense_misfit(signals, residual, order, time, variance):
    """The Gaussian negative log likelihood per row, at the best overall scale."""
    signals, residual = (np.diff(rows - rows.mean(0), order, axis=0) for rows in (signals, residual))
    n, noise = len(residual), np.diff(np.eye(len(residual) + order + 1), order + 1, axis=0)
    covariance = np.eye(n) + time ** (2 * order + 2) * noise @ noise.T
    signals = signals / np.sqrt((signals * np.linalg.solve(covariance, signals)).sum(0))
    covariance += variance * signals @ signals.T
    return (np.log(residual @ np.linalg.solve(covariance, residual) / n) + np.linalg.slogdet(covariance)[1] / n) / 2


@given(seed=st.integers(0, 999), noise=st.sampled_from([0.0, 0.3, 30.0]), rows=st.integers(20, 60))
def test_the_misfit_is_a_dense_gaussian_likelihood_in_any_units(seed, noise, rows):
    rng = np.random.default_rng(seed)
    signals = normal(rng, rows, 3).cumsum(0)
    drift = normal(rng, rows).cumsum(0).cumsum(0) / 10
    residual = signals @ normal(rng, 3) + drift + noise * normal(rng, rows + 1).diff()
    plain, corrected = (
        min(dense_misfit(signals.numpy(), residual.numpy(), k, t, variance) for k in SPECTRA for t in SPECTRA[k])
        for variance in (0.0, 1 / RIDGE)
    )
    log = torch.cat([signals * 10 ** (3 * normal(rng, 3)), residual[:, None]], 1)
    assert misfit([log], zeros(1))[:2] == pytest.approx((min(corrected, plain), plain), abs=1e-6)


def found_lag(learner, known=0.0, delay=0):
    nu = learner.problem.nu
    lag = find_lag(learner.problem, learner.trials, Lag((known,) * nu, (0.0,) * nu))
    assert lag.delay == delay
    return list(lag.times)


@pytest.mark.parametrize(
    ("overrides", "samples"),
    [
        ("plant=arm", (0.0, 0.0)),
        ("plant=arm", (2.0, 5.0)),
        ("plant=arm", (4.0, 1.5)),
        ("plant=pendulum plant.horizon=500 plant.dt=0.02", (5.0,)),
        ("plant=chain", (0.0,) * 8),  # so many time constants can explain much by chance
    ],
)
def test_each_actuator_gets_its_own_time_constant(overrides, samples):
    learner = learn(lagging(setup_of(*overrides.split()).plant, samples), 1, model="nominal")
    assert found_lag(learner) == pytest.approx(samples, rel=1 / 3)


@pytest.mark.parametrize(("name", "samples", "rows"), [("quadrotor", (6.0,) * 4, 56), ("chain", (0.0,) * 8, 120)])
def test_a_log_that_broke_off_early_shows_a_lag_only_if_there_is_one(name, samples, rows):
    plant = lagging(setup_of(f"plant={name}").plant, samples)
    learner = lgoc.Learner(plant.problem, model="nominal")
    outcome = plant.run(learner.ask(), np.random.default_rng(0))
    learner.tell(outcome.readings[:rows], outcome.commands[: rows - 1])
    assert found_lag(learner) == pytest.approx(samples, rel=0.1)


@pytest.mark.parametrize(("name", "samples"), [("arm", (2.0, 2.0)), ("stage", (6.0,)), ("stage", (0.0,))])
def test_noise_that_passes_through_the_feedback_neither_hides_a_lag_nor_feigns_one(name, samples):
    plant = setup_of(f"plant={name}").plant
    plant = lagging(plant, samples) if any(samples) else plant
    learner = lgoc.Learner(plant.problem, model="nominal")
    plant.noise = Noise(sensor=0.01 * learner.ask().states.std(0))
    assert found_lag(learn(plant, 1, learner)) == pytest.approx(samples, rel=1 / 3)


def test_a_noisy_rate_beside_an_exact_position_is_no_lag():
    plant = setup_of("plant=stage", "plant.noise.sensor=[0,2e-4]").plant
    assert found_lag(learn(plant, 1, model="nominal")) == [0.0]


def test_a_smooth_error_is_no_lag_although_one_would_help_to_fit_it():
    assert found_lag(learn(small_plant(), 1, model="nominal")) == [0.0]


def looping_arm(payload):
    """An arm whose joints reverse several times, against friction that its model lacks."""
    cost = lgoc.TrackingCost([100, 100, 1, 1], [2e-3, 2e-3], None, loop(300, 0.01, 0.0, 3.0, 0.8, 0.7))
    models = {"payload": payload, "viscous": 0.3, "coulomb": 0.5}, {"payload": 1.0, "viscous": 0.0, "coulomb": 0.0}
    return twins(arm_field, *models, [0] * 4, 300, 0.01, cost, u_min=[-25, -12], u_max=[25, 12])


@pytest.mark.parametrize("payload", [0.75, 0.8])
def test_the_feedbacks_late_answer_to_friction_is_no_lag(payload):
    learner = learn(looping_arm(payload), 1, model="nominal")
    assert found_lag(learner) == [0.0, 0.0]


def test_friction_does_not_hide_a_lag_of_several_samples():
    def gantry(x, u, load, rope, friction):
        _, speed, angle, rate = x
        force = u[0] - friction * (speed + (speed / 0.08).tanh())
        push = (force + load * angle.sin() * (rope * rate**2 + G * angle.cos())) / (4 + load * angle.sin() ** 2)
        return torch.stack([speed, push, rate, -(G * angle.sin() + push * angle.cos()) / rope])

    cost = lgoc.TrackingCost([50, 1, 30, 0.3], [2e-3], None, move(250, 0.02, 0.5, 2.0, [2, 0, 0, 0], [0, 2, 0, 0]))
    models = {"load": 2.6, "rope": 0.7, "friction": 3.0}, {"load": 2.0, "rope": 0.6, "friction": 0.0}
    plant = lagging(twins(gantry, *models, [0] * 4, 250, 0.02, cost), [3.0])
    assert found_lag(learn(plant, 1, model="nominal")) == pytest.approx([3.0], rel=1 / 3)


@pytest.mark.parametrize(("samples", "noise"), [(5.0, 1e-3), (0.0, 1e-3), (0.0, 0.0)])
def test_a_known_lag_stays_only_while_the_trials_bear_it_out(samples, noise):
    plant = lagging(setup_of("plant=arm").plant, samples)
    plant.noise = Noise(sensor=[noise, noise, 3 * noise, 3 * noise])
    assert found_lag(learn(plant, 2, model="nominal"), known=5.0) == [samples] * 2


def test_a_magnet_with_lag_and_noise_holds_its_ball_after_dropping_it_once():
    def field(x, u, force, resistance):
        gap, speed, current = x
        return torch.stack([speed, G - force * (current / (gap + 2e-3)) ** 2, (u[0] - resistance * current) / 0.4])

    reference = move(500, 1e-3, 0.05, 0.25, [-0.005, 0, -0.495], [0, -0.005, 0]) + torch.tensor([0.012, 0, 1.387])
    cost = lgoc.TrackingCost([1e6, 10, 0], [1e-4], None, reference, 10 * reference[:-1, 2:])
    models = {"force": 9e-4, "resistance": 11.0}, {"force": 1e-3, "resistance": 10.0}
    prompt = twins(field, *models, reference[0], 500, 1e-3, cost, u_min=0, u_max=40)
    plant, learner = lagging(prompt, 20.0), lgoc.Learner(prompt.problem)
    plant.noise = Noise(sensor=[2e-6, 1e-5, 2e-4])
    outcome = plant.run(learner.ask(), np.random.default_rng(0))
    rows = int(((outcome.path[:, 0] - reference[:, 0]).abs() < 0.005).cumprod(0).sum())
    learner.tell(outcome.readings[:rows], outcome.commands[: rows - 1])
    assert rows < 200 and costs(learn(plant, 1, learner))[1] < 1.5 * optimum(plant)


@pytest.mark.parametrize(("stated", "samples", "delay", "noise"), [(0, 0, 1, 0.0), (0, 3.0, 2, 0.0), (2, 0, 3, 3e-3)])
def test_a_delay_is_told_from_a_lag_and_adds_to_the_stated_one(stated, samples, delay, noise):
    plant = setup_of("plant=arm", f"plant.delay={stated}").plant
    plant = delaying(lagging(plant, samples) if samples else plant, delay)
    plant.noise = Noise(sensor=noise)
    assert found_lag(learn(plant, 1, model="nominal"), delay=delay) == pytest.approx([samples] * 2, rel=1 / 3)


def test_an_unstated_delay_spoils_only_the_first_trial():
    cost = lgoc.TrackingCost([10, 0.1], [0.002], x_ref=[1, 0], u_ref=[3.0])
    plant = delaying(small_plant(cost=cost, horizon=60, u_min=-15, u_max=15), 2)
    learner = learn(plant, 3)
    assert learner.memory.identifier.lag == Lag((0.0,), (3.0,), 2)
    assert costs(learner)[1] < 1.01 * optimum(plant) < costs(learner)[0] / 1.1
    assert torch.allclose(learner.trials[-1].readings, learner.trials[-1].plan.states, atol=0.03)
    log = learner.trials[-1].readings, learner.trials[-1].commands
    missed = torch.vmap(plant.problem.dynamics)(log[0][:-1], log[1]) - log[0][1:]  # as the user stated it
    assert torch.allclose(prediction_errors(learner.memory.identifier, [Experiment(*log)], 1)[0, 1], rms(missed))
    learner.add_data([[0, 0], [0, 0]], [0])  # shorter than a delay that the user never stated
    assert learner.ask().inputs.isfinite().all()
