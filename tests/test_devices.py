import numpy as np
import pytest
import torch
from conftest import ROOT, costs, learn, python, small_plant

import lgoc
from lgoc.model import kernels
from lgoc.model.gp import ResidualGP
from lgoc.numerics.arrays import normal


def short_run(device, folder):
    """Costs, and the uncertainty of a model that was stored and loaded."""
    plant = small_plant()
    learner = learn(plant, 2, model=lgoc.GP(device=device))
    learner.save(folder)
    model, z = lgoc.Learner.load(folder, plant.problem).model, 1.5 * learner.trials[0].path[:-1]
    deviation, slopes = model.deviation(z, plant.problem.steps), np.random.default_rng(0)
    slopes = model.slope_errors(z, plant.problem.steps, slopes, 2)
    return torch.tensor(costs(learner)), deviation, slopes


def full_basis(device):
    """Points far apart are equally novel to within rounding, so the choice of a basis is full of ties."""
    z = 5 * normal(np.random.default_rng(0), 600, 8).to(device)
    y = z[:, :2].sin()
    gp = ResidualGP(kernels.rbf(8, torch.Size([2])), 8, 2, 30, torch.tensor(1e-3).double()).to(device)
    gp.forget()
    gp.add(z, y)
    return gp.mean(z, slope=True).cpu()


def check(device, folder):
    for ours, expected in zip(*(short_run(d, f"{folder}/{d}") for d in (device, "cpu")), strict=True):
        assert (ours - expected).norm() < 1e-4 * expected.norm()
    assert torch.allclose(full_basis(device), full_basis("cpu"), atol=1e-6)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_gives_the_results_of_the_cpu(tmp_path):
    check("cuda", tmp_path)


def test_a_stand_in_for_a_gpu_gives_the_results_of_the_cpu(tmp_path):
    program = "import sys, stand_in, test_devices\nwith stand_in.Factories(): test_devices.check('far', sys.argv[1])"
    python("-c", program, tmp_path, cwd=ROOT / "tests")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_missing_gpu_is_a_clear_error():
    with pytest.raises(lgoc.LgocError, match="device 'cuda' is not available"):
        lgoc.Learner(small_plant().problem, model=lgoc.GP(device="cuda"))
