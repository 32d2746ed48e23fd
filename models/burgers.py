"""Burgers' equation: u_t + u u_x = nu u_xx on [-1, 1] x [0, 1], from u = -sin(pi x)."""

import pyro.distributions as dist
import torch
from torch import Tensor

from pyro_genuq import pde

VISCOSITY = 0.1


def problem(nu: float = VISCOSITY, length: float = 1, size: float = 1) -> pde.Problem:
    """The forward problem, in units that make x and t ``length`` and u ``size`` times larger."""
    return pde.Problem(
        pde.Box(x=(-length, length), t=(0, length)),
        equation=lambda s: s.u_t + s.u / size * s.u_x - nu * length * s.u_xx,
        conditions=_conditions(length, size),
    )


def inverse(count: int = 50, noise: float = 0.02) -> pde.Problem:
    """Find the viscosity from fresh noisy values of u. The prior's median is 0.37."""
    domain = problem().domain
    points = domain.from_unit(torch.rand(count, 2, dtype=torch.float64))
    values = truth(points) + noise * torch.randn(count, dtype=torch.float64)
    return pde.Problem(
        domain,
        equation=lambda s: s.u_t + s.u * s.u_x - s.nu * s.u_xx,
        conditions=_conditions(1, 1),
        parameters={"nu": dist.LogNormal(-1.0, 1.0)},
        observations=[pde.Observations("u", points, values, noise=noise)],
    )


def truth(points: Tensor, nu: float = VISCOSITY) -> Tensor:
    """The Cole-Hopf solution, by quadrature in log space."""
    z = torch.linspace(-25, 25, 3001, dtype=torch.float64, device=points.device)
    start = torch.pi * (points[:, :1] - (2 * nu * points[:, 1:]).sqrt() * z)
    weights = torch.softmax(-(z**2) / 2 - start.cos() / (2 * torch.pi * nu), 1)
    return -(weights * start.sin()).sum(1)


def _conditions(length: float, size: float) -> list[pde.Condition]:
    return [
        pde.Condition(lambda s: s.u + size * torch.sin(torch.pi * s.x / length), on="t_min"),
        pde.Condition(lambda s: s.u, on=["x_min", "x_max"]),
    ]
