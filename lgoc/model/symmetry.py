"""Symmetries that g may share with the nominal model. Each one that holds carries the data to places never visited."""

import math
from dataclasses import dataclass

from torch import Tensor

from lgoc.numerics.arrays import eye, rms
from lgoc.numerics.dynamics import Dynamics

TURN = 2 * math.pi
PROOF = 5.0  # log marginal likelihood that a symmetry must gain


@dataclass(frozen=True)
class Symmetry:
    angles: frozenset[int] = frozenset()  # states in which g repeats after a turn
    mirror: bool = False  # g(−x, −u) = −g(x, u)

    def toggled(self, other: "Symmetry") -> "Symmetry":
        return Symmetry(self.angles ^ other.angles, self.mirror != other.mirror)

    @property
    def burden(self) -> float:
        return PROOF * (len(self.angles) + self.mirror)


def candidates(base: Dynamics, z: Tensor, t: Tensor, states: list[int], mirrored: bool = False) -> list[Symmetry]:
    """The single symmetries that the base model has, and that the rows z (n, nz) cover well enough to refute.

    If g is taken as `mirrored` already, that stays open to refutation whatever the rows.
    """
    values = base.step(z, t)
    nx, low, high = values.shape[1], z.amin(0), z.amax(0)
    slack = 1e-6 * rms(values - z[:, :nx]) + 1e-12 * rms(values)

    def holds(image: Tensor) -> bool:
        return bool(((image - values).abs() <= slack).all())

    turns = {i: TURN * eye(z.shape[1])[i] for i in states if TURN / 2 < high[i] - low[i] < 1000 * TURN}
    found = [Symmetry(frozenset([i])) for i, turn in turns.items() if holds(base.step(z + turn, t) - turn[:nx])]
    two_sided = high.minimum(-low) > 0.25 * high.maximum(-low)
    if mirrored or (two_sided.double().mean() >= 0.4 and holds(-base.step(-z, t))):
        found.append(Symmetry(mirror=True))
    return found
