"""Inverse Darcy flow on the unit square: find a in -div(exp(a) grad u) = 1 from values of u."""

from functools import cache
from typing import Any

import numpy as np
import skfem
import torch
from skfem.helpers import dot, grad
from skfem.models import unit_load
from torch import Tensor

from pyro_genuq import pde


def problem(count: int = 100, noise: float = 1e-3, outliers: float = 0) -> pde.Problem:
    """Fresh data at random points. A share ``outliers`` of them is off by 50 times the noise."""
    points = torch.rand(count, 2, dtype=torch.float64)
    values = pressure(points) + noise * torch.randn(count, dtype=torch.float64)
    values[: round(outliers * count)] += 50 * noise
    return pde.Problem(
        pde.Box(x=(0, 1), y=(0, 1)),
        fields=("u", "a"),
        equation=lambda s: s.a.exp() * (s.u_xx + s.u_yy + s.a_x * s.u_x + s.a_y * s.u_y) + 1,
        conditions=[pde.Condition(lambda s: s.u)],
        observations=[pde.Observations("u", points, values, noise=noise)],
    )


def truth(points: Tensor) -> Tensor:
    """The true a."""
    return torch.log(2 * torch.sin(2 * torch.pi * points).sum(-1).cosh())


def pressure(points: Tensor) -> Tensor:
    """The true u, by quadratic finite elements."""
    basis, values = _solution()
    return torch.from_numpy(basis.probes(points.numpy().T) @ values)


@cache
def _solution() -> tuple[Any, Any]:
    def flux(u: Any, v: Any, w: Any) -> Any:
        a = truth(torch.from_numpy(np.moveaxis(np.array(w.x), 0, -1)))
        return a.exp().numpy() * dot(grad(u), grad(v))

    basis = skfem.Basis(skfem.MeshTri().refined(6), skfem.ElementTriP2())
    matrix, load = skfem.BilinearForm(flux).assemble(basis), unit_load.assemble(basis)
    return basis, skfem.solve(*skfem.condense(matrix, load, D=basis.get_dofs()))
