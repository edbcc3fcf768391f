"""Learning-driven optimal control: improve a repeated task from few experiments, through a nominal model and a GP."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lgoc.costs import Cost, TrackingCost
    from lgoc.errors import DivergenceError, InfeasibleError, LgocError
    from lgoc.experiment import Plan
    from lgoc.learner import Learner
    from lgoc.model.settings import GP
    from lgoc.numerics.integrators import discretize
    from lgoc.optim.step_sizes import Armijo, Constant, Diminishing
    from lgoc.problem import Problem

__all__ = [
    "GP", "Armijo", "Constant", "Cost", "Diminishing", "DivergenceError", "InfeasibleError", "Learner", "LgocError",
    "Plan", "Problem", "TrackingCost", "discretize",
]  # fmt: skip

_MODULES = ["errors", "costs", "problem", "experiment", "numerics.integrators", "optim.step_sizes", "model.settings"]


def __getattr__(name: str) -> Any:
    # Names load on first use, so that commands which compute nothing never import torch.
    if name not in __all__:
        raise AttributeError(f"module 'lgoc' has no attribute {name!r}")
    modules = (import_module(f"lgoc.{module}") for module in [*_MODULES, "learner"])
    return next(getattr(module, name) for module in modules if hasattr(module, name))


def __dir__() -> list[str]:
    return __all__
