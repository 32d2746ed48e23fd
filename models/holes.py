"""Laplace's equation on a square with four round holes: u is 1 outside and 0 on the holes."""

import numpy as np
import skfem
import torch
from scipy.spatial import Delaunay
from skfem.models import laplace
from torch import Tensor

from pyro_genuq import pde

CENTRES, RADIUS, SIDES = 0.3 * np.array([1 + 1j, 1 - 1j, -1 + 1j, -1 - 1j]), 0.1, 128


def mesh() -> skfem.MeshTri:
    """Triangles between the square and the holes, which are polygons."""
    line, turns = np.linspace(-0.5, 0.5, 41), np.exp(2j * np.pi * np.arange(SIDES) / SIDES)
    grid = (line + 1j * line[:, None]).ravel()
    rings = CENTRES[:, None, None] + RADIUS * np.array([1, 1.07, 1.16])[:, None] * turns
    nodes = np.append(grid[_distance(grid) > 1.25 * RADIUS], rings)
    cells = Delaunay(corners := np.stack([nodes.real, nodes.imag], 1)).simplices
    cells = cells[_distance(nodes[cells].mean(1)) > RADIUS]
    return skfem.MeshTri(corners.T.copy(), cells.T.copy()).with_boundaries(
        {"walls": lambda x: abs(x).max(0) > 0.49, "holes": lambda x: abs(x).max(0) < 0.49}
    )


def problem() -> pde.Problem:
    """The solver takes only its shape from the mesh."""
    return pde.Problem(
        pde.Mesh(mesh()),
        equation=lambda s: s.u_xx + s.u_yy,
        conditions=[
            pde.Condition(lambda s: s.u - 1, on="walls"),
            pde.Condition(lambda s: s.u, on="holes"),
        ],
    )


def truth(points: Tensor, refinements: int = 2) -> Tensor:
    """Quadratic finite elements."""
    basis = skfem.Basis(mesh().refined(refinements), skfem.ElementTriP2())
    u = basis.zeros()
    u[basis.get_dofs("walls")] = 1
    u = skfem.solve(*skfem.condense(laplace.assemble(basis), x=u, D=basis.get_dofs()))
    parts = [basis.probes(part.T.cpu().numpy()) @ u for part in points.split(20)]
    return torch.tensor(np.concatenate(parts)).to(points)


def _distance(points: np.ndarray) -> np.ndarray:
    return np.asarray(abs(points[:, None] - CENTRES).min(1))
