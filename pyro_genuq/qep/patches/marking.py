"""Which patches to halve, and along which axes."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .partition import Fields, Partition
from .system import PatchSystem

# A patch counts by this power of its volume: with none, a singular point would take all the budget.
_VOLUME = 0.25
_COMPARABLE = 0.4  # an axis's tail, over the largest
_NARROWEST = 2.0**-30


class Marks(NamedTuple):
    """For each patch, how much it adds to the error, and the axes along which to halve it."""

    scores: Tensor
    along: Tensor
    own: float = 0.0  # the shortfall
    fresh: float = 0.0  # the same at fresh points

    @property
    def misfit(self) -> float:
        """The shortfall, unless the solve's own points have missed something."""
        return max(self.own, self.fresh / 10)

    @classmethod
    def of(cls, system: PatchSystem) -> "Marks":
        """Judge a solution by its residuals, at fresh points too, and by its last features.

        Least squares spreads one patch's trouble over the residuals of others. Their features stay
        smooth, which tells them apart.
        """
        partition, own, fresh = system.partition, system.misfits(), system.fresh_misfits()
        tails = tails_of(partition, system.local)
        # Outside the domain the features are free, so the tails of a cut patch say nothing.
        sizes = (own * tails.norm(dim=1)).sqrt().where(~partition.cut, own)
        scores = sizes.maximum(fresh - 2 * own) * importance(partition)
        along = _axes(partition, tails)
        unseen = float((fresh * importance(partition)).norm())
        return cls(scores * along.any(1), along, shortfall(system), unseen)

    def chosen(self, least: float, most: float) -> Tensor:
        """``along`` for the worst patches that score over ``least``, up to ``most`` new ones."""
        scores, order = self.scores.sort(descending=True)
        affordable = (2 ** self.along.sum(1) - 1)[order].cumsum(0) <= most
        return self.along & ((scores > least) & affordable)[order.argsort(), None]


def importance(partition: Partition) -> Tensor:
    """How much each patch's errors count."""
    return partition.widths.prod(1) ** _VOLUME


def shortfall(system: PatchSystem) -> float:
    """The size of all the residuals, with each patch counted by its importance."""
    return float((system.misfits() * importance(system.partition)).norm().nan_to_num(math.inf))


def tails_of(partition: Partition, scales: Tensor) -> Tensor:
    """``(patches, axes)``: the relative size of the last features along each axis."""
    return (partition.polynomials.tails(partition.weights) / scales[..., None]).norm(dim=1)


def following(
    box: Partition, fields: Fields, scales: Tensor, least: float, most: float
) -> Partition:
    """At most ``most`` parts of one patch that follow known fields, as far as ``least``."""
    partition = box.fitted(fields)
    while True:
        tails = tails_of(partition, scales)
        marks = Marks(tails.norm(dim=1) * importance(partition), _axes(partition, tails))
        if not (along := marks.chosen(least, most - len(partition))).any():
            return partition
        partition = partition.halved(along, fields)


def _axes(partition: Partition, tails: Tensor) -> Tensor:
    lengths = partition.widths * partition.problem.domain.lengths.to(tails)
    along = torch.where(
        partition.cut[:, None],
        lengths >= 0.7 * lengths.amax(1, keepdim=True),
        tails >= _COMPARABLE * tails.amax(1, keepdim=True),
    )
    return along & (partition.widths > _NARROWEST)
