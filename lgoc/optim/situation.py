"""What an optimizer is given, and what it gives back."""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from lgoc.experiment import Experiment, Plan
from lgoc.model.identification import Identifier
from lgoc.problem import Problem


@dataclass
class Situation:
    identifier: Identifier
    trials: list[Experiment]  # of the current task, oldest first
    feedback: bool
    seed: int
    number: int  # of the trial to plan, which is k in the paper

    @property
    def problem(self) -> Problem:
        """The problem as modelled: the stated one, perhaps with actuator states."""
        return self.identifier.problem

    @cached_property
    def rng(self) -> np.random.Generator:
        """Seeded by the trial's number, so a resumed run draws the same."""
        return np.random.default_rng([self.seed, self.number])


@dataclass
class Proposal:
    plan: Plan
    stop_reason: str | None = None


class Optimizer(Protocol):
    def propose(self, situation: Situation) -> Proposal: ...
