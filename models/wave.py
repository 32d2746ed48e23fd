"""The wave equation u_tt = u_xx on a string: a narrow pulse splits, and its halves bounce back."""

import torch
from torch import Tensor

from pyro_genuq import pde


def problem(width: float = 0.05) -> pde.Problem:
    """The string starts at rest, and its ends are held."""
    return pde.Problem(
        pde.Box(x=(0, 1), t=(0, 1)),
        equation=lambda s: s.u_tt - s.u_xx,
        conditions=[
            pde.Condition(lambda s: (s.u - _start(s.x, width), s.u_t), on="t_min"),
            pde.Condition(lambda s: s.u, on=["x_min", "x_max"]),
        ],
    )


def truth(points: Tensor, width: float = 0.05) -> Tensor:
    """D'Alembert's solution."""
    x, t = points.T
    return (_start(x - t, width) + _start(x + t, width)) / 2


def _start(x: Tensor, width: float) -> Tensor:
    """A pulse at 0.4, with its mirror images in the ends."""
    z = (x + 1) % 2 - 1
    return torch.exp(-(((z - 0.4) / width) ** 2)) - torch.exp(-(((z + 0.4) / width) ** 2))
