"""What the user states: the optimal control problem (3), with the nominal model of (2)."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from lgoc.costs import Cost, PathCost, TrackingCost
from lgoc.errors import LgocError
from lgoc.numerics.arrays import as_tensor, join, per_step, zeros
from lgoc.numerics.dynamics import Autograd, check_function
from lgoc.numerics.integrators import Field
from lgoc.numerics.riccati import forward

MAX_HORIZON = 1_000_000
MAX_SIGNALS = 256  # nx + (delay + 1) · nu
MAX_ENTRIES = 200_000_000  # horizon · signals², the numbers in one linearisation


class Problem:
    """A task that a machine repeats, and the nominal model x⁺ = dynamics(x, u) of that machine.

    Bounds are a number, one row or a row per step, with ±inf for a free component. `u_rate` bounds |du/dt| between
    commands. `measured` lists the states that have a sensor, and a command acts `delay` samples late. `n_inputs` is
    needed only where no other argument shows it.
    """

    nx: int
    nu: int
    dt: float
    horizon: int
    delay: int
    found_delay: int  # the part of it that the user did not state
    before: Tensor  # (nu,) what acts until the first command arrives; zero unless the data have shown otherwise
    stated: int  # of the nx states; an extended copy has more than the user stated
    decay: Tensor  # (nu,) per step, if the further states are lagging actuators; else empty
    u_min: Tensor  # (T, nu)
    u_max: Tensor
    x_min: Tensor  # (T+1, nx)
    x_max: Tensor
    u_rate: Tensor  # (nu,)
    u_init: Tensor | None
    has_input_bounds: bool
    has_state_bounds: bool
    measured: list[int]
    state_names: list[str]
    input_names: list[str]
    names: list[str]
    units: dict[str, str]
    steps: Tensor  # 0 … T−1
    objective: PathCost
    nominal: Autograd

    def __init__(
        self,
        dynamics: Field,
        x0: Any,
        horizon: int,
        dt: float,
        cost: TrackingCost | Cost,
        *,
        u_min: Any = None,
        u_max: Any = None,
        x_min: Any = None,
        x_max: Any = None,
        u_rate: Any = None,
        measured: Sequence[int] | None = None,
        delay: int = 0,
        u_init: Any = None,
        n_inputs: int | None = None,
        state_names: Sequence[str] | None = None,
        input_names: Sequence[str] | None = None,
        units: dict[str, str] | None = None,
    ) -> None:
        self.dynamics, self.cost = dynamics, cost
        self.x0 = as_tensor(x0, "x0")
        if self.x0.ndim != 1 or not len(self.x0) or not self.x0.isfinite().all():
            raise LgocError(f"x0 must be a vector of finite numbers, got {self.x0.tolist()}")
        if not isinstance(dt, Real) or not 0 < float(dt) < math.inf:
            raise LgocError(f"dt must be a positive number, got {dt!r}")
        if not isinstance(cost, TrackingCost | Cost):
            raise LgocError(f"cost must be a lgoc.TrackingCost or a lgoc.Cost, got {type(cost).__name__}")
        self.dt, self.horizon = float(dt), whole_number(horizon, "horizon", 1, MAX_HORIZON)
        self.delay = whole_number(delay, "delay", 0, self.horizon - 1)
        hints = [u_min, u_max, u_rate, u_init]
        if isinstance(cost, TrackingCost):
            hints = [cost.R, cost.u_ref, *hints]
        n_inputs = n_inputs or len(input_names or ()) or _count_inputs(hints, self.horizon)
        T, nx, nu = self.horizon, len(self.x0), whole_number(n_inputs, "n_inputs", 1, MAX_SIGNALS)
        self.nx, self.nu = nx, nu
        self.stated, self.decay, self.found_delay, self.before = nx, zeros(0), 0, zeros(nu)
        check_size(T, nx + (self.delay + 1) * nu)

        self.u_min, self.u_max = _bounds(u_min, u_max, "u", T, nu)
        self.x_min, self.x_max = _bounds(x_min, x_max, "x", T + 1, nx)
        self.has_input_bounds = bool(self.u_min.isfinite().any() or self.u_max.isfinite().any())
        self.has_state_bounds = bool(self.x_min.isfinite().any() or self.x_max.isfinite().any())
        self.u_rate = per_step(math.inf if u_rate is None else u_rate, "u_rate", 1, nu, finite=False)[0].clone()
        if not (self.u_rate > 0).all():
            raise LgocError(f"u_rate must be positive, got {self.u_rate.tolist()}")
        self.u_init = None if u_init is None else per_step(u_init, "u_init", T, nu).clone()
        if self.u_init is not None and ((self.u_init < self.u_min) | (self.u_init > self.u_max)).any():
            raise LgocError("u_init lies outside u_min and u_max")
        self.measured = indices(range(nx) if measured is None else measured, "measured", nx)
        if not self.measured:
            raise LgocError("measured must list at least one state")
        self.state_names = _names(state_names, "state_names", "x", nx)
        self.input_names = _names(input_names, "input_names", "u", nu)
        self.names, self.units = self.state_names + self.input_names, dict(units or {})
        if len({name.lower() for name in [*self.names, "time"]}) <= nx + nu:
            raise LgocError(f"signal names must differ from each other and from 'time', got {self.names}")

        self.objective = cost.bind(nx, nu, T)
        self.nominal = Autograd(dynamics, nx)
        self.steps = torch.arange(T)
        rest = self.at_rest()
        check_function(dynamics, self.x0, rest[0, nx:], "dynamics")
        try:
            finite = self.objective.value(rest).isfinite() and self.objective.gradient(rest).isfinite().all()
        except Exception as error:
            raise LgocError(f"the cost must be torch functions stage(x, u, t) and terminal(x): {error}") from error
        if not finite:
            raise LgocError("the cost or its gradient is NaN or inf at the start state")

    def at_rest(self) -> Tensor:
        """A path that stays at x0 under the reference input: a first guess, not a trajectory."""
        reference = self.objective.reference
        inputs = zeros(self.horizon, self.nu) if reference is None else reference[:-1, self.nx :]
        return join(self.x0.expand(self.horizon + 1, -1), inputs.clamp(self.u_min, self.u_max))

    def path(self, states: Tensor, commands: Tensor) -> Tensor:
        """The path of stated states (n+1, ·) under commands (n, nu), which act `delay` samples late."""
        n, nu = commands.shape
        acting = torch.cat([self.before.expand(self.delay, nu), commands])[:n] if self.delay else commands
        if len(self.decay):
            start, jacobian = self.x0[self.stated :], self.decay.diag().expand(n, -1, -1)
            actuators = start + forward(jacobian, (1 - self.decay) * (acting - start), zeros(n, 0, nu), zeros(n, 0))
            states = torch.cat([states, actuators], 1)
        return join(states, acting)

    def narrow(self, path: Tensor) -> Tensor:
        """The stated states and the inputs of a path that may have further states."""
        return torch.cat([path[:, : self.stated], path[:, -self.nu :]], 1)

    def commands(self, acting: Tensor) -> Tensor:
        """The commands for acting inputs (T, nu). The last ones act after the horizon, so they hold the last input."""
        return torch.cat([acting[self.delay :], acting[-1:].expand(self.delay, -1)]) if self.delay else acting

    def violation(self, path: Tensor) -> float:
        """The largest excess over a state bound after the start, as a share of that state's size."""
        if not self.has_state_bounds:
            return 0.0
        x, n = path[1:, : self.nx], len(path)
        low, high = self.x_min[1:n], self.x_max[1:n]
        excess = torch.maximum(low - x, x - high).clamp_min(0)
        # A bound of zero has no size of its own, so the motion lends it one.
        size = torch.where(x > high, high, low).abs().maximum(0.1 * (x.amax(0) - x.amin(0)))
        return float(torch.where(excess > 0, excess / size, 0.0).max())


def whole_number(value: Any, name: str, low: int, high: float) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise LgocError(f"{name} must be a whole number from {low} to {high:,}, got {value!r}")
    return int(value)


def indices(values: Sequence[int], name: str, size: int) -> list[int]:
    """Check a list of distinct positions below `size`."""
    values = values.tolist() if isinstance(values, Tensor) else values
    result = [whole_number(v, f"each entry of {name}", 0, size - 1) for v in values]
    if len(set(result)) < len(result):
        raise LgocError(f"{name} lists a component twice: {result}")
    return result


def within_limits(steps: int, signals: int) -> bool:
    return signals <= MAX_SIGNALS and steps <= MAX_HORIZON and steps * signals**2 <= MAX_ENTRIES


def check_size(steps: int, signals: int) -> None:
    if not within_limits(steps, signals):
        raise LgocError(
            f"{steps:,} steps of {signals} signals (nx + (delay + 1) · nu) exceed the size limit: at most "
            f"{MAX_HORIZON:,} steps, {MAX_SIGNALS} signals, and {MAX_ENTRIES:,} for steps · signals²"
        )


def _count_inputs(hints: list[Any], horizon: int) -> int:
    shapes = [as_tensor(hint, "an input bound or u_init").shape for hint in hints if hint is not None]
    return next((shape[-1] for shape in shapes if shape and shape != (horizon,)), 1)


def _bounds(low: Any, high: Any, name: str, steps: int, size: int) -> tuple[Tensor, Tensor]:
    low = per_step(-math.inf if low is None else low, f"{name}_min", steps, size, finite=False)
    high = per_step(math.inf if high is None else high, f"{name}_max", steps, size, finite=False)
    crossed = (low > high) | (low == math.inf) | (high == -math.inf)
    if crossed.any():
        raise LgocError(f"infeasible: {name}_min exceeds {name}_max in component {int(crossed.nonzero()[0, 1])}")
    return low.contiguous(), high.contiguous()


def _names(names: Sequence[str] | None, argument: str, prefix: str, size: int) -> list[str]:
    if names is not None and len(names) != size:
        raise LgocError(f"{argument} must have {size} entries, got {len(names)}")
    if names is not None and not all(str(name)[:1].isidentifier() and str(name).isprintable() for name in names):
        raise LgocError(f"{argument} must start with a letter, or a spreadsheet would run them; got {list(names)}")
    return [f"{prefix}{i}" for i in range(size)] if names is None else [str(name) for name in names]
