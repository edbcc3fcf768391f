"""Algorithm 2 as ask and tell: run an experiment, append its data, refit the model, improve the input."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from typing import Any

import torch
from torch import Tensor

from lgoc import checkpoint
from lgoc.errors import LgocError
from lgoc.experiment import Experiment, Plan, as_run, checked
from lgoc.memory import Memory
from lgoc.model.identification import first_estimate
from lgoc.model.learned import LearnedModel
from lgoc.numerics.arrays import as_tensor
from lgoc.optim.situation import Proposal, Situation
from lgoc.options import Options, revive
from lgoc.problem import Problem
from lgoc.storage import Folder


class Learner:
    """Improves a plan for `problem` from the experiments that it is told. The keywords are those of `Options`.

    Telling only checks and appends. The learning happens when a result is next needed, so data can be saved first.
    """

    def __init__(self, problem: Problem, **options: Any) -> None:
        self.problem, self.options = problem, Options(**options)
        self.optimizer = self.options.build_optimizer(problem)
        self.memory = Memory(self.options.build_identifier(problem))

    def ask(self) -> Plan:
        """The plan for the next experiment. It stays the same until more data are told."""
        self.memory.issued = self.step().plan
        return self.memory.issued.copy()

    def tell(self, states: Any, inputs: Any, *, target_noise: Tensor | None = None) -> None:
        """Append a trial: measured states (T+1, n_measured) and commanded inputs (T, nu).

        A trial that was cut short has fewer rows, or NaN from some row on. `target_noise` (T, nx) is added to the
        GP's targets, as ε in (11), for simulations that follow the paper.
        """
        rows = self.memory.rows
        with self._timed():
            readings, commands = checked(self.problem, states, inputs, self.problem.horizon)
            plan, number = as_run(self.problem, self.memory.issued, readings, commands), self.next_trial
            self._append(Experiment(readings, commands, number, plan, self.problem.x0, target_noise=target_noise))
            rows.append({"trial": number, "cost": math.nan, "experiment_s": math.nan, "learn_s": 0.0, **plan.info})

    def add_data(self, states: Any, inputs: Any) -> None:
        """Append a log of any length and start that is no trial of this task."""
        self._append(Experiment(*checked(self.problem, states, inputs)))

    def _append(self, experiment: Experiment) -> None:
        first_estimate(self.memory.identifier.problem, experiment)
        self.memory.pending.append(experiment)
        self.memory.proposal = None

    def refit(self) -> None:
        """Condition the GP (9) on the data set, extended by the observations (11) of the pending experiments."""
        memory = self.memory
        if memory.pending:
            with self._timed():
                for experiment in memory.identifier.update(memory.experiments, memory.pending):
                    if experiment.of_task:
                        memory.record(experiment)
                memory.experiments, memory.pending = memory.experiments + memory.pending, []
                if self.options.keep:
                    memory.thin(self.options.keep)

    def step(self) -> Proposal:
        """Improve the input on nominal + GP: by (15) and (16), or by solving (14)."""
        trials, memory, options = self.trials, self.memory, self.options
        if memory.proposal is None:
            with self._timed():
                situation = Situation(memory.identifier, trials, options.feedback, options.seed, len(memory.rows))
                proposal = self.optimizer.propose(situation)
                memory.proposal = Proposal(proposal.plan.narrow(self.problem), proposal.stop_reason)
        return memory.proposal

    @contextmanager
    def _timed(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        if self.memory.rows:
            self.memory.rows[-1]["learn_s"] += time.perf_counter() - began

    @property
    def next_trial(self) -> int:
        return int(self.memory.rows[-1]["trial"]) + 1 if self.memory.rows else 0

    @property
    def trials(self) -> list[Experiment]:
        """The trials of the current task, with their estimated paths and costs."""
        self.refit()
        return [e for e in self.memory.experiments if e.of_task]

    @property
    def model(self) -> LearnedModel:
        self.refit()
        return self.memory.identifier.model

    @property
    def history(self) -> list[dict[str, float]]:
        """A row per trial: its number, cost, bound violation, computing time, and what the optimizer noted."""
        self.refit()
        return self.memory.rows

    @property
    def best_trial(self) -> Experiment | None:
        self.refit()
        return self.memory.best

    @property
    def best(self) -> Plan | None:
        """The best plan tried; None before the first whole trial."""
        trial = self.best_trial
        return trial.plan.copy() if trial and trial.plan else None

    @property
    def stop_reason(self) -> str | None:
        """Why a further experiment is not worth running, or None. `ask` works either way."""
        return self.step().stop_reason if self.memory.rows else None

    def predict(self, states: Any, inputs: Any) -> Tensor:
        """Next states (n, nx) under nominal + GP, (12), for full states (n, nx) and acting inputs (n, nu)."""
        x, u, nx, nu = as_tensor(states, "states"), as_tensor(inputs, "inputs"), self.problem.nx, self.problem.nu
        if x.shape[-1:] != (nx,) or u.numel() * nx != x.numel() * nu or (nu > 1 and u.shape[-1] != nu):
            raise LgocError(f"need states (n, {nx}) and inputs (n, {nu}), got {tuple(x.shape)} and {tuple(u.shape)}")
        # Actuators that were found to lag are taken as settled.
        z = torch.cat([x.reshape(-1, nx), *[u.reshape(-1, nu)] * (1 + (self.model.nx > nx))], 1)
        return self.model.typical(z)[:, :nx].reshape(x.shape) if len(z) else x

    def withdraw(self, experiment: Experiment) -> None:
        """Take back an experiment and relearn from the others. A saved folder keeps its file."""
        memory = self.memory
        if memory.thinned:
            raise LgocError("this run kept most trials as sums only, so none can be taken back")
        told = memory.experiments + memory.pending
        memory.identifier, memory.experiments, memory.pending = self.options.build_identifier(self.problem), [], []
        memory.rows, memory.proposal = [row for row in memory.rows if row["trial"] != experiment.trial], None
        memory.withdrawn.append(experiment)
        for other in told:
            if other is not experiment:
                self._append(other)
        if experiment is told[-1] and experiment.of_task and experiment.plan:  # its plan still awaits the right log
            memory.proposal = Proposal(experiment.plan)

    def save(self, folder: str | PathLike[str]) -> None:
        """Store all data and the state of learning, atomically. A folder that holds other experiments is refused."""
        checkpoint.save(self.memory, self.options, Folder(folder))

    @classmethod
    def load(cls, folder: str | PathLike[str], problem: Problem, **options: Any) -> "Learner":
        """Continue a saved learner. If the problem or an option has changed, all is relearned from the raw data."""
        manifest = Folder(folder).verified()
        learner = cls(problem, **revive(manifest["options"], options))
        checkpoint.restore(learner.memory, learner.options, Folder(folder), manifest)
        return learner
