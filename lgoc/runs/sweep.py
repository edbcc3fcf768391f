"""The jobs of a sweep, grouped by everything but the seed."""

import csv
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lgoc.errors import LgocError
from lgoc.storage import write_atomically


def mark_failed(folder: Path, message: str) -> None:
    """Leave a summary for a job that failed before it could write its own."""
    if not (folder / "summary.json").exists():
        write_atomically(folder / "summary.json", json.dumps({"stop_reason": f"failed: {message}"}).encode())


@dataclass
class Job:
    overrides: dict[str, str]
    costs: list[float]
    summary: dict[str, Any]

    @property
    def failure(self) -> str | None:
        reason = str(self.summary.get("stop_reason", "failed: did not finish"))
        return reason.removeprefix("failed: ") if reason.startswith("failed") else None

    def result(self, name: str) -> float:
        """A failed job ranks last."""
        value = self.summary.get(name)
        return math.inf if self.failure or value is None else float(value)


def read_sweep(folder: Path) -> dict[str, list[Job]]:
    """Jobs by the overrides in which they differ, seeds aside."""
    jobs = []
    for recipe in sorted(folder.rglob("recipe.json")):
        history, summary = recipe.with_name("history.csv"), recipe.with_name("summary.json")
        overrides = dict(word.lstrip("+").partition("=")[::2] for word in json.loads(recipe.read_bytes())["overrides"])
        rows = csv.DictReader(history.read_text().splitlines()) if history.exists() else []
        costs = [float(row["cost"]) for row in rows]
        jobs.append(Job(overrides, costs, json.loads(summary.read_bytes()) if summary.exists() else {}))
    if not jobs:
        raise LgocError(f"{folder} holds no runs")
    keys = dict.fromkeys(key for job in jobs for key in job.overrides if key != "seed")
    varied = [key for key in keys if len({job.overrides.get(key) for job in jobs}) > 1]
    groups: dict[str, list[Job]] = {}
    for job in jobs:
        name = " ".join(f"{key}={job.overrides[key]}" for key in varied if key in job.overrides)
        groups.setdefault(name or "default", []).append(job)
    return groups


def ranking(groups: dict[str, list[Job]], by: str) -> list[dict[str, Any]]:
    """A row of medians over seeds for each group, best first."""
    rows = []
    for name, jobs in groups.items():
        failures = [job.failure for job in jobs if job.failure]
        medians = {
            key: float(np.median([job.result(key) for job in jobs]))
            for key in ("best_cost", "total_cost", "gap", "experiments", "learn_s")
        }
        rows.append(
            {
                "setting": name,
                "runs": len(jobs),
                "failed": len(failures),
                **medians,
                "failure": next(iter(failures), ""),
            }
        )
    rows.sort(key=lambda row: (row[by], row["failed"]))
    return [{"rank": rank, **row} for rank, row in enumerate(rows, 1)]


def curves(jobs: Sequence[Job]) -> np.ndarray:
    """Lowest, median and highest cost (3, n) by experiment. A run that stopped early goes on at its best cost."""
    length = max(len(job.costs) for job in jobs)
    costs = np.array([job.costs + [job.result("best_cost")] * (length - len(job.costs)) for job in jobs])
    return np.stack([costs.min(0), np.median(costs, 0), costs.max(0)])
