"""The least-squares problem on some patches, and its Gauss-Newton steps."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from .elimination import Elimination
from .joins import Joins
from .partition import Partition
from .points import placed_terms
from .rows import Rows

# The prior's precision on a step, and on one in a patch that is partly outside, over its misfit.
_DAMPING = 1e-10
_DAMPING_IF_CUT = 1e-3
_LEAPS = 4
_CRAWL = 0.3  # the longest such step in any patch, over the field's scale
_SHORTEST = 0.02  # share of a full step
_BLOWN = 2  # unless it multiplies the residual by this, as a stiff reaction does
_GROWTH = 30  # of a field in time, beyond which its early patches get their own scales
_SETTLED = 30  # a step, over the residual, that is within the error anyway


class PatchSystem:
    """The joins and the terms of a partition, in units of the fields' ``scales``.

    Attributes:
        partition: The present solution.
        local: The scales for each patch.
        residual: Its weighted residuals: the joins', then each term's.
        converged: Whether the last :meth:`solve` did.
    """

    def __init__(
        self,
        partition: Partition,
        scales: Tensor,
        past: Partition | None = None,
        ease: float = 1,
        sizes: Tensor | None = None,
    ) -> None:
        """Patches of the ``past`` are joined to, and stay. :class:`Rows` describes ``ease``."""
        self.partition, self.scales, self.converged = partition, scales, False
        self.past, self.ease, self._sizes = past, ease, sizes
        self.local = local = scales.expand(len(partition), -1)
        if sizes is not None and (axis := partition.problem.time_axis) is not None:
            # Or least squares would give up the small start of a solution that grows.
            self.local = local = local.minimum(_GROWTH * partition.peaks(axis).maximum(sizes))
        self.joins = Joins.of(partition, past, local)
        self.terms = [Rows(*each, partition, local, ease) for each in placed_terms(partition)]
        self.elimination = Elimination(partition, self.joins)
        self._owners = [self.joins.owners, *(rows.owners for rows in self.terms)]
        self.residual = self._weighted(partition, [rows.linear.residual for rows in self.terms])

    @classmethod
    def scaled(cls, partition: Partition, sizes: Tensor) -> "PatchSystem":
        """In the scales of a rough solution, and of the ``sizes`` that the problem suggests."""
        return cls(partition, partition.spreads().maximum(1e-3 * sizes), sizes=sizes)

    def on(self, partition: Partition) -> "PatchSystem":
        """The same problem on other patches."""
        return PatchSystem(partition, self.scales, self.past, self.ease, self._sizes)

    def solve(
        self, most_steps: int, enough: float = 0.0, late: Callable[[], bool] = lambda: False
    ) -> "PatchSystem":
        """Step until a further step would hardly help, or could remove no more than ``enough``."""
        self.converged, bold = False, True
        for _ in range(most_steps if self.residual.isfinite().all() else 0):
            start, step, before = self.partition, self._step(), self.residual.norm()
            size = self._size(step)
            small, change = bool(size <= _SETTLED * before), replace(start, weights=step)
            foreseen = self._weighted(start, [rows.foreseen(change) for rows in self.terms])
            after, share = self._move(start, step), 1.0
            surprise = (self.residual - foreseen)[len(self.joins.owners) :].norm()
            small = small and bool(after < _BLOWN * before or before < 1e-12)
            if not after < before and bold and not small and size < 1:
                bold = bool((after := self._leap(before)) < before)
            while not after < before and share > 0:
                share = share / 2 if share > _SHORTEST else 0
                after = self._move(start, share * step.nan_to_num(0, 0, 0))
            slow = bool(after >= 0.98 * before)
            exact = share == 1 and surprise < max(0.1 * float(after), enough)
            self.converged = bool(exact or (slow and small))
            if self.converged or slow or late():
                break
        return self

    def crawl(self, most_steps: int, late: Callable[[], bool]) -> "PatchSystem":
        """Take short steps for as long as the full step shrinks, whatever the residual does.

        A thin front that is a few widths off can reach its place no other way. If this does not end
        in a lower residual, it is undone.
        """
        start, before, shortest = self.partition, self.residual.norm(), math.inf
        for _ in range(most_steps if before.isfinite() else 0):
            size = self._size(step := self._step())
            if late() or not _CRAWL / 10 < size < 1.5 * shortest:
                break
            shortest = min(shortest, float(size))
            self._move(self.partition, (_CRAWL / size).clamp_max(1) * step)
        if self.solve(3, late=late).residual.norm() < before:
            return self
        self.converged = False
        self._move(start, torch.zeros_like(start.weights))
        return self

    def response(self, residuals: Tensor) -> Tensor:
        """The changes, ``(patches, fields, features, k)``, that best cause ``k`` residuals."""
        return self.elimination.solve(self._blocks(residuals))

    def undetermined(self) -> Tensor:
        """The part of the weights that only the damping holds in place."""
        nothing = torch.zeros_like(self.residual)[:, None]
        return self.elimination.solve(self._blocks(nothing, self.partition.weights))[..., 0]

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
                rows = Rows(placed, scatter, partition, self.local, self.ease, units[placed.term])
                total.index_add_(0, rows.owners, rows.weighted(rows.linear.residual).square())
        return total.sqrt().nan_to_num(math.inf)

    def _step(self) -> Tensor:
        return self.response(-self.residual[:, None])[..., 0]

    def _size(self, step: Tensor) -> Tensor:
        return (step / self.local[..., None]).norm(dim=2).max()

    def _move(self, start: Partition, step: Tensor) -> Tensor:
        """Go a step from ``start``, and return the size of the residual there."""
        self.partition = replace(start, weights=start.weights + step)
        for rows in self.terms:
            rows.linear = rows.linearised(self.partition)
        self.residual = self._weighted(self.partition, [r.linear.residual for r in self.terms])
        return self.residual.norm()

    def _leap(self, target: Tensor) -> Tensor:
        """Go on with full steps, back into a curved valley that the last one left."""
        size = self.residual.norm()
        for _ in range(_LEAPS if size.isfinite() else 0):
            last, size = size, self._move(self.partition, self._step())
            if not target <= size < last:
                break
        return size

    def _weighted(self, partition: Partition, residuals: list[Tensor]) -> Tensor:
        terms = [rows.weighted(own) for rows, own in zip(self.terms, residuals, strict=True)]
        return torch.cat([self.joins.residual(partition.weights), *terms])

    def _split(self, residuals: Tensor) -> tuple[Tensor, ...]:
        return residuals.split([len(owners) for owners in self._owners])

    def _blocks(
        self, residuals: Tensor, prior: Tensor | None = None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        partition = self.partition
        counts = [owners.bincount(minlength=len(partition)).tolist() for owners in self._owners]
        sides = (part.split(own) for part, own in zip(self._split(residuals), counts, strict=True))
        slopes = (self.joins.matrix.split(counts[0]), *(r.jacobians(partition) for r in self.terms))
        ridges = (1 / self.local).repeat_interleave(len(partition.polynomials), 1)
        dampings = _DAMPING + partition.cut * _DAMPING_IF_CUT * self.misfits().clamp_max(1e-3)
        ridges = dampings[:, None] * ridges
        pulls = ridges * (0 if prior is None else prior.flatten(1))
        for rows, right, ridge, pull in zip(
            zip(*slopes, strict=True), zip(*sides, strict=True), ridges, pulls, strict=True
        ):
            pull = pull[:, None].expand(-1, residuals.shape[1])
            yield torch.cat([*rows, ridge.diag()]), torch.cat([*right, pull])
