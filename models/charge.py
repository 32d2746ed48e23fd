"""Poisson's equation in a cube: the potential of a small, off-centre cloud of charge."""

import torch
from torch import Tensor

from pyro_genuq import pde

WIDTH = 0.15


def problem() -> pde.Problem:
    """The walls are held at the potential that the cloud has in free space."""

    def density(r: Tensor) -> Tensor:
        return 4 / (torch.pi**0.5 * WIDTH**3) * torch.exp(-((r / WIDTH) ** 2))

    return pde.Problem(
        pde.Box(x=(0, 1), y=(0, 1), z=(0, 1)),
        equation=lambda s: s.u_xx + s.u_yy + s.u_zz + density(_radius(s.x, s.y, s.z)),
        conditions=[pde.Condition(lambda s: s.u - _potential(_radius(s.x, s.y, s.z)))],
    )


def truth(points: Tensor) -> Tensor:
    """The potential, from Gauss's law."""
    return _potential(_radius(*points.T))


def _radius(x: Tensor, y: Tensor, z: Tensor) -> Tensor:
    return ((x - 0.3) ** 2 + (y - 0.6) ** 2 + (z - 0.45) ** 2).sqrt().clamp_min(1e-12)


def _potential(r: Tensor) -> Tensor:
    return torch.erf(r / WIDTH) / r
