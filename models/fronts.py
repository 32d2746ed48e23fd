"""Burgers' equation with two moving shocks, of which the faster swallows the slower."""

import torch
from torch import Tensor

from pyro_genuq import pde

VISCOSITY = 0.003


def problem(nu: float = VISCOSITY) -> pde.Problem:
    """u falls from 1.5 to 0.5 at x = -0.7, and on to -0.3 at x = -0.2."""
    given = pde.Condition(lambda s: s.u - _shocks(s.x, s.t, nu), on=["t_min", "x_min", "x_max"])
    return pde.Problem(
        pde.Box(x=(-1, 1), t=(0, 1)), lambda s: s.u_t + s.u * s.u_x - nu * s.u_xx, [given]
    )


def truth(points: Tensor, nu: float = VISCOSITY) -> Tensor:
    """The Cole-Hopf transform of three exponentials."""
    return _shocks(points[:, 0], points[:, 1], nu)


def _shocks(x: Tensor, t: Tensor, nu: float) -> Tensor:
    levels, phases = x.new_tensor([1.5, 0.5, -0.3]), x.new_tensor([-0.7, 0, 0.16])
    exponents = phases - levels * x[:, None] + levels**2 * t[:, None] / 2
    return torch.softmax(exponents / (2 * nu), 1) @ levels
