import math

import numpy as np
import pytest
import torch
from conftest import learn, small_plant, whirl

import lgoc
from lgoc.model import hyperparameters, kernels
from lgoc.model.outputs import Outputs
from lgoc.model.symmetry import Symmetry, candidates
from lgoc.numerics.arrays import eye, normal, zeros


@pytest.mark.parametrize(
    ("force", "turns", "mirror"),
    [
        (lambda angle: -4 * angle.sin(), True, True),
        (lambda angle: -4 * (angle + 0.5).sin(), True, False),
        (lambda angle: -angle - 3 * (2 * angle).tanh(), False, True),
        (lambda angle: 1 - (angle / 2).exp(), False, False),
    ],
)
def test_a_symmetry_is_adopted_only_if_the_machine_has_it(force, turns, mirror):
    assert learn(whirl(force), 1).model.features.symmetry == Symmetry(frozenset([0] if turns else []), mirror)


def test_symmetries_carry_the_data_to_other_turns_and_signs():
    plant = whirl()
    learner = learn(plant, 1)
    z = -learner.trials[0].path[:-1] + 6 * math.pi * eye(3)[0]
    assert torch.allclose(learner.predict(z[:, :2], z[:, 2:]), plant.dynamics.step(z, None), atol=0.01)


def test_only_what_the_nominal_model_allows_and_the_data_can_refute_is_tested():
    z, t, nominal = 3 * normal(np.random.default_rng(0), 50, 3), torch.arange(50), small_plant().problem.nominal
    assert candidates(nominal, z, t, [0, 1]) == [Symmetry(frozenset([0])), Symmetry(mirror=True)]
    assert candidates(nominal, 0.1 * z.abs(), t, [0, 1]) == []
    assert candidates(nominal, 0.1 * z.abs(), t, [0, 1], mirrored=True) == [Symmetry(mirror=True)]
    assert candidates(small_plant(lambda x, u: 0.9 * x + u + 1).problem.nominal, z, t, [0, 1]) == []


def test_a_state_that_each_step_turns_over_is_seen_where_the_step_starts():
    def machine(x, u):
        return u - x + 0.6 * (2 * x).tanh()

    rng, states = np.random.default_rng(0), [zeros(1)]
    for u in (inputs := normal(rng, 60, 1)):
        states.append(machine(states[-1], u))
    learner = lgoc.Learner(lgoc.Problem(lambda x, u: u - x, [0], 60, 1.0, lgoc.TrackingCost([1], [1])))
    learner.add_data(states, inputs)
    x, u = normal(rng, 2, 50, 1).clamp(-1.5, 1.5)
    assert (learner.predict(x, u) - machine(x, u)).abs().max() < 0.01


def test_a_curve_learned_in_one_place_holds_in_another():
    rng, settings = np.random.default_rng(0), lgoc.GP()
    features = settings.features(small_plant().problem)
    gp, z = settings.build(features, Outputs(eye(2)[1], zeros(2, 2), zeros(2))), normal(rng, 120, features.size)
    hyperparameters.fit(gp, z, (4 * z[:, 1:2]).tanh())
    gp.add(z, (4 * z[:, 1:2]).tanh())
    elsewhere = z.clamp(-1.5, 1.5) + 8 * eye(features.size)[0]
    assert (gp.mean(elsewhere)[0, 0] - (4 * elsewhere[:, 1]).tanh()).abs().max() < 0.02


@pytest.mark.parametrize("symmetry", [Symmetry(), Symmetry(mirror=True), Symmetry(frozenset([0]), True)])
def test_the_whole_kernel_matches_dense_algebra_on_gpytorchs_matrices(symmetry):
    rng, settings = np.random.default_rng(0), lgoc.GP()
    features = settings.features(small_plant().problem).assuming(symmetry)
    gp = settings.build(features, Outputs(zeros(2) + 1, zeros(2, 2), zeros(2)))
    z, y, at = normal(rng, 40, features.size), normal(rng, 40, 2), normal(rng, 3, features.size)
    gp.add(z, y)

    def kernel(a, b):
        return gp.covar_module(a.expand(2, -1, -1), b.expand(2, -1, -1)).to_dense()

    inverse = (kernel(z, z) + gp.noise[..., None] * eye(40)).inverse()
    alpha, steps = inverse @ y.T[..., None], 1e-4 * eye(features.size)
    slopes = torch.stack([(kernel(at + h, z) - kernel(at - h, z)) / 2e-4 for h in steps], 2)
    fast = gp.mean(at, slope=True)
    assert torch.allclose(fast[:, 0], (kernel(at, z) @ alpha)[..., 0], atol=1e-6)
    assert torch.allclose(fast[:, 0], gp.posterior(at)[0], atol=1e-6)
    assert torch.allclose(fast[:, 1:].mT, (slopes @ alpha[:, None])[..., 0], atol=1e-4)
    ahead, behind = at[0] + 10 * steps, at[0] - 10 * steps
    prior = (kernel(ahead, ahead) - kernel(ahead, behind) - kernel(behind, ahead) + kernel(behind, behind)) / 4e-6
    assert torch.allclose(gp.slope_covariance(at)[:, 0], prior - slopes[:, 0] @ inverse @ slopes[:, 0].mT, atol=1e-3)
    held_out = alpha[..., 0] / inverse.diagonal(dim1=1, dim2=2)
    assert torch.allclose((y.T - gp.mean(z)[:, 0]) / (1 - gp.leverage(z)), held_out, rtol=1e-3)


def test_a_spike_in_time_does_not_shrink_the_clock_to_one_sample():
    rng, settings = np.random.default_rng(0), lgoc.GP()
    features = settings.features(small_plant().problem)
    gp, z = settings.build(features, Outputs(eye(2)[1], zeros(2, 2), zeros(2))), zeros(80, features.size)
    z[:, -1] = torch.arange(80) % 40 / 40
    hyperparameters.fit(gp, z, normal(rng, 40, 1).repeat(2, 1))
    clock = next(module for module in gp.modules() if isinstance(module, kernels.ClockKernel))
    assert float(clock.lengthscale) * 40 >= kernels.FINEST * (1 - 1e-6)
