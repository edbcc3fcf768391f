"""Step sizes β^k of (16)."""

from collections.abc import Callable
from dataclasses import dataclass

from lgoc.errors import LgocError


@dataclass(frozen=True)
class Line:
    """The model's cost along the descent direction. Using it spends no experiment."""

    cost: Callable[[float], float]  # at a step size, by a rollout of the model
    slope: float  # of that cost at zero
    guess: Callable[[], float]  # the step that is best if the dynamics are linear and the cost quadratic


StepSize = Callable[[int, Line], float]  # from the step's number k ≥ 1 and the line, to β^k


@dataclass(frozen=True)
class Constant:
    size: float = 0.1

    def __call__(self, k: int, line: Line) -> float:
        return self.size


@dataclass(frozen=True)
class Diminishing:
    """β^k = size / k^power; the defaults are the paper's."""

    size: float = 0.1
    power: float = 0.009

    def __call__(self, k: int, line: Line) -> float:
        return float(self.size / k**self.power)


@dataclass(frozen=True)
class Armijo:
    """Shrink the step until the model's cost falls by the `sufficient` share of what its slope promises."""

    shrink: float = 0.5
    sufficient: float = 1e-4

    def __post_init__(self) -> None:
        if not (0 < self.shrink < 1 and 0 < self.sufficient < 0.5):
            raise LgocError(f"Armijo needs 0 < shrink < 1 and 0 < sufficient < 0.5, got {self}")

    def accepts(self, change: float, size: float, slope: float) -> bool:
        return change <= self.sufficient * size * slope

    def __call__(self, k: int, line: Line) -> float:
        size, start = line.guess(), line.cost(0.0)
        smallest = 1e-6 * size
        while size > smallest:
            if self.accepts(line.cost(size) - start, size, line.slope):
                return size
            size *= self.shrink
        return 0.0


STEP_SIZES: dict[str, Callable[[], StepSize]] = {"armijo": Armijo, "constant": Constant, "diminishing": Diminishing}
