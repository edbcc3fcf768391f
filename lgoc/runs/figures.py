"""Figures of a run, as PNG bytes."""

import functools
import io
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec

import matplotlib
import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator
from torch import Tensor

from lgoc.experiment import Experiment
from lgoc.model.identification import Identifier
from lgoc.problem import Problem

P = ParamSpec("P")
STYLE = {"text.parse_math": False, "axes.grid": True, "grid.alpha": 0.25, "font.size": 9, "legend.frameon": False}
POINTS = 1000  # drawn per curve


def png(draw: Callable[P, Figure]) -> Callable[P, bytes]:
    @functools.wraps(draw)
    def render(*args: P.args, **kwargs: P.kwargs) -> bytes:
        buffer = io.BytesIO()
        with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
            draw(*args, **kwargs).savefig(buffer, format="png", dpi=100)
        return buffer.getvalue()

    return render


def panels(labels: Sequence[str], x_label: str, title: str) -> tuple[Figure, list[Any]]:
    """A panel per label, all over the same x. Automatic margins and repeated numbers would double the drawing time."""
    columns = 1 if len(labels) < 2 else min(4, math.ceil(len(labels) / 3))
    rows = math.ceil(len(labels) / columns)
    width, height = max(7.5, 4.0 * columns), max(4.0, 1.9 * rows + 1.1)
    figure = Figure((width, height))
    figure.subplots_adjust(1.0 / width, 0.55 / height, 1 - 0.2 / width, 1 - 0.7 / height, 0.32, 0.25)
    figure.suptitle(title, y=1 - 0.08 / height)
    axes = [figure.add_subplot(rows, columns, i + 1, ylabel=label) for i, label in enumerate(labels)]
    for axis in axes[:-columns]:
        axis.tick_params(labelbottom=False)
    for axis in axes[-columns:]:
        axis.set_xlabel(x_label)
    return figure, axes


def with_legend(figure: Figure) -> Figure:
    entries = {
        label: handle for axis in figure.axes for handle, label in zip(*axis.get_legend_handles_labels(), strict=True)
    }
    place = (0.5, 1 - 0.25 / figure.get_figheight())
    figure.legend(entries.values(), entries, loc="upper center", ncols=len(entries), bbox_to_anchor=place)
    return figure


def log_scale(axis: Any, values: Any) -> None:
    """A logarithmic y axis with plain labels, where the values are positive and far enough apart to need one."""
    values = np.asarray(values, dtype=float)
    values = values[np.isfinite(values)]
    if len(values) and 0 < 10 * values.min() < values.max():
        axis.set_yscale("log")
        axis.yaxis.set_major_formatter("{x:g}")
        axis.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if values.max() < 1000 * values.min() else (1,)))
        axis.yaxis.set_minor_formatter("")


def label(problem: Problem, name: str) -> str:
    return f"{name} [{problem.units[name]}]" if problem.units.get(name) else name


@png
def trajectory(problem: Problem, trial: Experiment, title: str) -> Figure:
    """States and inputs against plan, reference and bounds."""
    figure, axes = panels([label(problem, name) for name in problem.names], "time [s]", title)
    assert trial.plan
    curves: list[tuple[str, Tensor | None, dict[str, Any]]] = [
        ("reference", problem.objective.reference, {"color": "0.45", "linestyle": ":"}),
        ("bound", torch.cat([problem.x_min[:-1], problem.u_min], 1), {"color": "C3", "linewidth": 1}),
        ("bound", torch.cat([problem.x_max[:-1], problem.u_max], 1), {"color": "C3", "linewidth": 1}),
        ("experiment", problem.narrow(trial.path)[:-1], {"color": "C0", "linewidth": 2}),
        ("plan", trial.plan.path(problem), {"color": "C1", "linestyle": "--", "linewidth": 1.2}),
    ]
    for name, rows, style in curves:
        if rows is not None:
            steps = torch.arange(0, min(len(rows), problem.horizon), 1 + problem.horizon // (2 * POINTS))
            for axis, column in zip(axes, rows[steps].T, strict=True):
                if column.isfinite().any():
                    axis.plot(steps * problem.dt, column, label=name, **style)
    return with_legend(figure)


@png
def residual(identifier: Identifier, trial: Experiment) -> Figure:
    """The GP's mean and confidence band along a trial, against the observations (11)."""
    problem, model = identifier.stated, identifier.model
    steps = torch.arange(0, len(trial.steps), 1 + len(trial.steps) // 200)
    z, time = trial.path[steps], steps * problem.dt
    nominal = model.base.step(z, steps)
    data, mean = trial.path[steps + 1, : model.nx] - nominal, model.step(z, steps) - nominal
    band, shown = 2 * (model.deviation(z, steps) ** 2 + model.noise() ** 2).sqrt(), model.outputs.states.tolist()
    labels = [label(problem, problem.state_names[i]) for i in shown]
    figure, axes = panels(labels, "time [s]", f"Model error g per step, along trial {trial.trial}")
    for axis, i in zip(axes, shown, strict=True):
        axis.fill_between(time, mean[:, i] - band[:, i], mean[:, i] + band[:, i], color="C1", alpha=0.3, label="±2σ")
        axis.plot(time, data[:, i], ".", color="C0", markersize=4, label="data")
        axis.plot(time, mean[:, i], color="C1", linewidth=1.2, label="GP mean")
    return with_legend(figure)


@png
def convergence(history: Sequence[Mapping[str, float]]) -> Figure:
    """Measured against predicted cost."""
    figure, (axis,) = panels(["cost"], "experiment", "Cost by experiment")
    trials, drawn = [row["trial"] for row in history], []
    for key, name, style in (("cost", "measured", "o-"), ("predicted_cost", "predicted by the model", "x--")):
        values = [row.get(key, math.nan) for row in history]
        if np.isfinite(values).any():
            axis.plot(trials, values, style if len(trials) < 60 else style[1:], label=name)
            drawn += values
    log_scale(axis, drawn)
    axis.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return with_legend(figure) if drawn else figure


@png
def prediction(problem: Problem, errors: Tensor) -> Figure:
    """Errors (2, length, n_measured) of the nominal and the learned model against the length of the free run."""
    labels = [label(problem, problem.state_names[i]) for i in problem.measured]
    figure, axes = panels(labels, "length of the prediction [s]", "RMS prediction error")
    for axis, columns in zip(axes, errors.permute(2, 0, 1), strict=True):
        for name, column in zip(("nominal", "learned"), columns, strict=True):
            axis.plot(problem.dt * torch.arange(1, len(column) + 1), column, label=name)
        axis.set_ylim(bottom=0)
    return with_legend(figure)


@png
def comparison(curves: Mapping[str, np.ndarray]) -> Figure:
    """Lowest, median and highest cost (3, n) of each named group of runs."""
    figure, (axis,) = panels(["cost"], "experiment", "Cost by experiment: median and range over seeds")
    for name, (low, median, high) in curves.items():
        (line,) = axis.plot(median, "o-" if len(median) < 60 else "-", markersize=4, label=name[:70])
        axis.fill_between(range(len(median)), low, high, color=line.get_color(), alpha=0.2, linewidth=0)
    log_scale(axis, np.concatenate([curve.ravel() for curve in curves.values()]))
    axis.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axis.legend(frameon=True, fontsize=8)
    return figure
