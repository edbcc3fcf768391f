"""Against reference values that were computed independently, with CasADi and IPOPT."""

import math
from itertools import accumulate

import numpy as np
import pytest
import torch
from conftest import costs, learn, setup_of

import lgoc
from lgoc.plants import Plant
from lgoc.simulation import optimum, run_trial

OPTIMA = {
    "pendulum": 717.41949875,
    "pendulum_input_bound": 778.363347,
    "pendulum_state_bound": 765.859496,
    "cartpole": 262.457299,
    "cartpole_state_bound": 276.508468,
    "arm": 98.057228,
    "arm_state_bound": 331.490604,
    "arm_disturbed": 127.276161,
    "arm_lagged": 98.661021,
    "arm_delayed": 98.057526,
    "quadrotor": 66.645866,
}
STEPS = {
    "oracle": {0: 13830.820572, 1: 13585.274135, 10: 11621.960158, 100: 3383.282799, 500: 941.479288, 1000: 804.336250},
    "nominal": {0: 13830.820572, 1: 13565.232428, 10: 11431.435795, 100: 2676.009513, 500: 1280.735521},
}


@pytest.mark.parametrize("name", OPTIMA)
def test_the_oracle_reaches_the_optimum(name):
    assert optimum(setup_of(f"plant={name}").plant) == pytest.approx(OPTIMA[name], rel=1e-6)


@pytest.mark.parametrize("model", STEPS)
def test_gradient_steps_reproduce_the_reference(model):
    setup = setup_of("experiment=paper", f"model={model}")
    history = costs(learn(setup.plant, max(STEPS[model]) + 1, **setup.options))
    assert {k: history[k] for k in STEPS[model]} == pytest.approx(STEPS[model], rel=1e-6)


def test_algorithm_2_follows_algorithm_1_in_bounded_memory():
    setup = setup_of("experiment=paper", "seed=3")
    learner = learn(setup.plant, 1001, **setup.options)
    assert [costs(learner)[k] for k in (100, 500, 1000)] == pytest.approx([3383.28, 941.48, 804.34], rel=0.02)
    assert learner.model.gp.count == 1001 * 10_000 and learner.model.gp.used.sum() < 40 and len(learner.trials) < 10


@pytest.mark.parametrize(
    ("name", "gap", "experiments"),
    [
        ("pendulum", 1e-3, 4),
        ("pendulum_input_bound", 1e-3, 4),
        ("quadrotor", 1e-3, 4),
        ("arm", 1e-3, 5),
        ("arm_disturbed", 0.01, 10),
        ("arm_lagged", 0.01, 10),
        ("arm_delayed", 0.02, 8),
        ("pendulum_noisy", 5e-3, 6),
        ("pendulum_encoder", 5e-3, 6),
        ("reactor", 0.01, 6),
        ("stage", 0.01, 6),
        ("car", 0.01, 6),
    ],
)
def test_defaults_reach_the_optimum_safely(name, gap, experiments):
    setup = setup_of(f"plant={name}")
    learner, target = lgoc.Learner(setup.plant.problem, **setup.options), (1 + gap) * optimum(setup.plant)
    while len(learner.history) < experiments and min(costs(learner), default=math.inf) > target:
        run_trial(setup.plant, learner)
    assert min(costs(learner)) <= target and max(costs(learner)) <= 1.5 * costs(learner)[0]


@pytest.mark.parametrize("name", ["pendulum_state_bound", "arm_state_bound"])
def test_state_bounds_are_kept_while_learning(name):
    learner = learn(setup_of(f"plant={name}").plant, 6)
    assert max(row["violation"] for row in learner.history[2:]) <= 0.01
    assert learner.best_trial.violation <= 1e-3 and learner.best_trial.cost == pytest.approx(OPTIMA[name], rel=0.02)


def upright(path):
    return path[40:, 0].abs().max() < 0.1 and (path[40:, 2] - math.pi).abs().max() < math.radians(10)


def test_the_cartpole_swings_up_by_the_third_experiment():
    trial = learn(setup_of("plant=cartpole").plant, 3).trials[-1]
    assert upright(trial.path) and trial.cost < 1.05 * OPTIMA["cartpole"]


def test_a_cartpole_without_a_model_mostly_swings_up_by_the_fourth_experiment():
    """A few seeds in a hundred take longer; the benchmarks give the rate."""
    plant = setup_of("plant=cartpole_model_free").plant
    learners = [lgoc.Learner(plant.problem, seed=seed) for seed in range(4)]
    outcomes = (any(upright(run_trial(plant, learner).path) for _ in range(4)) for learner in learners)
    assert 3 in accumulate(outcomes)  # ends at the third success
    first = learners[0].trials[0].commands
    assert first.std() > 3 and first.abs().max() <= 10


def test_a_model_carries_over_to_a_new_move(tmp_path):
    learn(setup_of("plant=arm").plant, 4).save(tmp_path)
    half = setup_of("plant=arm", "plant.move=0.5").plant
    learner = lgoc.Learner.load(tmp_path, half.problem)
    assert learner.stop_reason is None
    assert min(costs(learn(half, 2, learner))[4:]) < 1.01 * optimum(half)


def test_units_do_not_matter():
    plant, rng = setup_of("plant=arm").plant, np.random.default_rng(0)
    a, b = (torch.from_numpy(10 ** rng.uniform(-4, 4, n)) for n in (4, 2))
    old = plant.problem
    cost = lgoc.TrackingCost(old.cost.Q / a**2, old.cost.R / b**2, old.cost.Qf / a**2, old.cost.x_ref * a)
    model, truth = (lambda x, u, f=f: a * f(x / a, u / b) for f in (old.dynamics, plant.truth))
    scaled = Plant(lgoc.Problem(model, old.x0, 300, old.dt, cost, u_min=old.u_min * b, u_max=old.u_max * b), truth)
    assert costs(learn(scaled, 3)) == pytest.approx(costs(learn(plant, 3)), rel=0.01)


def test_gym_pendulum_swings_up():
    best = learn(setup_of("plant=gym_pendulum").plant, 5).best_trial
    assert (best.path[-21:, 0].cos() > math.cos(math.radians(10))).all()


@pytest.mark.parametrize("name", ["gym_inverted_pendulum", "gym_reacher"])
def test_mujoco_plants_match_planning_on_the_simulator(name):
    plant = setup_of(f"plant={name}").plant
    assert min(costs(learn(plant, 4))) < 1.01 * costs(learn(plant, 1, model=plant.dynamics))[0]


def test_gym_pitfalls_are_caught():
    with pytest.raises(Exception, match="clips its actions"):
        setup_of("plant=gym_pendulum", "plant.u_max=5")
    plant = setup_of("plant=gym_reacher").plant
    assert plant.dynamics.step(torch.tensor([[0, 0, math.nan, 0, 0, 0.0]]).double(), None).isnan().all()
