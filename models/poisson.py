"""The GenUQ paper's stochastic Poisson equation: div a(grad v) = u on the unit disk, v = 0 on it.

The forcing u is a Gaussian process and the flux a is a random monotone network.
"""

from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
import skfem
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.linalg import splu
from scipy.spatial import Delaunay
from skfem.models import laplace, mass

Field = NDArray[np.float64]
SPACING = 0.025
TOLERANCE = 1e-8  # of the residual, relative to the load
CONDUCTIVITY = 0.5  # without this linear term the flux is bounded, and there may be no solution
SATURATION = 0.03  # a usual size of grad v, so that the units do leave their linear range


@dataclass(frozen=True)
class Flux:
    """a(p) = c p + W' clip(W p + b, -s, s): one hidden layer of two hard sigmoids, rescaled.

    It is the gradient of a strictly convex function, and so monotone.
    """

    weight: Field  # (2, 2)
    bias: Field  # (2, 1)

    @classmethod
    def draw(cls, rng: np.random.Generator) -> "Flux":
        return cls(rng.standard_normal((2, 2)), SATURATION * rng.uniform(-1, 1, (2, 1)))

    def hidden(self, p: Field) -> Field:
        """The units' inputs at gradients ``(2, n)``."""
        return self.weight @ p + self.bias

    def __call__(self, p: Field) -> Field:
        return CONDUCTIVITY * p + self.weight.T @ self.hidden(p).clip(-SATURATION, SATURATION)


class Disk:
    """P1 elements on rings of nodes, with edges of about ``spacing``."""

    def __init__(self, spacing: float) -> None:
        rings = [np.zeros(1, complex)]
        for radius in np.linspace(0, 1, round(2 / 3**0.5 / spacing) + 1)[1:]:
            count = round(2 * np.pi * radius / spacing)
            rings.append(radius * np.exp(2j * np.pi * np.arange(count) / count))
        nodes = np.concatenate(rings)
        self.points = np.stack([nodes.real, nodes.imag], 1)
        self.inside = slice(0, len(nodes) - len(rings[-1]))
        self.mesh = skfem.MeshTri(self.points.T.copy(), Delaunay(self.points).simplices.T.copy())
        self.basis = skfem.Basis(self.mesh, skfem.ElementTriP1())
        self.mass = mass.assemble(self.basis)
        self.weights = self.mass @ np.ones(len(nodes))

    def forcing(self, rng: np.random.Generator) -> Field:
        """A draw with covariance 0.04 exp(-6.25 |x - x'|^2), as smoothed white noise."""
        x, y = self._bumps
        return 0.2 * np.einsum("ni,ni->n", x @ rng.standard_normal((x.shape[1],) * 2), y)

    def solve(self, u: Field, flux: Flux) -> Field:
        """The solution at the nodes, by Barzilai-Borwein steps on the convex energy.

        The Laplacian preconditions every flux, so its one factorisation serves all solves.
        """
        gradient, divergence, factor = self._operators
        load = (self.mass @ u)[self.inside]
        v, residual = np.zeros_like(load), load
        step = 1 / (CONDUCTIVITY + np.square(flux.weight).sum() / 2)
        for _ in range(500):
            if np.linalg.norm(residual) <= TOLERANCE * np.linalg.norm(load):
                return np.pad(v, (0, len(u) - len(v)))
            direction, before = factor.solve(residual), residual
            v -= step * direction
            residual = divergence @ flux((gradient @ v).reshape(2, -1)).ravel() + load
            step *= (direction @ before) / (direction @ (before - residual))
        raise RuntimeError(f"The Poisson solve did not converge for {flux}.")

    @cached_property
    def _bumps(self) -> Field:
        centres = np.linspace(-2, 2, 33)
        bumps = np.exp(-12.5 * (self.points.T[..., None] - centres) ** 2)
        return bumps / np.linalg.norm(bumps, axis=-1, keepdims=True)

    @cached_property
    def _operators(self) -> tuple[sparse.csr_array, sparse.csr_array, sparse.linalg.SuperLU]:
        """Interior values to each triangle's gradient, its weak adjoint, and the Laplacian's LU."""
        slopes = np.stack([shape[0].grad[..., 0].ravel() for shape in self.basis.basis])
        rows, columns = np.indices(slopes.shape)[1], np.tile(self.basis.element_dofs, 2)
        gradient = sparse.csr_array((slopes.ravel(), (rows.ravel(), columns.ravel())))
        gradient = gradient[:, self.inside]
        stiffness = laplace.assemble(self.basis)[self.inside, self.inside].tocsc()
        factor = splu(stiffness, "MMD_AT_PLUS_A", options={"SymmetricMode": True})
        return gradient, (gradient.T * np.tile(self.basis.dx.sum(1), 2)).tocsr(), factor


disk = cache(Disk)


def pair(index: int, spacing: float = SPACING) -> tuple[Field, Field]:
    """The data set's forcing of that number, and its solution under one flux."""
    rng, domain = np.random.default_rng((0, index)), disk(spacing)
    u = domain.forcing(rng)
    return u, domain.solve(u, Flux.draw(rng))


def redraw(u: Field, rng: np.random.Generator, spacing: float = SPACING) -> Field:
    """The solution for any forcing under a fresh flux."""
    return disk(spacing).solve(u, Flux.draw(rng))
