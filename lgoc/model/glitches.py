"""Gross outliers, found before any fit: a GP would learn them as dynamics before the smoother could object."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy import ndarray as Array
from torch import Tensor

LONGEST = 10  # readings in a row
HEIGHT = 10.0  # of a jump, over the signal's usual roughness and over that around it
AROUND = 12  # steps to each side that show what is usual


def mend(readings: Tensor, acting: Tensor, expected: Callable[[], Tensor]) -> Tensor:
    """The readings (n+1, ny), with each glitch replaced by a curve through its neighbours.

    A glitch jumps away and back within one step each. No jump in the acting inputs (n, nu) explains it, nor one in the
    steps (n, ny) that the nominal model has `expected`. Most logs have no jump, and so need no model.
    """
    if len(acting) < 3 * LONGEST:
        return readings
    mended = readings.clone()
    if not (suspects := dict(_jumps(np.ascontiguousarray(readings.numpy().T)))):
        return mended
    model = expected().numpy()
    for sensor, jumps in suspects.items():
        y = mended.numpy()[:, sensor]
        for start, stop in list(_glitches(np.diff(y), jumps, acting.numpy(), model[:, sensor])):
            rows = np.r_[max(0, start - 3) : start, stop : min(len(y), stop + 3)]
            curve = np.polynomial.Polynomial.fit(rows, y[rows], 3 if len(rows) > 4 else 1)
            y[start:stop] = curve(np.arange(start, stop))
    return mended


def _glitches(steps: Array, jumps: dict[int, float], acting: Array, expected: Array) -> Iterator[tuple[int, int]]:
    """The first row of each glitch of one sensor, and the row after it."""
    n, done, motion = len(steps), -1, np.abs(np.delete(steps, list(jumps))).max()
    for away, height in jumps.items():
        # At a glitching reading the model may expect anything, and a slight bend just before is no part of the jump.
        foreseen, huge = 0.3 < _height(expected, away) / height < 30, abs(height) > 4 * motion
        rebound = abs(jumps.get(away - 1, 0.0)) > 0.03 * abs(height) and away - 1 != done
        if away <= done or foreseen or rebound or (not huge and _kicked(acting, away)):
            continue
        offsets = np.cumsum([jumps.get(step, 0.0) for step in range(away, away + LONGEST + 1)])
        if len(back := np.flatnonzero(np.abs(offsets) < 0.25 * abs(height))):
            done = away + int(back[0])
            yield away + 1, done + 1
        elif huge:  # at either end, only one jump shows
            if away < LONGEST and done < 0:
                yield 0, away + 1
            elif away >= n - LONGEST:
                yield away + 1, n + 1
                return


def _jumps(signals: Array) -> Iterator[tuple[int, dict[int, float]]]:
    """Those of the signals (ny, n+1) with steps that tower over their neighbours; for each, which and by how much."""
    steps = np.diff(signals)
    rough, moves = np.abs(np.diff(steps)), np.abs(steps)
    quantum = np.where(moves > 0, moves, moves.max(1, keepdims=True)).min(1)  # at rest, it hides the noise
    least = HEIGHT * np.max([np.median(rough, 1), quantum, 1e-9 * np.abs(signals).max(1)], 0)
    bent = np.pad(rough, [(0, 0), (0, 1)]) + np.pad(rough, [(0, 0), (1, 0)]) > least[:, None]
    for sensor in np.flatnonzero(bent.any(1)).tolist():
        at = np.flatnonzero(bent[sensor])
        heights = _height(steps[sensor], at)
        at, heights = (part[np.abs(heights) > least[sensor]] for part in (at, heights))
        towers = np.abs(heights) > HEIGHT * np.median(_around(rough[sensor], at, AROUND), -1)
        if towers.any():
            yield sensor, dict(zip(at[towers].tolist(), heights[towers].tolist(), strict=True))


def _height(steps: Array, at: Array | int) -> Array:
    return steps[at] - np.median(_around(steps, at, 4), -1)


def _around(rows: Array, at: Array | int, reach: int) -> Array:
    """For each row `at`, a window of 2 · reach + 1 rows, which stays inside at the ends."""
    start = np.clip(at - reach, 0, len(rows) - 2 * reach - 1)
    return rows[np.add.outer(start, np.arange(2 * reach + 1))]


def _kicked(acting: Array, step: int) -> bool:
    """Whether an input jumped or bent sharply at this step or just before."""
    around, recent = _around(acting, step, AROUND), acting[max(0, step - 3) : step + 1]
    return any((np.abs(np.diff(recent, n, 0)) > 6 * np.median(np.abs(np.diff(around, n, 0)), 0)).any() for n in (1, 2))
