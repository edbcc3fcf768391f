"""Algorithm 2 as ask and tell: run an experiment, append its data, refit the model, improve the input."""

import math
import time
from os import PathLike
from typing import Any

import torch
from torch import Tensor

from lgoc import checkpoint
from lgoc.errors import LgocError
from lgoc.experiment import Experiment, Plan, as_run, checked
from lgoc.model.identification import Identifier, first_estimate
from lgoc.model.learned import LearnedModel
from lgoc.numerics.arrays import as_tensor
from lgoc.optim.situation import Proposal, Situation
from lgoc.options import Options
from lgoc.problem import Problem


class Learner:
    """Improves a plan for `problem` from the experiments that it is told. The keywords are those of `Options`.

    Telling only checks and appends. The learning happens when a result is next needed, so data can be saved first.
    """

    def __init__(self, problem: Problem, **options: Any) -> None:
        self.problem, self.options = problem, Options(**options)
        self.optimizer = self.options.build_optimizer(problem)
        self.identifier = Identifier(problem, self.options.build_model(problem), self.options.smooth)
        self.experiments: list[Experiment] = []  # learned, in the order told
        self.pending: list[Experiment] = []  # told, not yet learned
        self.issued: Plan | None = None  # the plan last handed out
        self.proposal: Proposal | None = None  # the next plan, while it is up to date
        self.rows: list[dict[str, float]] = []  # one per trial

    def ask(self) -> Plan:
        """The plan for the next experiment. It stays the same until more data are told."""
        self.issued = self._propose().plan
        return self.issued.copy()

    def tell(self, states: Any, inputs: Any, *, target_noise: Any = None) -> None:
        """Append a trial: measured states (T+1, n_measured) and commanded inputs (T, nu).

        A trial that was cut short has fewer rows, or NaN from some row on. `target_noise` (T, nx) is added to the
        GP's targets, as ε in (11), for simulations that follow the paper.
        """
        readings, commands = checked(self.problem, states, inputs, self.problem.horizon)
        number = int(self.rows[-1]["trial"]) + 1 if self.rows else 0
        plan = as_run(self.problem, self.issued, readings, commands)
        self._append(Experiment(readings, commands, number, plan, self.problem.x0, target_noise=target_noise))
        self.rows.append({"trial": number, "cost": math.nan, "learn_s": 0.0, **plan.info})

    def add_data(self, states: Any, inputs: Any) -> None:
        """Append a log of any length and start that is no trial of this task."""
        self._append(Experiment(*checked(self.problem, states, inputs)))

    def _append(self, experiment: Experiment) -> None:
        first_estimate(self.problem, experiment)
        self.pending.append(experiment)
        self.proposal = None

    def _learn(self) -> None:
        """Refit the GP (9) on the data set that the pending experiments extend."""
        if self.pending:
            began = time.perf_counter()
            assessed = self.identifier.update(self.experiments, self.pending)
            self.experiments, self.pending = self._thinned(self.experiments + self.pending), []
            for experiment in assessed:
                row = next((row for row in reversed(self.rows) if row["trial"] == experiment.trial), {})
                row.update(cost=experiment.cost, violation=experiment.violation)
            self._charge(began)

    def _propose(self) -> Proposal:
        """Improve the input on nominal + GP: by (15) and (16), or by solving (14)."""
        self._learn()
        if self.proposal is None:
            began, options = time.perf_counter(), self.options
            situation = Situation(self.problem, self.identifier, self.trials, options.feedback, options.seed, len(self.rows))
            self.proposal = self.optimizer.propose(situation)
            self._charge(began)
        return self.proposal

    def _charge(self, began: float) -> None:
        if self.rows:
            self.rows[-1]["learn_s"] += time.perf_counter() - began

    def _thinned(self, experiments: list[Experiment]) -> list[Experiment]:
        """With `keep` set, later trials live on in the GP's sums; only the best and the latest few stay whole."""
        keep = self.options.keep
        if keep is None:
            return experiments
        best = min(experiments, key=lambda e: e.rank)
        return [e for i, e in enumerate(experiments) if i < keep or e is best or i >= len(experiments) - 7]

    @property
    def trials(self) -> list[Experiment]:
        """The trials of the current task, with their estimated paths and costs."""
        self._learn()
        return [e for e in self.experiments if e.of_task]

    @property
    def model(self) -> LearnedModel:
        self._learn()
        return self.identifier.model

    @property
    def history(self) -> list[dict[str, float]]:
        """A row per trial: its number, cost, bound violation, computing time, and what the optimizer noted."""
        self._learn()
        return self.rows

    @property
    def best_trial(self) -> Experiment | None:
        """The cheapest whole trial among those that kept the state bounds, or else came closest to it."""
        return min((e for e in self.trials if math.isfinite(e.cost)), key=lambda e: e.rank, default=None)

    @property
    def best(self) -> Plan | None:
        """The best plan tried; None before the first whole trial."""
        trial = self.best_trial
        return trial.plan.copy() if trial and trial.plan else None

    @property
    def stop_reason(self) -> str | None:
        """Why a further experiment is not worth running, or None. `ask` works either way."""
        return self._propose().stop_reason if self.rows else None

    def predict(self, states: Any, inputs: Any) -> Tensor:
        """Next states (n, nx) under nominal + GP, (12), for full states (n, nx) and acting inputs (n, nu)."""
        x, u, nx, nu = as_tensor(states, "states"), as_tensor(inputs, "inputs"), self.problem.nx, self.problem.nu
        if x.shape[-1:] != (nx,) or u.numel() * nx != x.numel() * nu or (nu > 1 and u.shape[-1] != nu):
            raise LgocError(f"need states (n, {nx}) and inputs (n, {nu}), got {tuple(x.shape)} and {tuple(u.shape)}")
        z = torch.cat([x.reshape(-1, nx), u.reshape(-1, nu)], 1)
        return self.model.step(z, torch.full((len(z),), -1)).reshape(x.shape) if len(z) else x

    def save(self, folder: str | PathLike[str]) -> None:
        """Store all data and the state of learning, atomically. A folder that holds other experiments is refused."""
        checkpoint.save(self, folder)

    @classmethod
    def load(cls, folder: str | PathLike[str], problem: Problem, **options: Any) -> "Learner":
        """Continue a saved learner. If the problem or an option has changed, all is relearned from the raw data."""
        return checkpoint.load(cls, folder, problem, options)
