import math
import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import lgoc
from lgoc import config
from lgoc.plants import Plant
from lgoc.plants.benchmarks import smooth_move
from lgoc.simulation import run_trial

ROOT = Path(__file__).parent.parent
torch.set_num_threads(1)
settings.register_profile("quick", max_examples=20, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@cache
def _composed(folder, *overrides):
    recipe = config.Recipe(list(overrides), folder)
    return *recipe.compose(), recipe


def setup_of(*overrides):
    return config.build(*_composed(os.getcwd(), *overrides), simulation=True)


def learn(plant, trials, learner=None, **options):
    learner = learner or lgoc.Learner(plant.problem, **options)
    for _ in range(trials):
        run_trial(plant, learner)
    return learner


def costs(learner):
    return [row.get("true_cost", row["cost"]) for row in learner.history]


def move(horizon, dt, start, duration, positions, speeds):
    """A reference whose columns are multiples of a smooth move and of its rate."""
    s, rate = smooth_move(horizon, dt, start, duration)
    return s[:, None] * torch.tensor(positions) + rate[:, None] * torch.tensor(speeds)


def loop(horizon, dt, start, duration, shoulder, elbow):
    """A reference for two joints and their rates, in which both reverse."""
    phase, rate = (2 * math.pi * part for part in smooth_move(horizon, dt, start, duration))
    sin, cos = phase.sin(), phase.cos()
    return torch.stack([shoulder * sin, elbow * (1 - cos), shoulder * cos * rate, elbow * sin * rate], 1)


def swing(damping=0.1, gain=1.0, cubic=0.0):
    return lgoc.discretize(
        lambda x, u: torch.stack([x[1], gain * u[0] - 4 * x[0].sin() - damping * x[1] - cubic * x[1] ** 3]), 0.05
    )


def small_plant(model=None, goal=1.0, horizon=40, **options):
    """A pendulum that learns in a fraction of a second."""
    cost = options.pop("cost", None) or lgoc.TrackingCost([10, 0.1], [0.05], [50, 1], x_ref=[goal, 0])
    return Plant(lgoc.Problem(model or swing(), [0, 0], horizon, 0.05, cost, **options), swing(1.0, 0.8, 0.3))


def whirl(force=lambda angle: -4 * angle.sin()):
    """A rotor under `force`, whose model knows only kinematics. Its first trial turns it well round, both ways."""

    def field(x, u, known):
        return torch.stack([x[1], known * (u[0] + force(x[0]) - 0.3 * x[1])])

    model, truth = (lgoc.discretize(lambda x, u, k=k: field(x, u, k), 0.1) for k in (0, 1))
    t, cost = torch.arange(50.0)[:, None], lgoc.TrackingCost([10, 0.1], [0.05], x_ref=[1, 0])
    return Plant(lgoc.Problem(model, [0, 0], 50, 0.1, cost, u_init=9 * (t / 4).cos() + 5 * (1.3 * t).sin()), truth)


def lagging(plant, samples):
    """The plant behind actuators with these time constants, which its model lacks."""
    problem, tau = plant.problem, torch.tensor(samples).double()
    decay = (-1 / tau).exp()

    def truth(x, u):
        behind = x[problem.nx :] - u
        return torch.cat([plant.truth(x[: problem.nx], u + tau * (1 - decay) * behind), u + decay * behind])

    return Plant(problem, truth, problem.at_rest()[0, problem.nx :].tolist())


def delaying(plant, samples):
    """The plant behind a queue of commands, which its model lacks."""
    problem, n = plant.problem, plant.problem.nx + len(plant.hidden)

    def truth(x, u):
        return torch.cat([plant.truth(x[:n], x[n : n + len(u)]), x[n + len(u) :], u])

    return Plant(problem, truth, [*plant.hidden, *problem.at_rest()[0, problem.nx :].tolist() * samples])


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A user's folder, holding the manual's example."""
    shutil.copytree(ROOT / "docs/examples", tmp_path / "project", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setattr(sys, "path", list(sys.path))
    return tmp_path / "project"


def python(*arguments, check=True, **options):
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=environment, **options)
    assert not check or done.returncode == 0, done.stderr
    return done
