"""Problem (14) for the peers: the nominal models in any array library, plus an exported GP mean."""

from dataclasses import dataclass

import numpy as np

G = 9.81


def pendulum(x, u, m):
    return [x[1], u[0] - G * m.sin(x[0]) - 0.5 * x[1]]


def arm(x, u, m):
    c, h, hang = 0.25 * m.cos(x[1]), 0.25 * m.sin(x[1]), 0.5 * G * m.sin(x[0] + x[1])
    f1, f2 = u[0] + h * (2 * x[2] + x[3]) * x[3] - G * m.sin(x[0]) - hang, u[1] - h * x[2] ** 2 - hang
    m11, m12 = 0.75 + 2 * c, 0.25 + c
    determinant = 0.25 * m11 - m12**2
    return [x[2], x[3], (0.25 * f1 - m12 * f2) / determinant, (m11 * f2 - m12 * f1) / determinant]


def quadrotor(x, u, m):
    (sr, sp, sy), (cr, cp, cy) = ([f(x[i]) for i in (6, 7, 8)] for f in (m.sin, m.cos))
    a, r = u[0] + u[1] + u[2] + u[3], (x[10] * sr + x[11] * cr) / cp
    push = [a * (cy * sp * cr + sy * sr), a * (sy * sp * cr - cy * sr), a * cp * cr - G]
    spin = [20 * (u[1] - u[3]) - x[10] * x[11], 20 * (u[2] - u[0]) + x[9] * x[11], u[0] - u[1] + u[2] - u[3]]
    return [x[3], x[4], x[5], *push, x[9] + r * sp, x[10] * cr - x[11] * sr, r, *spin]


@dataclass
class LearnedProblem:
    """The GP mean is weights (nx, M) times squared exponentials at a basis (M, nz) in units of the length scales."""

    name: str
    dt: float
    lengthscales: np.ndarray
    basis: np.ndarray
    weights: np.ndarray
    stage: np.ndarray  # (nz,) diagonal weights
    terminal: np.ndarray  # (nx,)
    reference: np.ndarray  # (T+1, nz)
    lower: np.ndarray  # (nu,)
    upper: np.ndarray
    guess: np.ndarray  # (T+1, nz), the last trial

    def nominal(self, x, u, m, stack):
        def field(x):
            return stack(globals()[self.name](x, u, m))

        k1, h = field(x), self.dt
        if self.name == "pendulum":
            return x + h * k1
        k2 = field(x + h / 2 * k1)
        k3 = field(x + h / 2 * k2)
        return x + h / 6 * (k1 + 2 * (k2 + k3) + field(x + h * k3))
