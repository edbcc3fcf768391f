"""Equations of the nominal model that give the unmeasured states their meaning."""

import torch
from torch import Tensor

from lgoc.model.features import signal_scale
from lgoc.numerics.arrays import TINY, eye
from lgoc.numerics.dynamics import Dynamics


def defining(base: Dynamics, z: Tensor, t: Tensor, unmeasured: Tensor) -> Tensor:
    """A mask (nx,) of the states whose equation gets no error of its own, judged along the rows z (n, nz).

    They are positions where it or its rate has no sensor, and measured states that the input reaches only through
    unmeasured ones. No data can tell an error there from a new meaning of the unmeasured state, and a GP that is free
    to choose soon gives it a useless one. The rate of a position obeys a balance of forces, and stays free.
    """
    if not unmeasured.any():
        return torch.zeros_like(unmeasured)
    some = slice(None, None, 1 + len(z) // 100)
    jacobian = base.linearise(z[some], t[some])[1].nan_to_num(0.0, 0.0, 0.0)
    scale, own = signal_scale(z, jacobian), eye(z.shape[1])[: len(unmeasured)]

    def directions(rows: Tensor) -> Tensor:
        return torch.nn.functional.normalize((rows * scale).transpose(0, 1).flatten(1), eps=TINY)

    # Integrators take the rate at the start, the middle or the end of a step.
    change, rates = directions(jacobian - own), [directions(own.lerp(jacobian, share)) for share in (0.0, 0.5, 1.0)]
    integrates = torch.stack([change @ rate.T for rate in rates]).abs().amax(0).fill_diagonal_(0.0) > 0.999
    effect = ((jacobian - own) * scale).abs().mean(0)
    hidden, direct = effect[:, : len(unmeasured)][:, unmeasured].sum(1), effect[:, len(unmeasured) :].sum(1)
    downstream = ~unmeasured & (hidden > 0.2 * effect.sum(1)) & (direct < 0.2 * hidden)
    return (downstream | (integrates & (unmeasured[:, None] | unmeasured)).any(1)) & ~integrates.any(0)
