"""Regression on values and gradients: the Rastrigin and Rosenbrock functions."""

from collections.abc import Callable

import torch
from torch import Tensor

from pyro_genuq import pde


def rastrigin(points: Tensor) -> Tensor:
    """A bowl with ripples of period 1, usually taken on [-5.12, 5.12] along each axis."""
    return (10 + points**2 - 10 * torch.cos(2 * torch.pi * points)).sum(-1)


def rosenbrock(points: Tensor) -> Tensor:
    """A curved valley, usually taken on [-2.048, 2.048] along each axis."""
    x, y = points.unbind(-1)
    return (1 - x) ** 2 + 100 * (y - x**2) ** 2


def problem(
    function: Callable[[Tensor], Tensor], reach: float, noise: float = 0, outliers: float = 0
) -> pde.Problem:
    """Values and gradients on a 20 x 20 grid out to ``reach``, with a noise that is not stated.

    ``noise`` is a share of each quantity's standard deviation. A share ``outliers`` of the data is
    off by five of those.
    """
    domain = pde.Box(x=(-reach, reach), y=(-reach, reach))
    points = domain.grid(20)
    exact = torch.cat([function(points)[None], torch.vmap(torch.func.grad(function))(points).T])
    errors = noise * torch.randn_like(exact) + 5 * (torch.rand_like(exact) < outliers)
    data = zip(("u", "u_x", "u_y"), exact + exact.std(1, keepdim=True) * errors, strict=True)
    return pde.Problem(domain, observations=[pde.Observations(f, points, v) for f, v in data])
