"""From continuous to discrete time."""

from collections.abc import Callable

from torch import Tensor

from lgoc.errors import LgocError

Field = Callable[[Tensor, Tensor], Tensor]


def discretize(field: Field, dt: float, method: str = "rk4", substeps: int = 1) -> Field:
    """Turn ẋ = field(x, u) into x⁺ = f(x, u), with the input held for dt; `method` is "rk4" or "euler"."""
    if substeps < 1 or not dt > 0:
        raise LgocError(f"dt and substeps must be positive, got {dt} and {substeps}")
    h = dt / substeps

    def euler(x: Tensor, u: Tensor) -> Tensor:
        return x + h * field(x, u)

    def rk4(x: Tensor, u: Tensor) -> Tensor:
        k1 = field(x, u)
        k2 = field(x + h / 2 * k1, u)
        k3 = field(x + h / 2 * k2, u)
        k4 = field(x + h * k3, u)
        return x + h / 6 * (k1 + 2 * (k2 + k3) + k4)

    methods = {"rk4": rk4, "euler": euler}
    if method not in methods:
        raise LgocError(f"method must be 'rk4' or 'euler', got {method!r}")

    def step(x: Tensor, u: Tensor) -> Tensor:
        for _ in range(substeps):
            x = methods[method](x, u)
        return x

    return step
