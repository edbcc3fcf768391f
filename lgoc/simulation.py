"""The trainer: experiment → append → refit → step, on a simulated plant, with everything recorded."""

import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from lgoc.errors import DivergenceError, LgocError
from lgoc.extension import extend, idealised
from lgoc.learner import Learner
from lgoc.plants.base import Outcome, Plant
from lgoc.runs import diagnostics, report
from lgoc.runs.board import Board

FAILURES = 4  # diverged experiments in a row that end a run
SAVE_SHARE = 0.03  # of the time that checkpoints may take, once trials are cheap and many


def optimum(plant: Plant) -> float:
    """J* with full knowledge of the plant. It goes to reports alone."""
    problem = plant.problem
    if plant.hidden and plant.truth:
        problem = extend(problem, plant.truth, problem.x0.new_tensor(plant.hidden))
    return Learner(idealised(problem), model=plant.dynamics).ask().info["predicted_cost"]


def _detailed(trial: int) -> bool:
    """Costly diagnostics run on the first trials, then ever more rarely: at 20, 25 … 100, 150 … 1000, 1500 …."""
    return trial < 20 or trial % (10 ** int(math.log10(trial)) // 2) == 0


def run_trial(plant: Plant, learner: Learner) -> Outcome:
    """One experiment, told to the learner. Its noise depends on the seed and the trial's number alone."""
    plan, rng = learner.ask(), np.random.default_rng([learner.options.seed, learner.next_trial, 1])
    began = time.perf_counter()
    outcome = plant.run(plan, rng)
    seconds = time.perf_counter() - began
    if not outcome.readings[1].isfinite().all():
        raise DivergenceError(f"the plant diverged to NaN or inf in the first step of trial {learner.next_trial}")
    learner.tell(outcome.readings, outcome.commands, target_noise=outcome.target_noise)
    row = learner.memory.rows[-1]
    row["experiment_s"] = seconds
    if not plant.transparent:
        row["true_cost"] = float(plant.problem.objective.value(outcome.path).nan_to_num(math.inf, math.inf))
    return outcome


def simulate(
    plant: Plant, learner: Learner, folder: Path, trials: int, stop_early: bool, settings: Mapping[str, Any]
) -> dict[str, Any]:
    """Run until there are `trials` experiments or the learner stops. Finished trials are kept whatever happens."""
    truth = plant.dynamics if plant.truth and not plant.hidden else None
    learner.save(folder)
    learner.ask()
    try:
        best = optimum(plant) if plant.truth else math.nan
    except LgocError:
        best = math.nan
    board, save_at = Board(folder, learner.next_trial), 0.0
    bar = tqdm(total=trials, initial=learner.next_trial, unit="trial", disable=None, leave=False)
    reason = f"ran all {trials} trials"

    def finish(reason: str) -> dict[str, Any]:
        learner.save(folder)
        if plan := learner.best:
            report.write_plan(folder / "plan.csv", learner.problem, plan)
        return report.publish(folder, learner, board, settings, reason)

    try:
        while (trial := learner.next_trial) < trials:
            if stop_early and learner.stop_reason:
                reason = learner.stop_reason
                break
            run_trial(plant, learner)
            memory, row = learner.memory, learner.memory.rows[-1]
            details = diagnostics.model_report(memory.identifier, memory.pending[-1]) if _detailed(trial) else {}
            if details and math.isfinite(learner.trials[-1].cost):
                details |= diagnostics.gradient_report(memory.identifier, learner.trials[-1], truth)
            row["gap"] = (row.get("true_cost", learner.history[-1]["cost"]) - best) / abs(best or math.nan)
            row.update({name: value for name, value in details.items() if "/" not in name})
            if len(learner.history) >= FAILURES and all(math.isinf(r["cost"]) for r in memory.rows[-FAILURES:]):
                raise DivergenceError(f"the plant diverged in {FAILURES} experiments in a row, up to trial {trial}")
            learner.step()  # planning the next trial counts as this one's computing time
            if trial < 1000 or trial % 10 == 0:  # TensorBoard shows no more than 1,000 points anyway
                board.scalars(details | row, trial)
            if trial in (100, 1000, 10_000):
                report.draw(folder, learner, board)
            if trial < 50 or time.perf_counter() > save_at:
                began = time.perf_counter()
                learner.save(folder)
                report.write_history(folder, learner)  # only now is a trial acknowledged
                save_at = began + (time.perf_counter() - began) / SAVE_SHARE
            bar.set_postfix_str(f"cost {row['cost']:.6g}", refresh=False)
            bar.update()
        if learner.best is None:
            raise DivergenceError("the plant diverged in every experiment")
    except LgocError as error:  # any other error may strike in mid-update, so there the last checkpoint stands
        finish(f"failed: {error}")
        raise
    else:
        return finish(reason)
    finally:
        bar.close()
        board.close()
