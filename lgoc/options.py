"""The choices that configure a learner."""

import math
from dataclasses import asdict, dataclass, fields
from typing import Any

from lgoc.errors import LgocError
from lgoc.model.identification import Identifier
from lgoc.model.learned import LearnedModel
from lgoc.model.settings import GP
from lgoc.numerics.dynamics import Autograd, Dynamics, check_function
from lgoc.numerics.integrators import Field
from lgoc.optim.gauss_newton import GaussNewton
from lgoc.optim.gradient import Gradient
from lgoc.optim.situation import Optimizer
from lgoc.optim.step_sizes import STEP_SIZES, Armijo, Constant, Diminishing, StepSize
from lgoc.problem import Problem, whole_number

_STORABLE = {kind.__name__: kind for kind in (GP, Armijo, Constant, Diminishing)}
_CUSTOM = "custom"


@dataclass(frozen=True)
class Options:
    model: str | GP | Field | Dynamics = "gp"  # or "nominal"; dynamics given here replace the nominal ones, with no GP
    optimizer: str = "gauss_newton"  # or "gradient"
    step_size: str | StepSize = "armijo"
    feedback: bool = True
    smooth: bool = True  # estimate the states if the readings look noisy
    seed: int = 0
    keep: int | None = None  # for long simulations: after this many experiments, freeze the hyperparameters and thin

    def __post_init__(self) -> None:
        if self.model == "gp":
            object.__setattr__(self, "model", GP())
        if isinstance(self.step_size, str) and self.step_size in STEP_SIZES:
            object.__setattr__(self, "step_size", STEP_SIZES[self.step_size]())
        whole_number(self.seed, "seed", 0, 2**63 - 1)
        if self.keep is not None:
            whole_number(self.keep, "keep", 1, math.inf)
        for name in ("feedback", "smooth"):
            if getattr(self, name) not in (True, False):
                raise LgocError(f"{name} must be true or false, got {getattr(self, name)!r}")

    def build_identifier(self, problem: Problem) -> Identifier:
        return Identifier(problem, self._model(problem), self.smooth)

    def _model(self, problem: Problem) -> LearnedModel:
        model = self.model
        if isinstance(model, GP):
            return LearnedModel(problem, problem.nominal, model)
        if model == "nominal":
            return LearnedModel(problem, problem.nominal, None)
        if isinstance(model, Dynamics):
            return LearnedModel(problem, model, None)
        if not callable(model):
            raise LgocError(f"model must be 'gp', 'nominal', a lgoc.GP or, as an oracle, true dynamics; got {model!r}")
        check_function(model, problem.x0, problem.at_rest()[0, problem.nx :], "model")
        return LearnedModel(problem, Autograd(model, problem.nx), None)

    def build_optimizer(self, problem: Problem) -> Optimizer:
        step_size = self.step_size
        if not callable(step_size):
            raise LgocError(f"step_size must be one of {', '.join(STEP_SIZES)} or a function, got {step_size!r}")
        if self.optimizer == "gradient":
            if problem.has_state_bounds:
                raise LgocError("a gradient step cannot keep state bounds: use the gauss_newton optimizer")
            return Gradient(step_size)
        if self.optimizer != "gauss_newton":
            raise LgocError(f"optimizer must be 'gauss_newton' or 'gradient', got {self.optimizer!r}")
        if not isinstance(step_size, Armijo):
            raise LgocError(
                "gauss_newton solves the learned problem with a line search and has no use for a schedule: "
                "choose step_size=armijo, or optimizer=gradient"
            )
        return GaussNewton(step_size)

    def describe(self) -> dict[str, Any]:
        """As plain data for JSON. Code is never stored, only noted as custom."""
        return {field.name: _describe(getattr(self, field.name)) for field in fields(self)}


def _describe(value: Any) -> Any:
    if type(value) in _STORABLE.values():
        return {"type": type(value).__name__, **{name: _describe(part) for name, part in asdict(value).items()}}
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, list | tuple | range):
        return [_describe(part) for part in value]
    return value if isinstance(value, str | int | float | None) else _CUSTOM


def revive(described: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Keywords for `Options`: the given ones, and the described ones for the rest."""
    options = dict(given)
    for name, value in described.items():
        if name in given:
            continue
        if value == _CUSTOM or (isinstance(value, dict) and _CUSTOM in value.values()):
            raise LgocError(f"this run used your own code as {name}, and code is never stored: pass {name}= again")
        if isinstance(value, dict):
            value = _STORABLE[value["type"]](**{key: part for key, part in value.items() if key != "type"})
        options[name] = value
    return options
