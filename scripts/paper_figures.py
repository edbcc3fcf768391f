"""Redraw the paper's Figures 2 and 3 from real runs of Algorithms 1 and 2.

Usage: python scripts/paper_figures.py [TRIALS]. Writes docs/images/paper.png.
"""

import sys
from multiprocessing import Pool
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import lgoc
from lgoc import config
from lgoc.simulation import optimum, run_trial

RUNS = {
    "Algorithm 1 (true model)": (["experiment=paper", "model=oracle"], {"color": "C3", "linewidth": 3.5}),
    "Algorithm 2 (nominal + GP)": (["experiment=paper"], {"color": "C0"}),
    "nominal model alone": (["experiment=paper", "model=nominal"], {"color": "0.6"}),
    "lgoc's default": (["trials=2"], {"color": "C2", "marker": "o"}),
}


def run(overrides):
    recipe = config.Recipe([*(f"trials={n}" for n in sys.argv[1:]), *overrides])
    cfg, choices = recipe.compose()
    setup = config.build(cfg, choices, recipe, simulation=True)
    learner = lgoc.Learner(setup.plant.problem, **setup.options)
    for _ in range(cfg.trials):
        path = run_trial(setup.plant, learner).path
    errors = np.array([row["cost"] for row in learner.history]) - optimum(setup.plant)
    return errors, path[:-1].numpy(), setup.plant.problem.objective.reference[:-1].numpy()


if __name__ == "__main__":
    with Pool(2) as pool:
        results = pool.map(run, [overrides for overrides, _ in RUNS.values()])
    figure = Figure((11, 4.4), layout="constrained")
    axes = figure.subplot_mosaic([["cost", "θ [rad]"], ["cost", "ω [rad/s]"], ["cost", "u [Nm]"]])
    time, panels = np.arange(10_000) * 1e-3, [axes[name] for name in ("θ [rad]", "ω [rad/s]", "u [Nm]")]
    for (name, (_, style)), (errors, path, _) in zip(RUNS.items(), results, strict=True):
        axes["cost"].loglog(np.arange(1, len(errors) + 1), errors, label=name, **style)
        for axis, column in zip(panels, path.T, strict=True) if "Algorithm" in name else ():
            axis.plot(time, column, **style)
    for axis, column in zip(panels, results[0][2].T, strict=True):
        axis.plot(time, column, "--", color="C0", linewidth=1, label="reference")
        axis.set_ylabel(axis.get_label())
    axes["cost"].set(title="Figure 2: cost error", xlabel="experiments", ylabel="J − J*")
    panels[0].set_title("Figure 3: the last trial")
    panels[-1].set_xlabel("time [s]")
    for axis in (axes["cost"], panels[0]):
        axis.legend(frameon=False)
    target = Path(__file__).parent.parent / "docs/images/paper.png"
    target.parent.mkdir(exist_ok=True)
    figure.savefig(target, dpi=100)
    print(f"Wrote {target}")
