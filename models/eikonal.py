"""The regularised Eikonal equation on the unit square: |grad u|^2 - eps lap u = 1."""

import torch
from torch import Tensor

from pyro_genuq import pde

EPSILON = 0.1


def problem(epsilon: float = EPSILON) -> pde.Problem:
    """u is zero on the boundary, and tends to the distance from it as ``epsilon`` shrinks."""
    return pde.Problem(
        pde.Box(x=(0, 1), y=(0, 1)),
        equation=lambda s: s.u_x**2 + s.u_y**2 - epsilon * (s.u_xx + s.u_yy) - 1,
        conditions=[pde.Condition(lambda s: s.u)],
    )


def truth(points: Tensor, epsilon: float = EPSILON) -> Tensor:
    """u = -eps log w, where eps^2 lap w = w and w = 1 on the boundary, by a sine series."""
    waves = torch.pi * torch.arange(1, 4000, 2).to(points)
    rates = (waves**2 + epsilon**-2).sqrt()
    x, y = points[:, :1], points[:, 1:]

    def layers(rate: Tensor | float, z: Tensor) -> Tensor:  # 1 at both ends, and decays inwards
        return (torch.exp(-rate * z) + torch.exp(rate * (z - 1))) / (1 + torch.e**-rate)

    series = 4 / (waves * (epsilon * rates) ** 2) * torch.sin(waves * x) * layers(rates, y)
    return -epsilon * torch.log(layers(1 / epsilon, x)[:, 0] + series.sum(1))
