"""Jacobians at many points by one backward pass of autograd."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray as Array
from torch import Tensor

from lgoc.numerics.arrays import eye, normal

FEW = 3  # up to this many rows, a copy of the points for each is cheaper than batching the backward pass


class Slopes(NamedTuple):
    """A function's derivatives at n points. Only the k rows that do not just repeat a state are written out."""

    repeats: Array  # (nx,) the state that each row repeats, or −1
    by_state: Array  # (k, nx, n)
    by_input: Array  # (k, nu, n)


class Reverse:
    """Differentiates a function of columns x (nx, n) and u (nu, n).

    In mechanics, half of the rows only say that a position changes by its speed. Those need no autograd.
    """

    def __init__(self, function: Callable[[Tensor, Tensor], Tensor]) -> None:
        self.function, self._likely = function, cache(self._probe)

    def __call__(self, x: Tensor, u: Tensor) -> tuple[Tensor, Slopes]:
        """The values (nx, n) and their derivatives."""
        repeats, seeds = self._likely(len(x), len(u))
        value, *slopes = self._pull(x, u, seeds)
        if not all(value[row].equal(x[state]) for row, state in enumerate(repeats.tolist()) if state >= 0):
            repeats, (value, *slopes) = np.full(len(x), -1), self._pull(x, u, eye(len(x)))  # the probe was misled
        return value, Slopes(repeats, *(part.contiguous().numpy() for part in slopes))

    def _probe(self, nx: int, nu: int) -> tuple[Array, Tensor]:
        """What the rows repeat at random points of all sizes, and the seeds (k, nx) of the other rows."""
        x, u = (normal(np.random.default_rng(0), nx + nu, 200) * torch.logspace(-9, 9, 200)).split([nx, nu])
        repeats = np.full(nx, -1)
        with suppress(Exception):  # the model need not be defined there
            rows, states = (self.function(x, u)[:, None] == x).all(2).numpy().nonzero()
            repeats[rows] = states
        return repeats, eye(nx)[torch.from_numpy(repeats < 0)]

    def _pull(self, x: Tensor, u: Tensor, seeds: Tensor) -> list[Tensor]:
        """The values, and the derivatives (k, nx, n) and (k, nu, n) of the seeded rows."""
        k, n = len(seeds), x.shape[1]
        copies = k if 0 < k <= FEW else 1
        leaves = [(torch.cat([part] * k, 1) if copies > 1 else part.detach()).requires_grad_() for part in (x, u)]
        with torch.enable_grad():
            value = self.function(*leaves)
        parts: Sequence[Tensor | None] = (None, None)
        if value.requires_grad and k == copies:
            blocks = seeds.T[..., None].expand(-1, -1, n).flatten(1)
            parts = torch.autograd.grad(value, leaves, blocks, allow_unused=True)
            parts = [None if part is None else part.view(-1, k, n).transpose(0, 1) for part in parts]
        elif value.requires_grad and k:
            batch = seeds[..., None].expand(-1, -1, n)
            parts = torch.autograd.grad(value, leaves, batch, is_grads_batched=True, allow_unused=True)
        slopes = [x.new_zeros(k, len(leaf), n) if p is None else p for p, leaf in zip(parts, leaves, strict=True)]
        return [value.detach()[:, :n], *slopes]
