"""A problem's residuals as functions of one vector: each field's weights, then the parameters."""

from collections.abc import Mapping
from itertools import accumulate

import torch
from torch import Tensor

from ..pde import Problem
from ..pde.terms import Linear, Placed
from .basis import Basis, coefficients, whitened


def column_slices(bases: Mapping[str, Basis]) -> dict[str, slice]:
    """Where each field's weights lie in the vector."""
    ends = accumulate(len(basis) for basis in bases.values())
    return {f: slice(end - len(b), end) for (f, b), end in zip(bases.items(), ends, strict=True)}


class System:
    """Terms at their points, under given bases.

    The weights here are whitened, but not divided by the amplitude, so they are in the field's
    units and stay put when the amplitude changes.
    """

    def __init__(self, problem: Problem, bases: Mapping[str, Basis], placed: list[Placed]) -> None:
        self.problem, self.bases, self.placed = problem, bases, placed
        self.roots: dict[str, Tensor] = {}
        self._covariances: list[dict] = [{} for _ in placed]
        for field in bases:
            self.refresh(field)

    def refresh(self, field: str) -> None:
        """Take up a change to one field's basis."""
        basis = self.bases[field]
        self.roots[field] = basis.root()
        for each, covariances in zip(self.placed, self._covariances, strict=True):
            reads = [read for read in each.term.reads if read.field == field]
            covariances.update(zip(reads, basis.covariances(reads, each.points), strict=True))
        self.columns = column_slices(self.bases)
        self.free = slice(sum(map(len, self.bases.values())), None)

    def values(self, unknowns: Tensor) -> list[Tensor]:
        """Each term's reads, ``(..., reads, n)``, for ``(..., unknowns)``."""
        own = {f: coefficients(self.roots[f], unknowns[..., at]) for f, at in self.columns.items()}
        return [
            torch.stack(
                [
                    self.bases[r.field].combine(r, matrices[r], own[r.field])
                    for r in each.term.reads
                ],
                -2,
            )
            for each, matrices in zip(self.placed, self._covariances, strict=True)
        ]

    def residuals(self, unknowns: Tensor) -> list[Tensor]:
        """Each term's residual, ``(rows, n)``."""
        parameters = self.problem.priors.values(unknowns[self.free])
        pairs = zip(self.placed, self.values(unknowns), strict=True)
        return [each.residual(values, parameters) for each, values in pairs]

    def linearised(self, unknowns: Tensor) -> list[Linear]:
        """Each term's residual and slopes."""
        parameters = self.problem.priors.values(unknowns[self.free])
        pairs = zip(self.placed, self.values(unknowns), strict=True)
        return [each.linearised(values, parameters) for each, values in pairs]

    def jacobian(self, linear: list[Linear], unknowns: Tensor) -> Tensor:
        """The slopes of all the residuals, laid end to end, in the unknowns."""
        stretch = self.problem.priors.linearised(unknowns[self.free])[0]
        sizes = [state.residual.numel() for state in linear]
        parts = []
        for field, root in self.roots.items():
            matrix = root.new_zeros(sum(sizes), len(root))
            for each, state, covariances, rows in zip(
                self.placed, linear, self._covariances, matrix.split(sizes), strict=True
            ):
                for read, slopes in zip(each.term.reads, state.by_read.unbind(1), strict=True):
                    if read.field == field:
                        rows.view(*slopes.shape, -1).addcmul_(slopes[..., None], covariances[read])
            parts.append(whitened(root, matrix))
        if len(stretch):
            parts.append(torch.cat([s.by_parameter.mT.flatten(0, 1) for s in linear]) * stretch)
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]


def flat(residuals: list[Tensor]) -> Tensor:
    """The terms' ``(..., rows, n)`` residuals laid end to end."""
    return torch.cat([residual.flatten(-2) for residual in residuals], -1)
