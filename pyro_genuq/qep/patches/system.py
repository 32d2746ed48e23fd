"""The least-squares problem on some patches, and its Gauss-Newton steps."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ...pde.terms import Linear
from .elimination import Elimination
from .joins import Joins
from .partition import Partition
from .points import placed_terms
from .rows import Rows

# The prior's precision on a step, and on one in a patch that is partly outside, over its misfit.
_DAMPING = 1e-10
_DAMPING_IF_CUT = 1e-3
_SHORTEST = 0.01  # share of a full step
_SETTLED = 30  # a step, over the residual, that is within the error anyway


class PatchSystem:
    """The joins and the terms of a partition, in units of the fields' ``scales``.

    Attributes:
        partition: The present solution.
        residual: Its weighted residuals: the joins', then each term's.
        converged: Whether the last :meth:`solve` did.
    """

    def __init__(
        self, partition: Partition, scales: Tensor, past: Partition | None = None, ease: float = 1
    ) -> None:
        """Patches of the ``past`` are joined to, and stay. :class:`Rows` describes ``ease``."""
        self.partition, self.scales, self.converged = partition, scales, False
        self.past, self.ease = past, ease
        self.joins = Joins.of(partition, past, scales)
        self.terms = [Rows(*each, partition, scales, ease) for each in placed_terms(partition)]
        self.elimination = Elimination(partition, self.joins)
        self._owners = [self.joins.owners, *(rows.owners for rows in self.terms)]
        self.residual = self._weighted(partition, [rows.linear for rows in self.terms])

    def on(self, partition: Partition) -> "PatchSystem":
        """The same problem on other patches."""
        return PatchSystem(partition, self.scales, self.past, self.ease)

    def solve(self, most_steps: int, enough: float = 0.0) -> "PatchSystem":
        """Step until a further step would hardly help, or could remove no more than ``enough``."""
        self.converged = False
        for _ in range(most_steps if self.residual.isfinite().all() else 0):
            step, before = self.response(-self.residual[:, None])[..., 0], self.residual.norm()
            small = bool((step / self.scales[:, None]).norm(dim=2).max() <= _SETTLED * before)
            share = 2.0
            while (share := share / 2) > _SHORTEST:
                trial = replace(self.partition, weights=self.partition.weights + share * step)
                linear = [rows.linearised(trial) for rows in self.terms]
                if (residual := self._weighted(trial, linear)).norm() < before:
                    break
            else:
                self.converged = small
                break
            change, surprises = replace(trial, weights=share * step), []
            for rows, state in zip(self.terms, linear, strict=True):
                surprises.append(rows.weighted(state.residual - rows.foreseen(change)))
                rows.linear = state
            self.partition, self.residual, after = trial, residual, float(residual.norm())
            slow = after > 0.98 * before
            foreseen = share == 1 and torch.cat(surprises).norm() < max(0.1 * after, enough)
            self.converged = bool(foreseen or (slow and small))
            if self.converged or slow:
                break
        return self

    def response(self, residuals: Tensor) -> Tensor:
        """The changes, ``(patches, fields, features, k)``, that best cause ``k`` residuals."""
        return self.elimination.solve(self._blocks(residuals))

    def noise(self, count: int) -> Tensor:
        """Draws of white residuals, as large as the present ones for each patch and term."""
        sizes = []
        for owners, own in zip(self._owners, self._split(self.residual), strict=True):
            sizes.append((owners.bincount(own.square()) / owners.bincount())[owners].sqrt())
        size = torch.cat(sizes)[:, None]
        return size * torch.randn(len(size), count, dtype=size.dtype, device=size.device)

    def misfits(self) -> Tensor:
        """The size of each patch's residuals."""
        return torch.cat(self._owners).bincount(self.residual.square(), len(self.partition)).sqrt()

    def fresh_misfits(self) -> Tensor:
        """The same for the terms alone, at points that the solve has not seen."""
        partition, units = self.partition, {rows.term: rows.units for rows in self.terms}
        total = self.residual.new_zeros(len(partition))
        for placed, scatter in placed_terms(partition, fresh=True):
            if placed.term in units:
                rows = Rows(placed, scatter, partition, self.scales, self.ease, units[placed.term])
                total.index_add_(0, rows.owners, rows.weighted(rows.linear.residual).square())
        return total.sqrt().nan_to_num(math.inf)

    def _weighted(self, partition: Partition, linear: list[Linear]) -> Tensor:
        pairs = zip(self.terms, linear, strict=True)
        terms = [rows.weighted(state.residual) for rows, state in pairs]
        return torch.cat([self.joins.residual(partition.weights), *terms])

    def _split(self, residuals: Tensor) -> tuple[Tensor, ...]:
        return residuals.split([len(owners) for owners in self._owners])

    def _blocks(self, residuals: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        partition = self.partition
        counts = [owners.bincount(minlength=len(partition)).tolist() for owners in self._owners]
        sides = (part.split(own) for part, own in zip(self._split(residuals), counts, strict=True))
        slopes = (self.joins.matrix.split(counts[0]), *(r.jacobians(partition) for r in self.terms))
        ridge = (1 / self.scales).repeat_interleave(len(partition.polynomials)).diag()
        dampings = _DAMPING + partition.cut * _DAMPING_IF_CUT * self.misfits().clamp_max(1e-3)
        nothing = residuals.new_zeros(len(ridge), residuals.shape[1])
        for rows, right, damping in zip(
            zip(*slopes, strict=True), zip(*sides, strict=True), dampings, strict=True
        ):
            yield torch.cat([*rows, damping * ridge]), torch.cat([*right, nothing])
