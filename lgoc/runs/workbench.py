"""What the rig's commands do to a run folder."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from lgoc.errors import LgocError
from lgoc.experiment import Experiment, checked
from lgoc.learner import Learner
from lgoc.problem import Problem
from lgoc.runs import diagnostics, figures, report
from lgoc.runs.board import Board
from lgoc.runs.logs import LogFormat, read_log
from lgoc.runs.status import align
from lgoc.runs.tables import read_bytes, write_table
from lgoc.storage import Folder, write_atomically

LONGEST_CHECK = 100  # steps


def _same(a: Experiment, b: Experiment) -> bool:
    """Whether two logs hold the same measurements, however they were saved. A trial may be the start of a seed."""
    n = min(len(a.commands), len(b.commands))
    first, second = (torch.cat([e.readings[:n], e.commands[:n]], 1) for e in (a, b))
    comparable = len(a.commands) == len(b.commands) or (a.trial is None) != (b.trial is None)
    return comparable and bool(((first - second).abs() <= 1e-9 * first.abs().amax(0)).all())


def _report_glitches(problem: Problem, experiment: Experiment) -> None:
    """Only the engineer can tell whether a spike was the sensor's or the machine's."""
    for state, column in zip(problem.measured, experiment.glitches.T, strict=True):
        if samples := column.nonzero()[:, 0].tolist():
            print(
                f"In {experiment.source.get('label', 'older data')}, {len(samples)} of the readings of "
                f"{problem.state_names[state]} were left out as glitches, the first at {samples[0] * problem.dt:g} s."
            )


@dataclass
class Workbench:
    folder: Folder
    learner: Learner
    form: LogFormat
    settings: Mapping[str, Any]

    def store(self, logs: Sequence[Path], trial: bool) -> None:
        """Put all the logs on disk, or none if one is refused. Nothing is computed from them yet."""
        learner, memory, accepted = self.learner, self.learner.memory, []
        unlearned = memory.pending[:] if self.folder.manifest()["next"] is None else []
        for path in logs:
            data = read_bytes(path)
            arrays = read_log(path, data, learner.problem, self.form, trial)
            try:
                (learner.tell if trial else learner.add_data)(*arrays)
            except LgocError as error:
                raise LgocError(f"{path}: {error}") from None
            new = memory.pending[-1]
            twin = next((e for e in memory.experiments + memory.pending[:-1] if _same(e, new)), None)
            if twin in unlearned:  # an interrupted command is being repeated, so just finish it
                memory.pending.pop()
                memory.rows = [row for row in memory.rows if row["trial"] != new.trial]
                continue
            if twin:
                known = f"{twin.source.get('label', 'data')} ({twin.source.get('name', 'no file')})"
                raise LgocError(f"{path}: this log was already told: all its rows equal those of {known}")
            seeds = sum(e.trial is None for e in memory.experiments + memory.pending + memory.withdrawn) - 1
            new.source = {"label": f"trial {new.trial}" if trial else f"seed{seeds}", "name": path.name}
            accepted.append((new, data))
        for new, data in accepted:
            new.source["copy"] = self.folder.put(data, ".csv")
            if trial:
                row = next(row for row in memory.rows if row["trial"] == new.trial)
                row["experiment_s"] = len(new.steps) * learner.problem.dt
        learner.save(self.folder.path)
        for new, _ in accepted:
            short = f", cut short after {len(new.steps)} of {learner.problem.horizon} steps"
            cut = trial and len(new.steps) < learner.problem.horizon - 1
            print(f"Stored {new.source['name']!r} as {new.source['label']}{short * cut}.", flush=True)

    def withdraw(self, label: str) -> None:
        memory = self.learner.memory
        told = {e.source.get("label", "").removeprefix("trial "): e for e in memory.experiments + memory.pending}
        if not label or label not in told:
            raise LgocError(f"there is no {label!r} to withdraw; the run holds {', '.join(told) or 'no logs'}")
        self.learner.withdraw(told[label])
        proposal, memory.proposal = memory.proposal, None  # on disk, plan.csv counts as out of date until `update`
        self.learner.save(self.folder.path)
        memory.proposal = proposal

    def update(self) -> None:
        """Learn what is pending, then write the plan and the reports."""
        learner, memory, folder = self.learner, self.learner.memory, self.folder.path
        rows: dict[Any, dict[str, float]] = {row["trial"]: row for row in memory.rows}
        fresh = [e for e in memory.pending if e.of_task and "model_error" not in rows[e.trial]]
        relearning, pending = not memory.experiments, memory.pending[:]
        if fresh:  # new logs are judged by a model of all that came before them
            split = memory.pending.index(fresh[0])
            memory.pending, later = memory.pending[:split], memory.pending[split:]
            learner.refit()
            memory.pending = later
        details = {e.trial: diagnostics.model_report(memory.identifier, e) for e in fresh}
        for trial, values in details.items():
            rows[trial]["model_error"] = values["model_error"]
        # The plan goes first: a stored run that claims to be up to date then always has its plan.csv.
        report.write_plan(folder / "plan.csv", learner.problem, learner.ask())
        learner.save(folder)
        for experiment in pending:
            _report_glitches(learner.problem, experiment)
        if memory.identifier.lag.delay:
            print(f"The logs show a delay of {memory.identifier.problem.delay} samples, and the plan allows for it.")
        first = 0 if relearning else min((trial or 0 for trial in details), default=learner.next_trial)
        board = Board(folder, first)
        try:
            for row in learner.history:
                if row["trial"] >= first:
                    board.scalars(details.get(int(row["trial"]), {}) | row, int(row["trial"]))
            report.publish(folder, learner, board, self.settings, learner.stop_reason)
        finally:
            board.close()

    def check(self, logs: Sequence[Path]) -> str:
        """Report and plot the prediction errors on logs, and leave the learner as it is."""
        problem, folder = self.learner.problem, self.folder.path
        arrays = [read_log(path, read_bytes(path), problem, self.form, trial=False) for path in logs]
        experiments = [Experiment(*checked(problem, *pair)) for pair in arrays]
        length = max(1, min(LONGEST_CHECK, *(len(e.commands) // 2 for e in experiments)))
        self.learner.refit()
        errors = diagnostics.prediction_errors(self.learner.memory.identifier, experiments, length)
        names = [problem.state_names[i] for i in problem.measured]
        header = ["steps", *(f"{name} {model}" for name in names for model in ("nominal", "learned"))]
        rows = [[steps, *row] for steps, row in enumerate(errors[:, 1:].permute(1, 2, 0).flatten(1).tolist(), 1)]
        write_table(folder / "check.csv", header, rows)
        write_atomically(folder / "check.png", figures.prediction(problem, errors[:, 1:]))
        table = [["state", "steps ahead", "nominal", "learned"]]
        for i, name in enumerate(names):
            for steps in sorted({0, 1, min(10, length), length}):
                cells = (f"{e:.4g}" for e in errors[:, steps, i])
                table.append([figures.label(problem, name), str(steps or "1, in motion"), *cells])
        return f"RMS prediction error\n{align(table)}\nAll lengths: {folder / 'check.csv'}, {folder / 'check.png'}"
