import math

import numpy as np
import pytest
import torch
from conftest import costs, learn, python, setup_of, small_plant, swing

import lgoc
from lgoc.plants import Noise, Plant
from lgoc.simulation import optimum

RNG = np.random.default_rng


def test_import_is_light_and_changes_no_setting():
    code = (
        "import sys, torch; state = lambda: (torch.get_default_dtype(), torch.get_num_threads(),"
        "torch.is_grad_enabled(), torch.random.get_rng_state().tolist());"
        "before = state(); import lgoc; lgoc.Learner; assert state() == before;"
        "assert not {'hydra', 'tensorboard', 'matplotlib'} & set(sys.modules)"
    )
    assert python("-c", code).returncode == 0


def test_ask_and_tell_take_any_array_and_give_float64():
    plant = small_plant()
    learner = lgoc.Learner(plant.problem)
    assert learner.best is None and learner.stop_reason is None
    for convert in (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.float):
        plan = learner.ask()
        assert [a.shape for a in (plan.inputs, plan.states, plan.gains)] == [(40, 1), (41, 2), (40, 1, 2)]
        assert plan.inputs.dtype == torch.float64 and learner.ask().inputs.equal(plan.inputs)
        outcome = plant.run(plan, RNG(0))
        plan.inputs.zero_()  # the user's copy is theirs to change
        learner.tell(convert(outcome.readings), convert(outcome.commands))
    again = plant.run(learner.best, RNG(0))
    assert float(plant.problem.objective.value(again.path)) == pytest.approx(min(costs(learner)), rel=1e-5)
    assert torch.allclose(learner.predict(again.readings[:-1].tolist(), again.commands), again.readings[1:], atol=1e-3)


def test_it_stops_at_the_optimum_and_can_go_on():
    plant = small_plant()
    learner = learn(plant, 6)
    assert learner.stop_reason.startswith("converged")
    assert costs(learn(plant, 1, learner))[-1] == pytest.approx(optimum(plant), rel=1e-3)


def test_the_same_seed_gives_the_same_costs():
    plant = small_plant()
    plant.noise = Noise(sensor=0.01)
    first, second, other = (costs(learn(plant, 3, seed=seed)) for seed in (1, 1, 2))
    assert first == second != other


@pytest.mark.parametrize("optimizer", ["gauss_newton", "gradient"])
@pytest.mark.parametrize("feedback", [True, False])
def test_input_and_rate_bounds_hold_exactly(optimizer, feedback):
    plant = small_plant(u_min=-1, u_max=4, u_rate=8.0)
    learner = learn(plant, 4, optimizer=optimizer, feedback=feedback)
    for plan in (trial.plan for trial in learner.trials):
        assert plan.inputs.min() >= -1 and plan.inputs.max() <= 4 and plan.inputs.diff(dim=0).abs().max() <= 0.4 + 1e-12
        assert bool(plan.gains.any()) == feedback
    assert costs(learner)[-1] < costs(learner)[0]


def test_rate_bounded_optimum_matches_a_dense_solver():
    plant = small_plant(horizon=12, u_rate=10.0, u_min=-20, u_max=20)
    steps = torch.zeros(12, dtype=torch.float64, requires_grad=True)
    solver = torch.optim.LBFGS([steps], max_iter=150, line_search_fn="strong_wolfe", tolerance_change=1e-12)

    def cost():
        inputs, states = torch.cat([steps[:1], 0.5 * steps[1:].sin()]).cumsum(0)[:, None], [plant.problem.x0]
        for u in inputs:
            states.append(plant.truth(states[-1], u))
        value = plant.problem.objective.value(plant.problem.path(torch.stack(states), inputs))
        steps.grad = torch.autograd.grad(value, steps)[0]
        return value.detach()

    solver.step(cost)
    assert optimum(plant) == pytest.approx(float(cost()), rel=1e-5)


@pytest.mark.parametrize(
    "step_size", ["armijo", lgoc.Constant(0.3), lgoc.Diminishing(0.5, 0.5), lambda k, line: 0.3 / k]
)
def test_gradient_steps_descend(step_size):
    history = costs(learn(small_plant(u_init=0), 5, optimizer="gradient", step_size=step_size, feedback=False))
    assert (np.diff(history) < 0).all()


def test_gradient_steps_descend_through_saturated_feedback():
    history = costs(learn(setup_of("plant=arm").plant, 4, optimizer="gradient"))
    assert history[-1] < 0.9 * history[0]


def test_a_non_convex_cost_finds_the_deeper_well():
    targets = torch.linspace(0, 0.1, 40, dtype=torch.float64)

    def stage(x, u, t):
        return (x[0] ** 2 - 1) ** 2 - 0.3 * x[0] + 0.01 * u.square().sum() + 0.1 * (x[1] - targets[t]) ** 2

    plant = small_plant(cost=lgoc.Cost(stage, lambda x: x[1] ** 2), u_min=-8, u_max=8)
    learner = learn(plant, 5)
    assert learner.best_trial.path[25, 0] > 0.8 and learner.best_trial.cost == pytest.approx(optimum(plant), abs=0.05)


def test_matrix_and_per_step_weights_match_the_sum():
    rng = RNG(0)
    Q, R, x, u, x_ref = rng.uniform(1, 2, (40, 2)), [[0.3]], *(rng.normal(size=s) for s in ((41, 2), (40, 1), (41, 2)))
    Qf, e = np.array([[2.0, 0.5], [0.5, 1.0]]), x - x_ref
    problem = small_plant(cost=lgoc.TrackingCost(Q, R, Qf, x_ref, u_ref=[0.5])).problem
    expected = (Q * e[:-1] ** 2).sum() + 0.3 * ((u - 0.5) ** 2).sum() + e[-1] @ Qf @ e[-1]
    assert float(problem.objective.value(problem.path(torch.tensor(x), torch.tensor(u)))) == pytest.approx(expected)


def test_nominal_model_is_iterative_learning_control():
    plant = small_plant()
    plant.truth = lambda x, u: plant.problem.dynamics(x, u) + torch.tensor([0.0, 0.05])
    learner = learn(plant, 4, model="nominal")
    assert learner.model.gp is None and costs(learner)[-1] == pytest.approx(optimum(plant), rel=1e-5)


@pytest.mark.parametrize("model", ["gp", "nominal"])
def test_it_retreats_after_a_bad_experiment(model):
    plant = small_plant(horizon=400)
    learner = learn(plant, 1, model=model)
    learn(Plant(plant.problem, swing(1.0, 0.1)), 1, learner)  # the drive is suddenly far weaker
    first, bad = learner.history
    assert bad["cost"] > 1.1 * first["cost"] and learner.best_trial.trial == 0
    assert learner.ask().info["distance"] <= 0.5 * bad["distance"]


@pytest.mark.parametrize("damage", ["short", "nan", "blow-up", "tumble"])
def test_a_broken_off_trial_still_teaches(damage):
    plant = small_plant()
    learner = lgoc.Learner(plant.problem)
    outcome = plant.run(learner.ask(), RNG(0))
    states, inputs = outcome.readings.clone(), outcome.commands
    if damage == "short":
        states, inputs = states[:25], inputs[:24]
    elif damage == "tumble":
        states[25:38], states[38:] = 3 + torch.from_numpy(RNG(0).uniform(0, 5, (13, 2))), math.nan
    else:
        states[25:] = math.nan if damage == "nan" else 1e20 ** torch.arange(1.0, 17).double()[:, None]
    learner.tell(states, inputs)
    assert learner.best is None and learner.history[0]["cost"] == math.inf
    nominal_error = torch.vmap(plant.problem.dynamics)(states[:24], inputs[:24]) - states[1:25]
    assert learner.model.leftover(learner.trials[0]).norm() < 0.01 * nominal_error.norm()
    assert costs(learn(plant, 3, learner))[-1] < 1.01 * optimum(plant)


def test_a_broken_off_trial_that_began_exactly_at_rest_is_kept():
    learner = lgoc.Learner(small_plant(goal=0.0).problem, model="nominal")
    assert not learner.ask().states.any()
    states = (torch.arange(30.0) - 5).clamp_min(0)[:, None] * torch.tensor([0.01, 0.2])
    learner.tell(states, torch.zeros(29, 1))
    assert len(learner.trials[0].path) == 30


@pytest.mark.parametrize("optimizer", ["gauss_newton", "gradient"])
def test_a_log_without_its_last_state_is_a_whole_trial(optimizer):
    plant = small_plant()
    learner = lgoc.Learner(plant.problem, optimizer=optimizer)
    for _ in range(3):
        outcome = plant.run(learner.ask(), RNG(0))
        learner.tell(outcome.readings[:-1], outcome.commands)
        assert learner.history[-1]["cost"] == pytest.approx(
            float(plant.problem.objective.value(outcome.path)), rel=1e-3
        )
    assert learner.history[-1]["cost"] < learner.history[0]["cost"]


def test_best_is_what_was_really_run():
    plant = small_plant()
    learner, own = (
        lgoc.Learner(plant.problem),
        lgoc.Plan(torch.ones(40, 1).double(), *(torch.zeros(s).double() for s in ((41, 2), (40, 1, 2)))),
    )
    learner.ask()
    outcome = plant.run(own, RNG(0))
    learner.tell(outcome.readings, outcome.commands)
    assert learner.best.inputs.equal(own.inputs) and not learner.best.gains.any()


def test_other_logs_improve_the_first_plan():
    plant, other = small_plant(), small_plant(goal=1.2, horizon=70)
    learner = lgoc.Learner(plant.problem)
    for trial in learn(other, 2).trials:
        learner.add_data(trial.readings[3:], trial.commands[3:])
    assert learner.history == [] and costs(learn(plant, 1, learner))[0] < 1.02 * optimum(plant)


def test_a_safe_first_input_is_run_as_given():
    plant = small_plant(u_init=0.5)
    learner = learn(plant, 5)
    assert (learner.trials[0].commands == 0.5).all() and costs(learner)[-1] < 1.01 * optimum(plant)
    assert max(costs(learner)) == costs(learner)[0]


def upright(**options):
    model = lgoc.discretize(lambda x, u: torch.stack([x[1], 25 * x[0] + u[0]]), 0.02)
    return lgoc.Problem(model, [0.1, 0], 250, 0.02, lgoc.TrackingCost([1, 0.1], [0.01]), **options)


def test_gains_hold_an_unstable_plant_under_a_delay():
    plant = Plant(upright(delay=4), lgoc.discretize(lambda x, u: torch.stack([x[1], 27 * x[0] + u[0] + 0.1]), 0.02))
    assert learn(plant, 1).trials[0].path[-50:, 0].abs().max() < 0.05


@pytest.mark.parametrize(
    ("problem", "options", "message"),
    [
        (lambda: upright(), {"feedback": False}, "cannot be held without feedback"),
        (lambda: upright(delay=40), {}, "cannot be held by gains on x0, x1 with a delay of 40"),
        (lambda: small_plant(x_min=[0.5, -math.inf], u_min=-1, u_max=1).problem, {}, "infeasible.*x0"),
        (lambda: small_plant(u_min=1, u_max=0).problem, {}, "u_min exceeds u_max"),
        (lambda: upright(), {"step_size": "constant"}, "no use for a schedule"),
        (lambda: upright(x_max=5), {"optimizer": "gradient"}, "cannot keep state bounds"),
        (lambda: upright(), {"model": "oracle"}, "model must be"),
        (lambda: upright(), {"model": lgoc.GP("rbff")}, "kernel must be one of"),
        (lambda: upright(measured=[2]), {}, "measured must be a whole number from 0 to 1"),
        (lambda: upright(u_max=[1, 2]), {}, r"u_max must have shape \(1,\) or \(250, 1\), got \(2,\)"),
        (lambda: upright(state_names=["=A1", "b"]), {}, "must start with a letter"),
        (lambda: small_plant(horizon=10**9).problem, {}, "horizon must be"),
        (lambda: small_plant(horizon=10**6, delay=200).problem, {}, "size limit"),
        (lambda: small_plant(cost=lgoc.TrackingCost([1, 2, 3], 1)).problem, {}, "Q must have shape"),
        (lambda: small_plant(cost=lgoc.TrackingCost([1, -2], 1)).problem, {}, "positive semidefinite"),
        (lambda: small_plant(cost=lgoc.TrackingCost(1, 1, x_ref=[math.nan, 0])).problem, {}, "x_ref holds NaN"),
        (lambda: small_plant(lambda x, u: x[:1]).problem, {}, r"shape \(2,\), got \(1,\)"),
        (lambda: small_plant(lambda x, u: x / 0).problem, {}, "NaN or inf"),
        (lambda: small_plant(lambda x, u: torch.tensor([x[1], u[0]])).problem, {}, "cannot differentiate"),
        (lambda: small_plant(lambda x, u: x + u.detach()).problem, {}, "cannot differentiate"),
        (lambda: small_plant(lambda x, u: x if x[0] > 0 else -x).problem, {}, "torch.where"),
    ],
)
def test_bad_problems_are_refused_with_the_cause(problem, options, message):
    with pytest.raises(lgoc.LgocError, match=message):
        lgoc.Learner(problem(), **options).ask()


def test_bad_logs_are_refused_and_change_nothing():
    learner, states, inputs = learn(small_plant(), 1), np.zeros((41, 2)), np.zeros((40, 1))
    holed, plan = states.copy(), learner.ask()
    holed[7, 1] = math.nan
    for arguments, message in (
        ((states.T, inputs), r"shape \(rows, 2\), got \(2, 41\)"),
        ((states, inputs[:10]), "got 41 and 10 rows"),
        ((holed, inputs), "NaN or inf in row 7"),
        ((states * math.nan, inputs), "no valid step"),
        ((states, "text"), "array of numbers"),
    ):
        with pytest.raises(lgoc.LgocError, match=message):
            learner.tell(*arguments)
    assert len(learner.history) == 1 and learner.ask().inputs.equal(plan.inputs)
