"""Korteweg-de Vries: u_t + 6 u u_x + u_xxx = 0. A tall soliton overtakes a short one."""

import torch
from torch import Tensor

from pyro_genuq import pde


def problem() -> pde.Problem:
    """Third order needs three conditions: a value at each end, and a slope at the right one."""
    return pde.Problem(
        pde.Box(x=(-20, 20), t=(-0.5, 0.5)),
        equation=lambda s: s.u_t + 6 * s.u * s.u_x + s.u_xxx,
        conditions=[
            pde.Condition(lambda s: s.u - _solitons(s.x, s.t), on=["t_min", "x_min"]),
            pde.Condition(lambda s: (s.u, s.u_x), on="x_max"),
        ],
    )


def truth(points: Tensor) -> Tensor:
    """The exact solution, which is below 1e-14 at the right end."""
    return _solitons(*points.T)


def _solitons(x: Tensor, t: Tensor) -> Tensor:
    above = 3 + 4 * torch.cosh(2 * x - 8 * t) + torch.cosh(4 * x - 64 * t)
    return 12 * above / (3 * torch.cosh(x - 28 * t) + torch.cosh(3 * x - 36 * t)) ** 2
