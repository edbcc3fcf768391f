import math

import numpy as np
import pytest
import torch
from conftest import setup_of, small_plant, swing
from hypothesis import given
from hypothesis import strategies as st

import lgoc
from lgoc.numerics.arrays import eye, normal, zeros
from lgoc.numerics.bfgs import minimise
from lgoc.numerics.dynamics import Autograd, Differences
from lgoc.numerics.kalman import smooth, spread
from lgoc.numerics.riccati import forward, interior_point, riccati
from lgoc.numerics.rollout import rollout
from lgoc.numerics.thin import product, solve_lower, weighted_sums
from lgoc.optim.adjoint import descent_direction

seeds, sizes = st.integers(0, 10**6), st.integers(1, 4)


def random_lq(seed, nx, nu, T=7):
    rng, nz = np.random.default_rng(seed), nx + nu
    roots = normal(rng, T + 1, nz, nz)
    H, g = roots @ roots.mT + 0.1 * eye(nz), normal(rng, T + 1, nz)
    return normal(rng, T, nx, nz) / 2, normal(rng, T, nx), H, g


def dense_constraints(F, c):
    """Rows for x_0 = 0, the dynamics, and the unused last input."""
    T, nx, nz = F.shape
    rows = zeros(T, nx, T + 1, nz)
    for t in range(T):
        rows[t, :, t], rows[t, :, t + 1, :nx] = -F[t], eye(nx)
    unit = eye((T + 1) * nz)
    return torch.cat([unit[:nx], rows.view(T * nx, -1), unit[nx - nz :]]), torch.cat(
        [zeros(nx), c.flatten(), zeros(nz - nx)]
    )


def kkt(H, g, A, b):
    matrix = torch.cat([torch.cat([torch.block_diag(*H), A.T], 1), torch.cat([A, zeros(len(A), len(A))], 1)])
    return torch.linalg.solve(matrix, torch.cat([-g.flatten(), b]))[: g.numel()].view_as(g)


@given(seeds, st.integers(1, 13), st.integers(1, 6))
def test_riccati_step_matches_a_dense_kkt_solve(seed, nx, nu):
    F, c, H, g = random_lq(seed, nx, nu)
    gains, offsets = riccati(F, c, H, g, zeros(0, nx + nu), zeros(len(g), 0), zeros(0, 0, 0), 0)
    assert torch.allclose(forward(F, c, gains, offsets), kkt(H, g, *dense_constraints(F, c)), atol=1e-8)


@given(seeds, sizes, sizes)
def test_interior_point_satisfies_the_kkt_conditions(seed, nx, nu):
    F, c, H, g = random_lq(seed, nx, nu)
    rows, levels = torch.cat([eye(nx + nu)[nx:], -eye(nx + nu)[nx:]]), zeros(len(g), 2 * nu) + 0.2
    levels[-1] = math.inf
    z, multipliers, _, _ = interior_point(
        F, c, H, g, rows, levels, zeros(2 * nu) + 1e6, 0 * g[:, :1].repeat(1, 2 * nu) + 1, 0, 10.0, 1e-7
    )
    room = (levels - z @ rows.T)[:-1]
    assert room.min() > -1e-7 and multipliers.min() >= 0 and (room * multipliers[:-1]).abs().max() < 1e-6
    # Rounding moves the multipliers by up to 1e-4, so stationarity is proved by the dual bound that they give.
    A, b = dense_constraints(F, c)
    relaxed = kkt(H, g + multipliers @ rows, A, b)
    ours, bound = ((path * ((H @ path[..., None])[..., 0] / 2 + g)).sum() for path in (z, relaxed))
    bound += (multipliers * (relaxed @ rows.T - levels))[:-1].sum()
    assert torch.allclose(A @ z.flatten(), b, atol=1e-7) and abs(ours - bound) < 1e-6


@given(seeds, st.integers(1, 10), st.integers(0, 3), st.integers(0, 10))
def test_smoother_matches_dense_gaussian_conditioning(seed, nx, dropped, steady):
    rng, T, drifting = np.random.default_rng(seed), 6, torch.arange(nx)[steady:]
    F, c, sensors, n = normal(rng, T, nx, nx + 1) / 2, normal(rng, T, nx), torch.arange(0, nx, 2), nx + len(drifting)
    y, process, noise, start = normal(rng, T + 1, len(sensors)), *(normal(rng, k).exp() for k in (n, len(sensors), n))
    y[dropped, 0] = math.nan
    seen = y.flatten().isfinite()
    process.requires_grad_(), noise.requires_grad_()
    unroll = eye((T + 1) * n)
    for t, A in enumerate(F[..., :nx]):
        top = torch.cat([A, (eye(nx) + A)[:, drifting] / 2], 1)
        unroll[(t + 1) * n : (t + 2) * n, t * n : (t + 1) * n] = -torch.cat([top, eye(n)[nx:]])
    unroll = unroll.inverse()
    mean, prior = (
        unroll @ torch.cat([zeros(n), (c @ eye(n)[:nx]).flatten()]),
        unroll * torch.cat([start, process.repeat(T)]) @ unroll.T,
    )
    C = torch.block_diag(*[eye(n)[sensors]] * (T + 1))[seen]
    S, surprise = C @ prior @ C.T + noise.repeat(T + 1)[seen].diag(), y.flatten()[seen] - C @ mean
    likelihood = -(surprise @ torch.linalg.solve(S, surprise) + S.logdet()) / 2

    x, of_w, of_v = smooth(F, c, y, sensors, drifting, process.detach(), noise.detach(), start)
    assert torch.allclose(x.flatten(), mean + prior @ C.T @ torch.linalg.solve(S, surprise), atol=1e-8)
    for moments, gradient in zip((of_w, of_v), torch.autograd.grad(likelihood, (process, noise)), strict=True):
        assert torch.allclose((moments[0] - moments[1]).sum(0) / 2, gradient, atol=1e-8)


@given(seeds, st.integers(1, 10), sizes)
def test_spread_matches_the_dense_covariance_recursion(seed, nx, nu):
    rng, T, sensors = np.random.default_rng(seed), 5, torch.arange(0, nx, 2)
    F, K, C = normal(rng, T, nx, nx + nu) / 3, normal(rng, T, nu, nx) / 3, eye(nx)[sensors]
    process, noise, start = (normal(rng, n).exp() for n in (nx, len(sensors), nx))
    view, variances = spread(F, K, sensors, process, noise, start)
    P = start.diag()
    for t in range(T):
        assert torch.allclose(view[t], P @ C.T @ (C @ P @ C.T + noise.diag()).inverse() @ C, atol=1e-6)
        pushed = F[t, :, nx:] @ K[t]
        closed, heard = F[t, :, :nx] + pushed, pushed @ C.T
        P = closed @ P @ closed.T + heard * noise @ heard.T + process.diag()
        assert torch.allclose(variances[t + 1], P.diag())


def step_by_step(problem, dynamics, plan, inputs=None):
    inputs, states, commands = plan.inputs if inputs is None else inputs, [problem.x0], []
    for t in range(problem.horizon):
        u = inputs[t] + plan.gains[t] @ (states[-1] - plan.states[t])
        if commands:
            u = u.clamp(commands[-1] - problem.u_rate * problem.dt, commands[-1] + problem.u_rate * problem.dt)
        commands.append(u.clamp(problem.u_min[t], problem.u_max[t]))
        states.append(dynamics(states[-1], commands[t - problem.delay] if t >= problem.delay else 0 * u))
    return torch.stack(states), torch.stack(commands)


def random_plan(problem, seed, gain=0.3):
    rng, T = np.random.default_rng(seed), problem.horizon
    return lgoc.Plan(
        3 * normal(rng, T, problem.nu), normal(rng, T + 1, problem.nx), gain * normal(rng, T, problem.nu, problem.nx)
    )


@given(seeds, st.integers(0, 3), st.sampled_from([None, 20.0]))
def test_newton_rollout_equals_plain_stepping(seed, delay, rate):
    plant = small_plant(u_min=-2, u_max=3, delay=delay, u_rate=rate)
    plan = random_plan(plant.problem, seed)
    outcome, (states, commands) = (
        plant.run(plan, np.random.default_rng(0)),
        step_by_step(plant.problem, plant.truth, plan),
    )
    assert torch.allclose(outcome.readings, states, atol=1e-10) and torch.allclose(
        outcome.commands, commands, atol=1e-10
    )


def test_rollout_of_a_chaotic_map_and_of_a_blow_up():
    for growth, finite in ((3.9, True), (40.0, False)):

        def logistic(x, u, growth=growth):
            return growth * x * (1 - x) + u

        problem = lgoc.Problem(logistic, [0.3], 30, 1.0, lgoc.TrackingCost(1, 1))
        plan = lgoc.Plan(zeros(30, 1), zeros(31, 1), zeros(30, 1, 1))
        path, expected = (
            rollout(problem.nominal, plan.loop(problem), problem.at_rest())[0],
            step_by_step(problem, logistic, plan)[0],
        )
        valid = expected.isfinite()
        assert bool(valid.all()) == finite and path[:, :1][~valid].isnan().all()
        assert torch.allclose(path[:, :1][valid], expected[valid], rtol=1e-4)


@pytest.mark.parametrize(("gain", "delay"), [(0.0, 0), (0.3, 0), (0.3, 2)])
def test_adjoint_gradient_matches_backpropagation(gain, delay):
    cost = lgoc.Cost(lambda x, u, t: (x[0] - t / 40).cos() + x[1] * u[0] + u[0] ** 4, lambda x: x.square().sum())
    plant = small_plant(cost=cost, delay=delay)
    problem, plan = plant.problem, random_plan(plant.problem, 1, gain)
    inputs = plan.inputs.clone().requires_grad_()
    path = problem.path(*step_by_step(problem, plant.truth, plan, inputs))
    (expected,) = torch.autograd.grad(problem.objective.value(path), inputs)
    jacobian = plant.dynamics.linearise(path.detach()[:-1], problem.steps)[1]
    direction = descent_direction(problem.objective, path.detach(), jacobian, plan.gains, delay)
    assert (direction + expected).abs().max() < 1e-9 * expected.abs().max()


@pytest.mark.parametrize("name", ["pendulum", "cartpole", "arm", "quadrotor", "reactor", "stage", "car", "chain"])
def test_autograd_jacobians_match_differences(name):
    plant = setup_of(f"plant={name}").plant
    z = plant.problem.at_rest()[:5] + 0.01 * normal(np.random.default_rng(0), 5, plant.problem.nx + plant.problem.nu)
    t = torch.arange(5)
    expected = Differences(lambda rows: plant.dynamics.step(rows, t), 1e-7).linearise(z, t)[1]
    assert torch.allclose(plant.dynamics.linearise(z, t)[1], expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(("method", "order"), [("euler", 1), ("rk4", 4)])
def test_integrators_have_their_order(method, order):
    one = zeros(1) + 1
    errors = [abs(lgoc.discretize(lambda x, u: -x, 1.0, method, n)(one, one) - math.exp(-1)) for n in (20, 40)]
    assert math.log2(errors[0] / errors[1]) == pytest.approx(order, abs=0.1)


@pytest.mark.parametrize("method", ["euler", "rk4"])
@pytest.mark.parametrize("substeps", [1, 3])
@pytest.mark.parametrize(
    "field",
    [
        lambda x, u: torch.stack([x[1] * u[0], x[0].sin() * u[1] - x[2], x[1] * x[0]]),
        lambda x, u: u[0] - x.square().sum(),
        lambda x, u: (x * u[0]).float(),
        lambda x, u: torch.ones(3),
        lambda x, u: x,
        lambda x, u: torch.stack([x[2], u[0] * x[0].cos(), u[1] - x[1] * x[2]]),
        lambda x, u: torch.stack([x[1], x[2], u[0] * u[1] - x[0].sin()]),
    ],
    ids=["coupled", "broadcast", "float32", "constant", "identity", "one speed", "two speeds"],
)
def test_jacobians_by_stages_match_backpropagation_through_the_step(field, method, substeps):
    step, z = lgoc.discretize(field, 0.3, method, substeps), normal(np.random.default_rng(0), 5, 5)
    value, jacobian = Autograd(step, 3).linearise(z, torch.arange(5))
    for row, ours, slope in zip(z, value, jacobian, strict=True):
        assert torch.allclose(ours, step(row[:3], row[3:]))
        assert torch.allclose(slope, torch.autograd.functional.jacobian(lambda z: step(z[:3], z[3:]), row), atol=1e-6)


@pytest.mark.parametrize("method", [None, "euler", "rk4"])
@pytest.mark.parametrize("half", [1, 2, 5])
@pytest.mark.parametrize("slip", [lambda v: v.clamp(-50, 50), lambda v: v * (1 + 1e-3 * ((v - 99).abs() < 0.5))])
def test_a_position_that_does_not_always_follow_its_speed_has_exact_jacobians(slip, half, method):
    def field(x, u):
        return torch.cat([slip(x[half:]), u - x[:half].sin().roll(1, 0)])

    step = lgoc.discretize(field, 0.1, method) if method else field
    dynamics, z = Autograd(step, 2 * half), normal(np.random.default_rng(0), 70, 2 * half + 1)
    for speed in (1.0, 99.0, 2.0):
        z[-1, half] = speed
        jacobians = dynamics.linearise(z, None)[1]
        for row in (0, 40, -1):
            expected = torch.autograd.functional.jacobian(lambda z: step(z[:-1], z[-1:]), z[row])
            assert torch.allclose(jacobians[row], expected, rtol=1e-12, atol=1e-15)


@given(seeds, sizes, st.integers(1, 14), st.integers(40, 300))
def test_thin_algebra_matches_dense_algebra(seed, batch, rows, columns):
    rng = np.random.default_rng(seed)
    L = eye(rows) + normal(rng, batch, rows, rows).tril() / 8
    K, Y = normal(rng, batch, rows, columns), normal(rng, batch, 1 + seed % 3, columns)
    X, prior, noise = solve_lower(L, K), rows + normal(rng, batch, columns), normal(rng, batch, 1).exp()
    *sums, missed = weighted_sums(L, K, Y, prior, noise)
    assert torch.allclose(L @ X, K) and torch.allclose(missed, prior - X.square().sum(1))
    assert torch.allclose(product(Y[..., :rows], K), Y[..., :rows] @ K) and torch.allclose(product(L, X), K)
    for left, total in zip((X, Y), sums, strict=True):
        assert torch.allclose(total, torch.einsum("bin,bn,bjn->bij", left, 1 / (noise + 10 * missed.relu()), X))


def test_linearisation_in_blocks_and_without_an_input():
    z = normal(np.random.default_rng(0), 140_000, 3)
    dynamics, t = Autograd(swing(), 2), torch.zeros(len(z))
    assert torch.allclose(dynamics.linearise(z, t)[1][-3:], dynamics.linearise(z[-3:], t[-3:])[1])
    assert Autograd(lambda x, u: 2 * x, 2).linearise(z[:1], t[:1])[1].tolist() == [[[2, 0, 0], [0, 2, 0]]]


def test_bfgs_minimises_each_row_and_survives_nan():
    shifts = torch.tensor([[1.0], [-2.0], [0.5]], dtype=torch.float64)

    def objective(points, rows):
        x = points[rows].clone().requires_grad_()
        value = (x[:, 0] - shifts[rows, 0]) ** 2 + 10 * (x[:, 1] - x[:, 0] ** 2) ** 2 + 0 * (5 - x[:, 1]).sqrt()
        return value.detach(), torch.autograd.grad(value.sum(), x)[0]

    best, _ = minimise(objective, zeros(1, 3, 2), 1e-12, 300)
    assert torch.allclose(best, torch.cat([shifts, shifts**2], 1), atol=1e-4)


def test_bfgs_gives_up_on_a_hopeless_goal_and_runs_past_an_easy_one():
    def search(goal):
        calls = []

        def quartic(points, rows):
            calls.append(rows)
            return (points[rows] ** 4).sum(1), 4 * points[rows] ** 3

        return minimise(quartic, normal(np.random.default_rng(0), 1, 2, 3), 1e-20, 60, goal)[1], len(calls)

    (free, whole), (reached, same), (_, few) = map(search, (math.inf, 1e-3, -1e3))
    assert free.sum() < 1e-9 and reached.equal(free) and same == whole
    assert few < whole / 3
