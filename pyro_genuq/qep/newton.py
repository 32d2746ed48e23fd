"""Damped Gauss-Newton steps: the natural-gradient steps of the linearised model."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from ..pde.terms import Linear
from .sites import Sites
from .system import System, flat

_SHORTEST = 1e-3  # share of a full step
_CORRECTIONS = 3


class Gaussian:
    """The posterior of the unknowns under the linearised model, by a QR factorisation.

    The normal equations would square a condition number that is already near 1e8.
    """

    def __init__(
        self,
        system: System,
        sites: Sites,
        jacobian: Tensor,
        residual: Tensor,
        unknowns: Tensor,
        judged: Tensor | None = None,
    ) -> None:
        """Outliers are told by the residuals ``judged``, which by default are ``residual``."""
        self.system, self.jacobian, self.residual, self.start = system, jacobian, residual, unknowns
        self.row_weights = sites.row_precisions(residual if judged is None else judged).sqrt()
        self.ridge, pull = sites.prior_rows(unknowns)
        size = len(unknowns)
        stacked = jacobian.new_zeros(size, len(residual) + size).T  # by columns, as LAPACK wants
        torch.mul(jacobian, self.row_weights[:, None], out=stacked[:-size])
        stacked[-size:].diagonal().copy_(self.ridge)
        self._reflectors = torch.geqrf(stacked)
        self.triangle = self._reflectors[0][:size].triu()
        self.step = self._solve(residual, pull)
        self.decrement = float((self.triangle @ self.step).square().sum())

    def root(self) -> Tensor:
        """An upper triangular root of the covariance."""
        eye = torch.ones_like(self.step).diag()
        return solve_triangular(self.triangle, eye, upper=True)

    def energy(self, unknowns: Tensor, residual: Tensor) -> float:
        """Twice the negative log posterior, up to a constant, or infinity."""
        free = self.system.free
        squares = (self.row_weights * residual).square().sum()
        squares += (self.ridge * unknowns)[: free.start].square().sum()
        total = float(squares + 2 * self.system.problem.priors.penalty(unknowns[free]))
        return total if math.isfinite(total) else math.inf

    def surprise(self, unknowns: Tensor) -> float:
        """The prior's share of twice the negative log evidence, at the mean ``unknowns``."""
        volume = (self.triangle.diagonal().abs() / self.ridge).log().sum()
        return self.energy(unknowns, torch.zeros_like(self.residual)) + 2 * float(volume)

    def response(self, residual: Tensor) -> Tensor:
        """How far this much more residual would move the mean."""
        return self._solve(residual, torch.zeros_like(self.start))

    def advanced(self) -> tuple[Tensor, float]:
        """The unknowns after the longest share of the step that helps, and that share."""
        before, share = self.energy(self.start, self.residual), 1.0
        while share > _SHORTEST:
            unknowns, after = self._corrected(share)
            if after < before - 0.1 * share * self.decrement:
                return unknowns, share
            share /= 2
        return self.start, 0.0

    def _corrected(self, share: float) -> tuple[Tensor, float]:
        """A trial step, bent to follow the curved valley in which the equations hold."""
        straight = unknowns = self.start + share * self.step
        best, aim = (unknowns, math.inf), self.residual + share * (self.jacobian @ self.step)
        for _ in range(_CORRECTIONS + 1):
            residual = flat(self.system.residuals(unknowns))
            if (energy := self.energy(unknowns, residual)) >= best[1]:
                break
            best = unknowns, energy
            bend = residual - aim - self.jacobian @ (unknowns - straight)
            unknowns = straight + self.response(bend)
        return best

    def _solve(self, residual: Tensor, pull: Tensor) -> Tensor:
        target = torch.cat([self.row_weights * residual, pull])[:, None]
        rotated = torch.ormqr(*self._reflectors, target, transpose=True)[: len(pull)]
        return -solve_triangular(self.triangle, rotated, upper=True)[:, 0]


@dataclass
class Solution:
    """Where the steps ended."""

    unknowns: Tensor
    root: Tensor  # of the covariance
    converged: bool
    linear: bool  # whether the slopes never changed


def solve(system: System, sites: Sites, unknowns: Tensor, most_steps: int) -> Solution:
    """Alternate between a step and an update of the sites' scales, until neither matters."""
    linear, jacobian, constant = system.linearised(unknowns), None, True
    for _ in range(most_steps):
        residual = flat([state.residual for state in linear])
        jacobian = system.jacobian(linear, unknowns) if jacobian is None else jacobian
        sites.bound_noise(jacobian, residual)
        gaussian = Gaussian(system, sites, jacobian, residual, unknowns)
        (unknowns, share), root = gaussian.advanced(), gaussian.root()
        earlier, linear = linear, system.linearised(unknowns)
        residual = flat([state.residual for state in linear])
        drift = sites.update(gaussian, root, unknowns, residual)
        if not all(map(_same_slopes, earlier, linear)) or len(system.problem.priors):
            jacobian, constant = None, False
        if drift < sites.steady and (gaussian.decrement < sites.negligible or not share):
            break
    if (outliers := sites.outliers(residual)).any():
        # Each outlier keeps a bounded pull, and many on one side add up to a bias.
        root = widened(root, gaussian.response(outliers)[None])
    # Rounding, or weights that creep, can keep up steps that stay within the error bars.
    small = gaussian.decrement < 4 + 3 * sites.negligible or sites.at_rounding_level()
    return Solution(unknowns, root, small or constant, constant)


def widened(root: Tensor, directions: Tensor) -> Tensor:
    """A triangular root of the covariance plus the outer products of the rows of ``directions``."""
    triangle: Tensor = torch.linalg.qr(torch.cat([root.T, directions]), mode="r").R
    return triangle.T


def _same_slopes(one: Linear, other: Linear) -> bool:
    return bool(((one.by_read - other.by_read).abs() <= 1e-9 * one.by_read.abs()).all())
