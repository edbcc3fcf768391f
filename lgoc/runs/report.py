"""The readable files of a run folder. All of them derive from the stored run and can be written again."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from lgoc.experiment import Plan
from lgoc.learner import Learner
from lgoc.problem import Problem
from lgoc.runs import figures
from lgoc.runs.board import Board
from lgoc.runs.tables import write_records, write_table
from lgoc.storage import write_atomically


def write_plan(path: Path, problem: Problem, plan: Plan) -> None:
    """A row per step: time, inputs, planned states, and the gain from each measured state to each input."""
    sensors = [problem.state_names[i] for i in problem.measured]
    gains = [f"K_{u}_{x}" for u in problem.input_names for x in sensors]
    time = (problem.steps[:, None].double() * problem.dt).round(decimals=12 - math.floor(math.log10(problem.dt)) - 3)
    rows = torch.cat([time, plan.inputs, plan.states[:-1], plan.gains[..., problem.measured].flatten(1)], 1)
    write_table(path, ["time", *problem.input_names, *problem.state_names, *gains], rows.tolist())


def write_history(folder: Path, learner: Learner) -> None:
    write_records(folder / "history.csv", learner.memory.rows, ("trial", "cost", "experiment_s", "learn_s"))


def write_summary(folder: Path, summary: Mapping[str, Any]) -> None:
    plain = {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in summary.items()}
    write_atomically(folder / "summary.json", json.dumps(plain, indent=2).encode() + b"\n")


def publish(
    folder: Path, learner: Learner, board: Board, settings: Mapping[str, Any], stop_reason: str | None
) -> dict[str, Any]:
    """Write history, summary, best plan and figures, and return the summary."""
    history, best = learner.history, learner.best_trial
    row = next((row for row in history if best and row["trial"] == best.trial), {})
    identifier = learner.memory.identifier
    summary = {
        "stop_reason": stop_reason,
        "experiments": len(history),
        "best_trial": row.get("trial"),
        "best_cost": row.get("cost"),
        "gap": row.get("gap"),
        "violation": row.get("violation"),
        "total_cost": sum(row["cost"] for row in history),
        "learn_s": sum(row["learn_s"] for row in history),
        "sensor_noise": identifier.smoother.noise.sqrt().tolist(),
        "actuator_lag_s": [samples * learner.problem.dt for samples in identifier.lag.times],
        "delay": identifier.problem.delay,
        "settings": dict(settings),
    }
    write_history(folder, learner)
    write_summary(folder, summary)
    if best and best.plan:
        write_plan(folder / "best_plan.csv", learner.problem, best.plan)
    else:
        (folder / "best_plan.csv").unlink(missing_ok=True)
    if learner.trials:
        board.results(settings, summary, learner.next_trial - 1)
        draw(folder, learner, board)
    return summary


def draw(folder: Path, learner: Learner, board: Board) -> None:
    best = learner.best_trial
    trial = best or learner.trials[-1]
    title = (
        f"Trial {trial.trial}, the best so far: cost {trial.cost:.6g}" if best else f"Trial {trial.trial}, cut short"
    )
    images = {
        "trajectory": figures.trajectory(learner.problem, trial, title),
        "cost": figures.convergence(learner.history),
    }
    if learner.model.gp:
        images["residual"] = figures.residual(learner.memory.identifier, trial)
    for name, png in images.items():
        write_atomically(folder / f"{name}.png", png)
        board.image(name, png, learner.next_trial - 1)
