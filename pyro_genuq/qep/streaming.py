"""Very many collocation points, a block at a time."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from ..pde.terms import Placed
from .likelihood import pointwise_weights
from .system import System

if TYPE_CHECKING:
    from .level import Level

_ENTRIES = 2**22  # in one block's matrix, if that gives it several rows for each column
_PASSES = 6


def blocks(each: Placed, columns: int) -> Iterator[Placed]:
    """A term's points in parts. Observations stay whole."""
    size = max(_ENTRIES // columns, 3 * columns) if each.term.points is None else len(each.points)
    for start in range(0, len(each.points), size):
        yield each[start : start + size]


def polish(level: "Level") -> None:
    """From a solution on fewer points, take Gauss-Newton steps on all, with the scales fixed."""
    unknowns, least = level.unknowns, math.inf
    for _ in range(_PASSES):
        triangle, energy = _factored(level, unknowns)
        if not energy < least:
            unknowns = (unknowns + level.unknowns) / 2
            continue
        level.unknowns, least, matrix = unknowns, energy, triangle[:-1, :-1]
        root = solve_triangular(matrix, torch.ones_like(unknowns).diag(), upper=True)
        unknowns = unknowns - solve_triangular(matrix, triangle[:-1, -1:], upper=True)[:, 0]
        if not level.sites.noises[0].learned:
            level.solution.root = root
        if level.solution.linear or triangle[:-1, -1].square().sum() < level.sites.negligible:
            level.unknowns = unknowns
            break
    level.solution = replace(level.solution, unknowns=level.unknowns)


def _factored(level: "Level", unknowns: Tensor) -> tuple[Tensor, float]:
    """The triangular factor of the weighted Jacobian beside the residual, and the energy."""
    problem, sites, free = level.problem, level.sites, level.system.free
    ridge, pull = sites.prior_rows(unknowns)
    triangle = torch.cat([ridge.diag(), pull[:, None]], 1)
    energy = pull[: free.start].square().sum() + 2 * problem.priors.penalty(unknowns[free])
    noises = {t: s for g, s in zip(problem.noise_groups, sites.noises, strict=True) for t in g}
    for whole, units in zip(level.collocation.placed(), level.row_units, strict=True):
        site = noises[whole.term]
        precision = site.precision * (level.dilution if site is sites.noises[0] else 1)
        for each in blocks(whole, len(unknowns)):
            system = System(problem, level.bases, [each])
            (linear,) = system.linearised(unknowns)
            weights = precision / units[:, None].expand_as(linear.residual) ** 2
            if sites.pointwise:
                weights *= pointwise_weights(
                    sites.q, linear.residual / (site.core * units[:, None])
                )
            rows = torch.cat([system.jacobian([linear], unknowns), linear.residual.view(-1, 1)], 1)
            rows *= weights.sqrt().view(-1, 1)
            energy += rows[:, -1].square().sum()
            triangle = torch.linalg.qr(torch.cat([triangle, rows]), mode="r").R
    return triangle, float(energy)
