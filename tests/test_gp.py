import math

import gpytorch
import numpy as np
import pytest
import torch
from conftest import learn, setup_of, small_plant

import lgoc
from lgoc.model import hyperparameters
from lgoc.model.gp import ResidualGP
from lgoc.model.outputs import Outputs
from lgoc.model.profiles import _rough, _smooth, on_any_device, profile
from lgoc.numerics.arrays import eye, normal, zeros
from lgoc.numerics.dynamics import Differences

SCALES = torch.tensor([0.7, 1.3, 2.0], dtype=torch.float64)


def closed_form(name, size):
    """The kernel and the prior covariance of its gradient, written out independently."""

    def kernel(a, b):
        a, b = a / SCALES, b / SCALES
        r = torch.cdist(a, b, compute_mode="donot_use_mm_for_euclid_dist")
        if "matern" in name:
            stationary = (1 + 5**0.5 * r + 5 / 3 * r**2) * (-(5**0.5) * r).exp()
        elif name == "quadratic":
            stationary = (1 + r**2 / (2 * math.log(2))) ** -math.log(2)
        else:
            stationary = (-(r**2) / 2).exp()
        return size**2 * (stationary + a @ b.T if "linear" in name else stationary)

    return kernel, size**2 * ((5 / 3 if "matern" in name else 1) + ("linear" in name)) * (SCALES**-2).diag()


def build(kernel, size=1.0, noise=0.01, scales=SCALES, outputs=2, **options):
    settings = lgoc.GP(kernel, lengthscales=scales.tolist(), signal=size, noise=noise * size, **options)
    present = (torch.arange(2) < outputs).double()
    return settings.build(settings.features(small_plant().problem), Outputs(present, zeros(2, 2), zeros(2)))


def dense(kernel, z, y, noise, at):
    chol, cross = torch.linalg.cholesky(kernel(z, z) + noise**2 * eye(len(z))), kernel(z, at)
    alpha, root = torch.cholesky_solve(y, chol), torch.linalg.solve_triangular(chol, cross, upper=False)
    return chol, alpha, alpha.T @ cross, kernel(at, at).diag() - root.square().sum(0)


CASES = [(k, n, s) for k in ("rbf", "matern52", "rbf_linear") for n in (100, 801, 3000) for s in (1.0, 1e-6)]


@pytest.mark.parametrize(("name", "n", "size"), [*CASES, ("matern52_linear", 100, 1.0), ("quadratic", 100, 1e-6)])
def test_posterior_and_derivatives_match_the_closed_form(name, n, size):
    rng = np.random.default_rng(n)
    z = torch.from_numpy(rng.uniform(-1, 1, (n, 3)))
    y = size * (torch.stack([z.sum(1).sin(), z[:, 0] * z[:, 1]], 1) + 0.01 * normal(rng, n, 2))
    at = torch.cat(
        [z[:4], torch.from_numpy(rng.uniform(-1.2, 1.2, (4, 3)))]
    )  # derivatives are tested at training points too
    gp = build(gpytorch.kernels.RQKernel if name == "quadratic" else name, size, max_basis=3000)
    gp.add(z, y)
    kernel, curvature = closed_form(name, size)
    chol, alpha, mean, variance = dense(kernel, z, y, 0.01 * size, at)
    slopes = torch.stack([(kernel(z, at + h) - kernel(z, at - h)) / 2e-5 for h in 1e-5 * eye(3)], 2)
    roots = torch.linalg.solve_triangular(chol, slopes.transpose(0, 1), upper=False)

    fast = gp.mean(at, slope=True)
    assert (fast[:, 0] - mean).abs().max() < 1e-6 * size
    assert (fast[:, 1:] - torch.einsum("no,nqd->odq", alpha, slopes)).abs().max() < 1e-6 * size
    assert (gp.slope_covariance(at) - (curvature - roots.mT @ roots)).abs().max() < 1e-6 * size**2
    if (name, n, size) != ("matern52", 3000, 1.0):  # it needs the whole basis, so the harder size must do
        own_mean, own_variance = gp.posterior(at)
        assert (own_mean - mean).abs().max() < 1e-6 * size and (own_variance - variance).abs().max() < 1e-6 * size**2


@pytest.mark.parametrize("evaluate", [profile, on_any_device])
@pytest.mark.parametrize("rough", [False, True])
@pytest.mark.parametrize(("d", "batch"), [(1, 1), (4, 2), (7, 1)])
def test_profiles_match_their_formulas_to_rounding(evaluate, rough, d, batch):
    rng, variance = np.random.default_rng(d), torch.tensor([1e-9, 3.0], dtype=torch.float64).view(2, 1, 1)
    a, length = normal(rng, batch, 3, d), 1 + normal(rng, 2, 1, d if batch == 1 else 1).abs()
    b = a[:1, :1] + normal(rng, 1, 700, d) * torch.logspace(-4, 0.5, 700)[:, None]
    squares = ((a[:, :, None] - b[:, None]) / length[:, None]).square().sum(3).requires_grad_()
    r = (5 * squares).sqrt()
    expected = variance * ((1 + r + r * r / 3) * (-r).exp() if rough else (-squares / 2).exp())
    (slope,) = torch.autograd.grad(expected.sum(), squares)
    K, D = evaluate(a, b, length, variance, rough, False)
    assert torch.allclose(K, expected, rtol=1e-13, atol=0.0)
    assert torch.allclose(D * (-5 / 6 if rough else -1 / 2), slope, rtol=1e-8, atol=0.0)


@pytest.mark.parametrize("formula", [_smooth, lambda *arguments: _rough(*arguments)[0]])
def test_formulas_survive_squared_distances_that_have_lost_their_digits(formula):
    below, far, unknown = formula(torch.tensor([-1e30, math.inf, math.nan], dtype=torch.float64), 3.0)
    assert below == 3 and 0 < far < 1e-50 and unknown.isnan()


@pytest.mark.parametrize("rough", [False, True])
def test_the_compiled_profiles_survive_points_that_are_not_finite(rough):
    points, one = torch.tensor([0.0, math.inf, math.nan], dtype=torch.float64).view(1, 3, 1), zeros(1, 1, 1) + 1
    same, far, unknown = profile(points[:, :1], points, one, 3 * one, rough, False)[0].flatten()
    assert same == 3 and 0 < far < 1e-50 and unknown.isnan()


@pytest.mark.parametrize("evaluate", [profile, on_any_device])
def test_profiles_vanish_far_away_and_behind_a_gate_and_keep_nan(evaluate):
    points, one = torch.tensor([0.0, -0.1, 1e100, math.nan], dtype=torch.float64).view(1, 4, 1), zeros(1, 1, 1) + 1
    K = evaluate(points[:, :2], points, one, 3 * one, False, True)[0][0]
    assert K[0, 0] == 3 and K[:, 3].isnan().all()
    assert all(0 < value < 1e-50 for value in K[:, :3].flatten()[1:])


@pytest.mark.parametrize(("name", "cap"), [("rbf", 256), ("matern52", 256), ("rbf_linear", 256)])
def test_bounded_form_counts_every_point_of_a_trajectory(name, cap):
    rng, t = np.random.default_rng(0), torch.linspace(0, 6, 5000, dtype=torch.float64)
    z = torch.stack([t.sin(), (1.3 * t).cos(), 0.3 * t], 1)
    y = (z[:, :1] * z[:, 1:2]).tanh() + 0.01 * normal(rng, 5000, 1)
    gp = build(name, outputs=1, max_basis=cap)
    for part in torch.arange(5000).split(1000):
        gp.add(z[part], y[part])
    _, _, mean, variance = dense(closed_form(name, 1.0)[0], z, y, 0.01, z[::50])
    own_mean, own_variance = gp.posterior(z[::50])
    assert gp.used.shape[1] <= cap
    assert ((own_mean - mean).abs() / variance.sqrt()).max() < 0.25
    assert ((own_variance / variance).sqrt() - 1).abs().max() < 0.25


def test_a_full_basis_follows_new_data_and_admits_what_it_misses():
    rng, gp = np.random.default_rng(0), build("rbf", outputs=1, max_basis=30)
    for centre in (0, 6, 12):
        z = 0.3 * normal(rng, 400, 3) + centre
        gp.add(z, z[:, :1].sin())
    mean, variance = gp.posterior(z[:50])
    assert gp.used.sum() == 30 and (mean[0] - z[:50, 0].sin()).abs().max() < 0.1
    assert ((mean[0] - z[:50, 0].sin()).abs() < 4 * variance[0].sqrt()).all()


def test_repeated_trials_leave_the_slope_across_the_path_unknown():
    t, gp = torch.linspace(-1, 1, 200, dtype=torch.float64), build("rbf", outputs=1)
    z = torch.stack([t, 0 * t, 0 * t], 1)
    for _ in range(3):
        gp.add(z, z[:, :1])
    along, across, _ = gp.slope_covariance(z[100:101])[0, 0].diag()
    assert along < 1e-3 and across == pytest.approx(1 / 1.3**2)


def test_samples_have_the_posterior_variance_and_lemma_3_2_holds():
    rng, gp = np.random.default_rng(0), build("rbf")
    z, at, centres, weights = normal(rng, 60, 3), normal(rng, 20, 3), normal(rng, 5, 3), normal(rng, 5, 2)
    kernel = closed_form("rbf", 1.0)[0]
    gp.add(z, kernel(z, centres) @ weights + 0.01 * normal(rng, 60, 2))
    mean, variance = gp.posterior(at)
    samples = gp.errors(at, normal(rng, 2, 4000, gp.used.shape[1] + 1))
    assert torch.allclose(samples.var(1), variance, rtol=0.15)
    norm = float((weights.T @ kernel(centres, centres) @ weights).diag().max())
    information = (eye(60) + kernel(z, z) / 0.01**2).logdet() / 2
    rho = gp.confidence_factor(norm, 0.05)
    assert torch.allclose(rho, (2 * norm + 300 * information * math.log(61 / 0.05) ** 3).sqrt())
    assert ((mean - (kernel(at, centres) @ weights).T).abs() < rho[:, None] * variance.sqrt()).all()


@pytest.fixture(scope="module")
def arm():
    return learn(setup_of("plant=arm").plant, 2)


def test_the_learned_model_is_the_exact_gp(arm):
    model, trial = arm.model, arm.trials[-1]
    inputs = model.features.at(model.base, trial.path[:-1:9] * 1.01, trial.steps[::9]).inputs
    assert isinstance(model.gp, ResidualGP) and isinstance(model.gp, gpytorch.models.ExactGP)
    assert torch.allclose(model.gp.mean(inputs)[:, 0], model.gp.posterior(inputs)[0], atol=1e-5)
    z, t = trial.path[:5], trial.steps[:5]
    assert (model.error_bound(z, t, 1.0) >= model.deviation(z, t)).all()


def test_marginal_likelihood_and_gradient_match_gpytorch(arm):
    model, rng = arm.model, np.random.default_rng(0)
    gp = model.settings.build(model.features, model.outputs)
    z, y = normal(rng, 50, model.features.size), normal(rng, 50, gp.outputs)
    value, gradient = hyperparameters.evidence(gp, z, y, torch.arange(gp.outputs))
    gp.requires_grad_(True)
    K = gp.covar_module(z.expand(gp.outputs, -1, -1)).to_dense() + gp.likelihood.noise[..., None] * eye(50)
    expected = -torch.distributions.MultivariateNormal(0 * y.T, K).log_prob(y.T)
    slopes = torch.cat(
        [g.reshape(gp.outputs, -1) for g in torch.autograd.grad(expected.sum(), list(gp.parameters()))], 1
    )
    assert torch.allclose(value, expected) and torch.allclose(gradient, slopes, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    "settings",
    [lgoc.GP(), lgoc.GP("rbf", angles=[0]), lgoc.GP(depends_on=[1, 2], exact=[0]), lgoc.GP(gpytorch.kernels.RQKernel)],
)
def test_jacobian_of_the_learned_model_matches_differences(settings):
    learner = learn(small_plant(), 2, model=settings)
    z, t = learner.trials[-1].path[:-1], learner.problem.steps
    expected = Differences(lambda rows: learner.model.step(rows, t), 1e-4).linearise(z, t)[1]
    assert torch.allclose(learner.model.linearise(z, t)[1], expected, atol=1e-5)
    if settings.exact:
        assert learner.model.step(z, t)[:, 0].equal(learner.problem.nominal.step(z, t)[:, 0])


def test_a_perfect_model_needs_no_gp():
    plant = small_plant()
    plant.truth = plant.problem.dynamics
    learner = learn(plant, 1)
    assert learner.model.gp is None and learner.stop_reason.startswith("converged")
