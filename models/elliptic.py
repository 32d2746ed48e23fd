"""A nonlinear elliptic equation on the unit square: -lap u + u^3 = f."""

import torch
from torch import Tensor

from pyro_genuq import pde


def problem(outliers: float = 0) -> pde.Problem:
    """u is zero on the boundary. A share ``outliers`` of the values of f is grossly wrong."""

    def forcing(x: Tensor, y: Tensor) -> Tensor:
        slow, fast = _mode(1, x, y), _mode(4, x, y)
        exact = 2 * torch.pi**2 * (slow + 32 * fast) + (slow + 2 * fast) ** 3
        scramble = (1e5 * torch.sin(1e3 * x + 2e3 * y)) % 1  # as good as random, but repeatable
        return exact + 3000 * (scramble < outliers)

    return pde.Problem(
        pde.Box(x=(0, 1), y=(0, 1)),
        equation=lambda s: -s.u_xx - s.u_yy + s.u**3 - forcing(s.x, s.y),
        conditions=[pde.Condition(lambda s: s.u)],
    )


def truth(points: Tensor) -> Tensor:
    """The solution from which f was made."""
    return _mode(1, *points.T) + 2 * _mode(4, *points.T)


def _mode(k: int, x: Tensor, y: Tensor) -> Tensor:
    return torch.sin(k * torch.pi * x) * torch.sin(k * torch.pi * y)
