"""The trainer: experiment → append → refit → step, on a simulated plant, with everything recorded."""

import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from lgoc.errors import DivergenceError, LgocError
from lgoc.experiment import BOUND_TOLERANCE, Experiment
from lgoc.extension import extend, idealised
from lgoc.learner import Learner
from lgoc.optim.shooting import solve
from lgoc.optim.step_sizes import Armijo
from lgoc.optim.subproblem import Limits
from lgoc.plants.base import Outcome, Plant
from lgoc.problem import Problem
from lgoc.runs import diagnostics, report
from lgoc.runs.board import Board

FAILURES = 4  # diverged experiments in a row that end a run
SAVE_SHARE = 0.03  # of the time that checkpoints may take, once trials are cheap and many


def _known(plant: Plant) -> Problem:
    problem = plant.problem
    if plant.hidden and plant.truth:
        problem = extend(problem, plant.truth, problem.x0.new_tensor(plant.hidden))
    return idealised(problem)


def optimum(plant: Plant) -> float:
    """J* with full knowledge of the plant. It goes to reports alone."""
    return Learner(_known(plant), model=plant.dynamics).ask().info["predicted_cost"]


def _improved(plant: Plant, best: float, trial: Experiment) -> float:
    """J* anew from a trial that beat it: the search had ended in a poor local optimum, or in a dead zone."""
    problem, stated = _known(plant), plant.problem.nx
    guess = problem.at_rest()
    guess[1:, :stated], guess[:, problem.nx :] = trial.whole[1:, :stated], trial.whole[:, -problem.nu :]
    found = solve(plant.dynamics, problem.objective, Limits(problem), [guess], Armijo(), 1e-7, 200)
    return min([best, *(s.cost for s in found if s.rank[:2] <= (False, BOUND_TOLERANCE))])


def _gap(row: dict[str, float], best: float) -> float:
    return (row.get("true_cost", row["cost"]) - best) / abs(best or math.nan)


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
    board, save_at, checked = Board(folder, learner.next_trial), 0.0, None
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
            leader = learner.best_trial
            if leader and leader is not checked and leader.cost < best - 0.01 * abs(best):
                best, checked = _improved(plant, best, leader), leader
                for earlier in memory.rows:
                    earlier["gap"] = _gap(earlier, best)
            row["gap"] = _gap(row, best)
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
