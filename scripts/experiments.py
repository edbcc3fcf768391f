"""How many experiments each method needs on each benchmark, as a Markdown table.

Usage: python scripts/experiments.py [ROW ...]. The true plant and J* serve only to judge; the learner sees neither.
"""

import math
import sys
from dataclasses import dataclass
from multiprocessing import Pool

import numpy as np
import torch

import lgoc
from lgoc import config
from lgoc.simulation import optimum, run_trial

RIVAL_TRIALS, GRADIENT_TRIALS = 30, 100


@dataclass
class Row:
    plant: str
    goal: float | str  # a gap, or "swing-up"
    allowed: int
    vary: str = "parameters"  # between the repeats; or "seed"
    extra: str = ""  # further overrides
    reuse: bool = False  # start from the model of the full move
    repeats: int = 10


ROWS = {
    "pendulum": Row("pendulum", 1e-3, 4),
    "pendulum, input bound": Row("pendulum_input_bound", 1e-3, 4),
    "pendulum, state bound": Row("pendulum_state_bound", 0.02, 8),
    "quadrotor": Row("quadrotor", 1e-3, 4),
    "arm": Row("arm", 1e-3, 5),
    "arm, state bound": Row("arm_state_bound", 0.02, 8),
    "arm, disturbed": Row("arm_disturbed", 0.01, 10),
    "arm, lagged": Row("arm_lagged", 0.01, 10),
    "arm, model reused for half the move": Row("arm", 0.01, 2, extra="plant.move=0.5", reuse=True),
    "cartpole": Row("cartpole", "swing-up", 3),
    "cartpole, cost": Row("cartpole", 0.05, 8),
    "Pendulum-v1": Row("gym_pendulum", "swing-up", 5, "seed"),
    "InvertedPendulum-v5": Row("gym_inverted_pendulum", 0.01, 6, "seed"),
    "Reacher-v5": Row("gym_reacher", 0.01, 6, "seed"),
    "reactor": Row("reactor", 0.01, 6),
    "stage": Row("stage", 0.01, 6),
    "car": Row("car", 0.01, 6),
    "pendulum, noisy": Row("pendulum_noisy", 5e-3, 6, "seed"),
    "pendulum, encoder": Row("pendulum_encoder", 5e-3, 6, "seed"),
    "arm, delayed": Row("arm_delayed", 0.02, 8, "seed"),
    "cartpole, model-free": Row("cartpole_model_free", "swing-up", 4, "seed", repeats=40),
}


def build(row, repeat, *overrides):
    """Repeat 0 has the stated parameters. Others scale each true-minus-nominal difference by 0.5 to 1.3."""
    recipe = config.Recipe([f"plant={row.plant}", f"seed={repeat}", *row.extra.split(), *overrides])
    cfg, choices = recipe.compose()
    if repeat and row.vary == "parameters":
        rng, plant = np.random.default_rng([2027, repeat]), cfg.plant
        for name, nominal in plant.nominal.items():
            plant.actual[name] = nominal + (plant.actual[name] - nominal) * float(rng.uniform(0.5, 1.3))
        for name in {"lag", "disturbance"} & set(plant):
            plant[name] *= float(np.random.default_rng([2028, repeat]).uniform(0.5, 1.3))
    return config.build(cfg, choices, recipe, simulation=True)


def swung_up(name, path):
    if name == "gym_pendulum":
        return bool((path[-21:, 0].cos() > math.cos(math.radians(10))).all())
    return bool((path[40:, 0].abs() < 0.1).all() and (path[40:, 2].cos() < -math.cos(math.radians(10))).all())


def count(row, repeat, limit, *overrides):
    """Experiments until the goal is met (or inf), the dearest relative to the first, and the worst late violation."""
    setup, ratio, excess, first = build(row, repeat, *overrides), 1.0, 0.0, None
    plant, problem = setup.plant, setup.plant.problem
    try:
        learner, best = lgoc.Learner(problem, **setup.options), optimum(plant)
        if row.reuse:
            source = build(row, repeat, *overrides, "plant.move=1.0")
            teacher = lgoc.Learner(source.plant.problem, **source.options)
            for _ in range(5):
                run_trial(source.plant, teacher)
            for trial in teacher.trials:
                learner.add_data(trial.readings, trial.commands)
        for number in range(limit):
            path = run_trial(plant, learner).path
            cost, violation = float(problem.objective.value(path).nan_to_num(math.inf)), problem.violation(path)
            first = first or cost
            ratio, excess = max(ratio, cost / first), max(excess, violation if number > 1 else 0.0)
            met = swung_up(row.plant, path) if row.goal == "swing-up" else abs(cost / best - 1) <= row.goal
            if met and violation <= 1e-3:
                return number + 1, ratio, excess
    except lgoc.LgocError:
        return math.nan, ratio, excess
    return math.inf, ratio, excess


def line(name):
    torch.set_num_threads(1)
    row = ROWS[name]
    counts, ratios, excesses = zip(
        *(count(row, repeat, row.allowed + 3) for repeat in range(row.repeats + 1)), strict=True
    )
    paper = row.plant == "pendulum"
    method = ["experiment=paper"] if paper else ["optimizer=gradient", "keep=12"]
    limits = row.allowed + 3, RIVAL_TRIALS, 6001 if paper else GRADIENT_TRIALS
    rivals = count(row, 0, limits[1], "model=nominal")[0], count(row, 0, limits[2], *method)[0]

    def show(number, limit):
        return "refused" if math.isnan(number) else f"> {limit}" if math.isinf(number) else str(number)

    goal = row.goal if row.goal == "swing-up" else f"gap ≤ {100 * row.goal:g}%"
    kind = "draws" if row.vary == "parameters" else "seeds"
    within = f"{sum(n <= row.allowed for n in counts[1:])} of {row.repeats} {kind}"
    ours, *others = map(show, (counts[0], *rivals), limits)
    excess = f"{max(excesses):.2%}" if "state" in row.plant else ""
    print(name, counts, file=sys.stderr, flush=True)
    return "| " + " | ".join([name, goal, str(row.allowed), ours, within, f"{max(ratios):.2f}", excess, *others]) + " |"


if __name__ == "__main__":
    print("| Problem | Goal | Allowed | lgoc | Repeats in time | Dearest / first | Late excess | nominal | gradient |")
    print("|---" * 9 + "|")
    with Pool(2) as pool:
        for text in pool.imap(line, sys.argv[1:] or ROWS):
            print(text, flush=True)
