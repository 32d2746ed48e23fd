"""One term's residuals on the patches, weighted so that each reads as a relative error."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from ...pde.domain import Scatter
from ...pde.terms import Linear, Placed
from ...pde.units import rms
from .partition import Partition
from .polynomials import wavenumber

_FAINTEST = 1e-4  # a patch's slope, over that of all patches
_CONDITION_DEGREE = 2  # at which a condition's derivatives are weighed
_PATCHES = 32  # whose Jacobians are built at a time


class Rows:
    """A term at its points, with weights that suit the state it starts from.

    A smooth residual in the equation causes a far larger error than a wiggly one. So the residual's
    part in each feature is divided by what that feature would cause. Without this, a solve would
    buy a fit at a corner or a shock with a leak of flux, and err everywhere.

    Attributes:
        linear: The term at the present solution.
        units: ``(rows, patches)``, the residual that a patch's finest feature would cause.
        owners: The patch of each weighted residual.
    """

    def __init__(
        self,
        placed: Placed,
        scatter: Scatter,
        partition: Partition,
        scales: Tensor,
        ease: float,
        units: Tensor | None = None,
    ) -> None:
        """``ease`` multiplies the equation's highest derivatives, which makes its layers wider.

        ``scales`` has a row for each patch. Given ``units``, the residuals only serve as a check,
        and all features count alike.
        """
        self.placed, self.scatter, self.term = placed, scatter, placed.term
        orders = scales.new_tensor([sum(read.orders) for read in self.term.reads])[:, None]
        self._eases = 1 + (ease - 1) * self.term.is_equation * (orders == orders.max()).double()
        self.linear, self._boosts = self.linearised(partition), None
        self.owners = scatter.owners.repeat_interleave(self.term.rows)
        degrees, roots = partition.polynomials.degrees, scatter.weights.sqrt()
        if units is None:
            finest = partition.degree if self.term.is_equation else _CONDITION_DEGREE
            units = self._gains(partition, scales, torch.full_like(degrees[:1], finest))[..., 0]
            if self.term.is_equation:
                self._boosts = units[..., None] / self._gains(partition, scales, degrees) - 1
                plain = [partition.problem.names.derivative(None)]
                self._tests = roots[:, None] * partition.features(plain, *scatter[:2])[0]
        self.units, self._factors = units, roots / units[:, scatter.owners]

    def linearised(self, partition: Partition) -> Linear:
        """The residual and its slopes in the reads."""
        values = partition.read(self.term.reads, *self.scatter[:2])
        linear = self.placed.linearised(self._eases * values, values.new_empty(0))
        return linear._replace(by_read=self._eases * linear.by_read)

    def weighted(self, residual: Tensor) -> Tensor:
        """From ``(rows, n)`` to one vector, point by point."""
        residual, owners = self._factors * residual, self.scatter.owners
        if self._boosts is not None:
            parts = torch.zeros_like(self._boosts)
            parts.index_add_(1, owners, residual[..., None] * self._tests)
            residual += torch.linalg.vecdot((parts * self._boosts)[:, owners], self._tests)
        return residual.T.flatten()

    def foreseen(self, change: Partition) -> Tensor:
        """The residual, ``(rows, n)``, that the slopes foresee after a change in the weights."""
        moves = change.read(self.term.reads, *self.scatter[:2])
        return self.linear.residual + (self.linear.by_read * moves).sum(1)

    def jacobians(self, partition: Partition) -> Iterator[Tensor]:
        """Each patch's slopes of :meth:`weighted` in its weights."""
        (points, owners), reads, count = self.scatter[:2], self.term.reads, len(partition)
        starts = torch.searchsorted(owners, torch.arange(count + 1).to(owners)).tolist()
        slopes = self._factors[:, None] * self.linear.by_read
        slopes = (slopes * partition.stretches(reads)[:, owners]).permute(1, 2, 0)[..., None]
        for first, last in pairwise([*range(0, count, _PATCHES), count]):
            at = slice(starts[first], starts[last])
            found = points.new_zeros(len(points[at]), self.term.rows, *partition.weights.shape[1:])
            features = partition.features(reads, points[at], owners[at])
            for read, slope, own in zip(reads, slopes, features, strict=True):
                field = partition.problem.fields.index(read.field)
                found[:, :, field].addcmul_(slope[at], own[:, None])
            for patch in range(first, last):
                start, stop = starts[patch : patch + 2]
                own = found[start - at.start : stop - at.start].flatten(2)
                if self._boosts is not None:
                    tests = self._tests[start:stop]
                    parts = (tests.T @ own.flatten(1)).unflatten(1, own.shape[1:])
                    parts *= self._boosts[:, patch].T[..., None]
                    own.flatten(1).addmm_(tests, parts.flatten(1))
                yield own.flatten(0, 1)

    def _gains(self, partition: Partition, scales: Tensor, degrees: Tensor) -> Tensor:
        """``(rows, patches, features)``: the residual that features of those degrees cause."""
        reads, slopes, (_, owners, weights, _) = self.term.reads, self.linear.by_read, self.scatter
        sums = slopes.new_zeros(*slopes.shape[:2], len(partition))
        sums.index_add_(2, owners, weights * slopes.square())
        typical = (sums / owners.bincount(weights, len(partition)).clamp_min(1e-300)).sqrt()
        typical = typical.maximum(_FAINTEST * rms(slopes)[..., None])
        fields = [partition.problem.fields.index(read.field) for read in reads]
        orders = scales.new_tensor([read.orders for read in reads])
        growth = (wavenumber(degrees) ** orders[:, None]).prod(2)
        sizes = typical * scales.T[fields] * partition.stretches(reads)
        found = (sizes.mT.square() @ growth.square()).sqrt()
        return found.where(found > 0, 1)
