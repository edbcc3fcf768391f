"""The paper's update: one step (16) along the adjoint direction (15), taken at the measured trajectory."""

import math
from dataclasses import dataclass
from numbers import Real

import torch

from lgoc.errors import DivergenceError, LgocError
from lgoc.experiment import Plan
from lgoc.numerics.arrays import zeros
from lgoc.numerics.dynamics import Shifted
from lgoc.numerics.riccati import energy
from lgoc.numerics.rollout import follow_linear, rollout
from lgoc.optim import feedback
from lgoc.optim.adjoint import descent_direction
from lgoc.optim.gauss_newton import GaussNewton
from lgoc.optim.situation import Proposal, Situation
from lgoc.optim.step_sizes import Armijo, Line, StepSize


@dataclass(frozen=True)
class Gradient:
    step_size: StepSize

    def propose(self, situation: Situation) -> Proposal:
        if not situation.trials:
            return GaussNewton(Armijo()).propose(situation)
        problem, trial, k = situation.problem, situation.trials[-1], situation.number
        if math.isinf(trial.cost):
            raise DivergenceError(
                f"the plant diverged or was cut short in trial {trial.trial}, after {len(trial.steps)} of "
                f"{problem.horizon} steps; the gradient method needs whole trials. Use a smaller step size, feedback, "
                "or the gauss_newton optimizer"
            )
        T, nx, nu, path = problem.horizon, problem.nx, problem.nu, trial.whole
        value, jacobian = situation.identifier.model.along(trial)
        jacobian, gains = jacobian.contiguous(), zeros(T, nu, nx)
        if situation.feedback:
            gains, refusal = feedback.design(situation, path, jacobian, problem.objective.hessian(path))
            if refusal:
                raise LgocError(refusal)
            # A saturated input does not answer to its gain.
            gains = gains * ((problem.u_min < trial.commands) & (trial.commands < problem.u_max))[..., None]
        direction = descent_direction(problem.objective, path, jacobian, gains, problem.delay)
        if problem.has_input_bounds:  # an input that presses against its bound has no slope to follow
            held = torch.where(direction > 0, trial.commands >= problem.u_max, trial.commands <= problem.u_min)
            direction = direction * ~held
        norm, states = math.sqrt(direction.flatten() @ direction.flatten()), path[:, :nx].contiguous()
        if not math.isfinite(norm):
            raise DivergenceError(
                f"the gradient after trial {trial.trial} is not finite; an unstable plant needs feedback"
            )

        def stepped(size: float) -> Plan:
            return Plan(torch.add(trial.commands, direction, alpha=size), states, gains)

        def cost(size: float) -> float:
            dynamics = Shifted(situation.identifier.model, states[1:] - value)
            return float(problem.objective.value(rollout(dynamics, stepped(size).loop(problem), path)[0]))

        def guess() -> float:
            change = follow_linear(stepped(1.0).loop(problem, bounded=False), path, states[1:], jacobian)[0] - path
            curvature = 2 * energy(problem.objective.hessian(path), change)
            return norm**2 / curvature if curvature > 0 else 1.0

        size = self.step_size(k, Line(cost, -(norm**2), guess))
        if not isinstance(size, Real) or not 0 <= size < math.inf:
            raise LgocError(f"the step size must be a finite number that is not negative, got {size!r} at step {k}")
        expected, commands = follow_linear(stepped(size).loop(problem), path, states[1:], jacobian)
        plan = Plan(commands, expected[:, :nx], gains, {"gradient_norm": norm, "step_size": float(size)})
        spent = size * norm**2 <= 1e-9 * abs(trial.cost)
        return Proposal(plan, "converged: a gradient step gains nothing" if spent else None)
