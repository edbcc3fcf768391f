"""Everything that a learner knows, as opposed to how it learns."""

import math
from dataclasses import dataclass, field

from lgoc.experiment import Experiment, Plan
from lgoc.model.identification import Identifier
from lgoc.optim.review import PATIENCE
from lgoc.optim.situation import Proposal


@dataclass
class Memory:
    identifier: Identifier
    experiments: list[Experiment] = field(default_factory=list)  # learned, in the order told
    pending: list[Experiment] = field(default_factory=list)  # told, not yet learned
    withdrawn: list[Experiment] = field(default_factory=list)
    rows: list[dict[str, float]] = field(default_factory=list)  # one per trial
    issued: Plan | None = None  # the plan last handed out
    proposal: Proposal | None = None  # the next plan, while it is up to date
    files: set[str] = field(default_factory=set)  # every experiment file that was loaded or saved

    @property
    def thinned(self) -> bool:
        """Whether some experiments live on in the GP's sums alone."""
        return len(self.experiments) < self.identifier.seen

    @property
    def best(self) -> Experiment | None:
        """The cheapest whole trial among those that kept the state bounds, or else came closest to it."""
        return min((e for e in self.experiments if math.isfinite(e.cost)), key=lambda e: e.rank, default=None)

    def thin(self, keep: int) -> None:
        """Beyond the first `keep` experiments, hold on to the best, and to as many recent ones as show a stall."""
        best, recent = self.best, len(self.experiments) - PATIENCE - 1
        self.experiments = [e for i, e in enumerate(self.experiments) if i < keep or i >= recent or e is best]

    def record(self, trial: Experiment) -> None:
        """Bring a trial's row up to date with its latest estimate."""
        row = next(row for row in reversed(self.rows) if row["trial"] == trial.trial)
        row.update(cost=trial.cost, violation=trial.violation)
