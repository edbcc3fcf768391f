"""From a logger's file to samples on the problem's time grid."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from lgoc.errors import LgocError
from lgoc.problem import MAX_HORIZON, Problem
from lgoc.runs.tables import read_bytes, read_columns

LONG_GAP = 6.5  # sample times; up to five samples in a row may be missing


@dataclass(frozen=True)
class LogFormat:
    """`columns` maps a signal, or "time", to a column's name or to {column, scale, offset}; by default names agree."""

    columns: Mapping[str, Any] = field(default_factory=dict)
    trigger: str | None = None  # the run starts at the first row where this column is not zero

    def read(self, path: Path, data: bytes, signals: Sequence[str], units: Mapping[str, str]) -> tuple[np.ndarray, ...]:
        """Times from the start (n,), signals (n, len(signals)) and line numbers (n,) of the complete rows."""
        names, scales, offsets = [], [], []
        for signal in ["time", *signals]:
            entry = self.columns.get(signal, {})
            entry = entry if isinstance(entry, Mapping) else {"column": entry}
            if set(entry) - {"column", "scale", "offset"}:
                raise LgocError(f"log.columns.{signal} may have column, scale and offset; got {', '.join(entry)}")
            name, unit = str(entry.get("column", signal)), {"time": "s", **units}.get(signal)
            # A unit in the header is accepted only where it cannot contradict the config.
            names.append([name, f"{name} [{unit}]", f"{name} ({unit})"] if unit and "scale" not in entry else [name])
            scales.append(float(entry.get("scale", 1)))
            offsets.append(float(entry.get("offset", 0)))
        values, lines = read_columns(path, data, names + ([[self.trigger]] if self.trigger else []))
        if self.trigger:
            on = np.flatnonzero(np.nan_to_num(values[:, -1]))
            if not len(on):
                raise LgocError(f"{path}: the trigger column {self.trigger!r} never leaves zero")
            values, lines = values[on[0] : on[-1] + 1, :-1], lines[on[0] : on[-1] + 1]
        values = values * scales + offsets
        if not (present := np.isfinite(values).any(0)).all():
            raise LgocError(f"{path}: the column {names[present.argmin()][0]!r} holds no number")
        if not np.isfinite(values[0, 0]):
            raise LgocError(f"{path}, row {lines[0]}: the first row has no time, so the start is unknown")
        start = 0.0 if not self.trigger and values[0, 0] < 0 <= np.nanmax(values[:, 0]) else values[0, 0]
        keep = np.isfinite(values).all(1) & np.append(True, (values[1:] != values[:-1]).any(1))
        values, lines = values[keep], lines[keep]
        time = values[:, 0] - start
        if len(time) < 2:
            raise LgocError(f"{path}: fewer than two complete rows")
        if len(back := np.flatnonzero(np.diff(time) <= 0)):
            before, after = values[back[0] : back[0] + 2, 0]
            how = "runs backwards" if after < before else "stands still"
            raise LgocError(f"{path}, row {lines[back[0] + 1]}: time {how}, from {before:.9g} to {after:.9g} s")
        if time[0] > 0:
            raise LgocError(f"{path}, row {lines[0]}: the rows before this one lack a value, so the start is unknown")
        first = np.flatnonzero(time <= 0)[-1]
        return time[first:], values[first:, 1:], lines[first:]


def read_log(path: Path, data: bytes, problem: Problem, form: LogFormat, trial: bool) -> tuple[np.ndarray, np.ndarray]:
    """Readings (n+1, n_measured) and commands (n+1, nu) at the samples; a trial ends at the horizon."""
    signals = [problem.state_names[i] for i in problem.measured] + problem.input_names
    if unknown := set(form.columns) - {"time", *problem.names}:
        raise LgocError(
            f"log.columns names {', '.join(sorted(unknown))}, but the signals are time, {', '.join(signals)}"
        )
    time, values, lines = form.read(path, data, signals, problem.units)
    dt, T, rows = problem.dt, problem.horizon, len(time)
    if rows < 2:
        raise LgocError(f"{path}: fewer than two complete rows after the start")
    steps = np.diff(time)
    period = steps[steps < 1.5 * np.median(steps)].mean()
    # A faster logger is fine, but a row per step of the plan at another rate means that the plan ran at that rate.
    one_row_a_step = trial and abs(rows - T - 0.5) < 1 and abs(time[-1] / (rows - 1) / dt - 1) > 0.02 + 1 / rows
    if period > 1.05 * dt or one_row_a_step or time[-1] < dt / 2:
        raise LgocError(
            f"{path}, rows {lines[0]} to {lines[-1]}: the sample time is {period:.6g} s, but the config has dt = "
            f"{dt:.6g} s. If time is in another unit, give it a scale under plant.log.columns"
        )
    used = np.searchsorted(time, (T - 0.5) * dt) + 1 if trial else rows
    if len(gaps := np.flatnonzero(steps[: used - 1] > LONG_GAP * dt)):
        gap = steps[gaps[0]]
        raise LgocError(
            f"{path}, row {lines[gaps[0] + 1]}: a gap of {gap:.6g} s ({gap / dt:.0f} samples) before this row"
        )
    count = min(int((time[-1] + period / 2) / dt) + 1, T + 1 if trial else MAX_HORIZON + 2)
    return _resample(time, values, len(problem.measured), period, dt * np.arange(count + 1))


def _resample(time: np.ndarray, values: np.ndarray, states: int, period: float, grid: np.ndarray) -> tuple[Any, Any]:
    """One rule for jitter, faster loggers and dropped rows: states are interpolated, held inputs are averaged."""
    dt = grid[1]
    nearest = np.rint(time / dt) * dt
    time = np.where(np.abs(time - nearest) < 1e-3 * period, nearest, time)  # undo the rounding of printed times
    pieces = np.clip(np.floor(np.diff(time) / period + 0.25), 1, 1000).astype(int)
    filled = np.interp(np.arange(pieces.sum() + 1), np.append(0, pieces.cumsum()), time)
    held = _interpolate(filled, time, values[:, states:])
    edges = np.append(filled, max(filled[-1], grid[-1]) + dt)
    area = np.vstack([0 * held[:1], (held * np.diff(edges)[:, None]).cumsum(0)])
    mean = np.diff(_interpolate(grid, edges, area), axis=0) / dt
    row = np.searchsorted(filled, grid[:-1], "right") - 1
    commands = np.where((edges[row + 1] >= grid[1:])[:, None], held[row], mean)
    return _interpolate(grid[:-1], time, values[:, :states]), commands


def _interpolate(at: np.ndarray, time: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.column_stack([np.interp(at, time, column) for column in values.T])


def read_reference(
    file: str, signals: Sequence[str], dt: float, rows: int, columns: Mapping[str, Any] | None = None
) -> np.ndarray:
    """A reference (rows, len(signals)) from a table with a time column, interpolated to the samples."""
    path = Path(file)
    time, values, lines = LogFormat(columns or {}).read(path, read_bytes(path), signals, {})
    if time[-1] < (rows - 2.001) * dt:
        raise LgocError(
            f"{path}, row {lines[-1]}: the reference ends at {time[-1]:.6g} s, before {(rows - 1) * dt:.6g} s"
        )
    return _interpolate(dt * np.arange(rows), time, values)
