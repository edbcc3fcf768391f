"""Speed yardstick: multiple shooting in CasADi, solved by IPOPT or Fatrop."""

import casadi as ca
import numpy as np


def prepare(problem, tolerance, solver):
    """Build the solver, and return a function that solves the problem and gives its cost."""
    (rows, nz), nx = problem.guess.shape, len(problem.terminal)
    T, point = rows - 1, ca.SX.sym("z", nz)
    scaled = point / problem.lengthscales
    exponent = problem.basis @ scaled - 0.5 * ca.sumsqr(scaled) - 0.5 * (problem.basis**2).sum(1)
    successor = problem.nominal(point[:nx], point[nx:], ca, ca.vcat) + problem.weights @ ca.exp(exponent)
    step = ca.Function("step", [point], [successor], {"cse": True})

    variables = ca.MX.sym("w", T * nz + nx)  # x₀, u₀, x₁, u₁, …: the order that Fatrop needs
    z, last = ca.reshape(variables[: T * nz], nz, T), variables[T * nz :]
    cost = ca.sum2(ca.DM(problem.stage).T @ (z - problem.reference[:-1].T) ** 2)
    cost += ca.dot(problem.terminal, (last - problem.reference[-1, :nx]) ** 2)
    gaps = ca.vec(ca.horzcat(z[:nx, 1:], last) - step.map(T)(z))
    options = {"print_time": False, solver: {"print_level": 0, "tol": tolerance, "mu_init": 1e-2}}
    if solver == "fatrop":
        shape = {"N": T, "nx": [nx] * rows, "nu": [nz - nx] * T + [0], "ng": [0] * rows}
        options |= {"structure_detection": "manual", "equality": [True] * (T * nx), **shape}
    else:
        options["ipopt"]["sb"] = "yes"
    solve = ca.nlpsol("solve", solver, {"x": variables, "f": cost, "g": gaps}, options)

    low, high = (
        np.tile(np.r_[np.full(nx, sign * np.inf), u], (rows, 1))
        for sign, u in ((-1, problem.lower), (1, problem.upper))
    )
    low[0, :nx] = high[0, :nx] = problem.guess[0, :nx]
    start, low, high = (array.ravel()[: T * nz + nx] for array in (problem.guess, low, high))
    return lambda: float(solve(x0=start, lbx=low, ubx=high, lbg=0, ubg=0)["f"])
