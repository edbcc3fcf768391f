import numpy as np
import pytest
import torch

import lgoc
from lgoc.numerics.arrays import normal
from lgoc.numerics.batching import takes_columns
from lgoc.numerics.dynamics import Autograd

A = normal(np.random.default_rng(1), 3, 3)
BY_COLUMN = {
    "components": lambda x, u: torch.stack([x[1], u[0] - x[0].sin(), x[0] * x[2].sqrt()]),
    "matrix": lambda x, u: A @ x + u,
    "squeeze": lambda x, u: torch.stack([x[1], u.squeeze(), torch.where(x[0] > 0, x[0], -x[2])]),
    "first axis": lambda x, u: x.roll(1, 0) * x.square().sum(0) + u,
}
MIXING = {
    "norm": lambda x, u: u - x * x.norm(),
    "last axis": lambda x, u: x * x[..., 0] + u,
    "constant vector": lambda x, u: A[0] * x + u,
    "constant of the probe's length": lambda x, u: x + (u * torch.ones(5)).sum(0),
    "sum over distant contacts": lambda x, u: x + u + (x - 1e5).relu().sum(),
    "distant contacts passed on": lambda x, u: x + u + (x - 20).relu().cumsum(-1),
    "rare switch": lambda x, u: torch.where((x > 1e5).any(), -x, x) + u,
    "solve": lambda x, u: torch.linalg.solve(A + x.diag().square(), x + u),
    "potential": lambda x, u: u - torch.func.grad(lambda q: q.cos().prod())(x),
}


@pytest.mark.parametrize("name", [*BY_COLUMN, *MIXING])
def test_vmap_is_spared_only_where_points_cannot_mix(name):
    assert takes_columns((BY_COLUMN | MIXING)[name], 3, 1) == (name in BY_COLUMN)


@pytest.mark.parametrize("method", [None, "euler", "rk4"])
@pytest.mark.parametrize("name", [*BY_COLUMN, *MIXING])
def test_any_number_of_points_gives_what_each_gives_alone(name, method):
    field = (BY_COLUMN | MIXING)[name]
    step = lgoc.discretize(field, 1e-7, method) if method else field
    dynamics, z = Autograd(step, 3), normal(np.random.default_rng(0), 5, 4).abs()
    z[1] *= 1e6 if "distant" in name or "rare" in name else 1
    values = torch.stack([step(row[:3], row[3:]) for row in z])
    slopes = torch.stack([torch.autograd.functional.jacobian(lambda r: step(r[:3], r[3:]), row) for row in z])
    for n in (1, 3, 5):
        value, jacobian = dynamics.linearise(z[:n], None)
        for ours, theirs in ((value, values), (dynamics.step(z[:n], None), values), (jacobian, slopes)):
            assert torch.allclose(ours, theirs[:n], rtol=1e-11, atol=0.0)
