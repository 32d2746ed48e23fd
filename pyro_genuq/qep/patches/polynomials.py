"""The features of one patch, and quadrature rules."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from numpy.polynomial import legendre
from torch import Tensor

from ...pde.domain import Rule


def wavenumber(degree: Tensor) -> Tensor:
    """About how much a derivative across a patch magnifies a feature of that degree."""
    return 1 + degree.double()


class Polynomials:
    """Orthonormal polynomials on the unit cube: the whitened RBF features of a long length-scale.

    They are those whose degrees along the axes lie in a ball, and come in order of its radius. So
    the features of a lower degree are the first ones.
    """

    def __init__(self, axes: int, degree: int, device: torch.device) -> None:
        self.axes, self.degree, self.device = axes, degree, device
        every = torch.tensor(list(np.ndindex(*[degree + 1] * axes)), device=device).long()
        squares, order = every.square().sum(1).sort(stable=True)
        self.degrees = every[order[squares < (degree + 0.5) ** 2]]  # (features, axes)
        self._maps: dict[tuple[int, int], Tensor] = {}

    def __len__(self) -> int:
        return len(self.degrees)

    def features(self, points: Tensor, orders: Sequence[Sequence[int]]) -> list[Tensor]:
        """``(n, features)`` for each derivative."""
        x = 2 * points.T - 1
        chebyshev = [torch.ones_like(x), x]
        for _ in range(self.degree - 1):
            chebyshev.append(torch.addcmul(-chebyshev[-2], x, chebyshev[-1], value=2))
        tables = torch.stack(chebyshev, 1).mT

        @cache
        def factor(axis: int, order: int) -> Tensor:
            return tables[axis] @ self._map(axis, order)

        none = points.new_ones(len(points), 1)
        return [
            math.prod(factors[1:], start=factors[0]) if factors else none
            for factors in ([factor(*pair) for pair in enumerate(each)] for each in orders)
        ]

    def values(self, points: Tensor) -> Tensor:
        """The features themselves."""
        return self.features(points, [(0,) * self.axes])[0]

    def tails(self, weights: Tensor) -> Tensor:
        """``(..., axes)``: how much of ``(..., features)`` is in each axis's last degrees."""
        squares = self.degrees.square().to(weights)
        radii = squares.sum(1, keepdim=True)
        shares = (radii > (self.degree - 1.5) ** 2) * squares / radii.clamp_min(1)
        return (weights.square() @ shares.square()).sqrt()

    def _map(self, axis: int, order: int) -> Tensor:
        """From Chebyshev polynomials to a derivative of each feature's factor."""
        if (axis, order) not in self._maps:
            nodes = np.cos(np.linspace(0, np.pi, self.degree + 1))
            series = legendre.legder(np.diag(np.sqrt(2 * np.arange(len(nodes)) + 1)), order, scl=2)
            matrix = np.polynomial.chebyshev.chebfit(
                nodes, legendre.legval(nodes, series).T, self.degree
            )
            self._maps[axis, order] = torch.tensor(matrix).to(self.device)[:, self.degrees[:, axis]]
        return self._maps[axis, order]


@cache
def polynomials(axes: int, degree: int, device: torch.device) -> Polynomials:
    """One shared :class:`Polynomials` for each shape."""
    return Polynomials(axes, degree, device)


@cache
def gauss(axes: int, count: int, device: torch.device) -> Rule:
    """Gauss-Legendre quadrature with ``count`` points along each axis."""
    nodes, weights = legendre.leggauss(count)
    return _product((1 + nodes) / 2, weights, axes, device)


@cache
def dense(axes: int, count: int, device: torch.device) -> Rule:
    """Points that all but reach the faces, for finding what part of a patch is in the domain."""
    nodes = np.linspace(0, 1, count)
    nodes = 0.5 * nodes + 0.25 * (1 - np.cos(np.pi * nodes))
    return _product(nodes.clip(1e-5, 1 - 1e-5), np.gradient(nodes), axes, device)


def _product(nodes: np.ndarray, weights: np.ndarray, axes: int, device: torch.device) -> Rule:
    at = np.array(list(np.ndindex(*[len(nodes)] * axes)), dtype=int)
    products = (weights / weights.sum())[at].prod(1)
    return Rule(torch.tensor(nodes[at], device=device), torch.tensor(products, device=device))
