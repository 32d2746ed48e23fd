"""Steady Navier-Stokes: Kovasznay's flow behind a grid, as a system for u, v and the pressure."""

from typing import Any

import torch
from torch import Tensor

from pyro_genuq import pde

VISCOSITY = 1 / 40
_DECAY = 0.5 / VISCOSITY - (0.25 / VISCOSITY**2 + 4 * torch.pi**2) ** 0.5


def problem() -> pde.Problem:
    """The velocity is given on the boundary, and the pressure at one point."""

    def equations(s: Any) -> tuple[Tensor, ...]:
        return (
            s.u * s.u_x + s.v * s.u_y + s.p_x - VISCOSITY * (s.u_xx + s.u_yy),
            s.u * s.v_x + s.v * s.v_y + s.p_y - VISCOSITY * (s.v_xx + s.v_yy),
            s.u_x + s.v_y,
        )

    return pde.Problem(
        pde.Box(x=(-0.5, 1), y=(-0.5, 1.5)),
        equations,
        [pde.Condition(lambda s: (s.u - _flow(s.x, s.y)["u"], s.v - _flow(s.x, s.y)["v"]))],
        fields=("u", "v", "p"),
        observations=[pde.Observations("p", [[0, 0]], [0], noise=0)],
    )


def truth(points: Tensor, field: str = "u") -> Tensor:
    """The exact solution."""
    return _flow(*points.T)[field]


def _flow(x: Tensor, y: Tensor) -> dict[str, Tensor]:
    wake, phase = torch.exp(_DECAY * x), 2 * torch.pi * y
    return {
        "u": 1 - wake * phase.cos(),
        "v": _DECAY / (2 * torch.pi) * wake * phase.sin(),
        "p": (1 - wake**2) / 2,
    }
