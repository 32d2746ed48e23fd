"""The statistics of training data, and which of their axes are grids."""

import warnings
from collections.abc import Container, Iterable

import torch
from torch import Tensor

from ..arrays import MissingValueWarning, exact_dtype
from ..nets.grids import SHORTEST_GRID

_FEWEST = 5  # values that give a point with gaps a scale of its own
_BLOCK = 2**22  # elements converted to float64 at a time


class Moments:
    """Running statistics of every point of an example, gathered batch by batch. NaN is missing."""

    def __init__(self, name: str, first: Tensor) -> None:
        self.name, self.count = name, 0
        self.dtype = exact_dtype(first)
        # Sums about a data point, taken from the first batch that has one, keep their digits.
        self.origin = torch.zeros_like(first[0], dtype=torch.float64)
        self.seen, self.total, self.squares = (torch.zeros_like(self.origin) for _ in range(3))
        self.least, self.most = self.total + torch.inf, self.total - torch.inf
        self.neighbours = [_lagged(self.total, axis) for axis in range(self.origin.ndim)]
        self.pairs = [torch.zeros_like(products) for products in self.neighbours]

    def add(self, batch: Tensor) -> None:
        """Include ``(examples, *points)``."""
        if batch.shape[1:] != self.origin.shape:
            raise ValueError(
                f"The examples of {self.name} have shape {tuple(self.origin.shape)} in one batch "
                f"and {tuple(batch.shape[1:])} in another. Train on one shape."
            )
        for block in batch.detach().split(max(1, _BLOCK // self.origin.numel())):
            block = block.double()
            there = ~block.isnan()
            self.origin = self.origin.where(
                self.seen > 0, block.nan_to_num(-torch.inf).amax(0).where(there.any(0), 0)
            )
            shifted = (block - self.origin).where(there, 0)
            self.count += len(block)
            self.seen += there.sum(0)
            self.least = self.least.minimum(block.where(there, torch.inf).amin(0))
            self.most = self.most.maximum(block.where(there, -torch.inf).amax(0))
            self.total += shifted.sum(0)
            self.squares += shifted.square().sum(0)
            for axis, (products, pairs) in enumerate(zip(self.neighbours, self.pairs, strict=True)):
                products += _lagged(shifted, axis + 1).sum(0)
                pairs += _lagged(there, axis + 1).sum(0)

    def check_seen(self, grid: Iterable[int]) -> None:
        """Refuse outputs that there is nothing to learn from, and warn of points without data."""
        unseen, axes = self.seen == 0, sorted(grid)
        channels = unseen.all(axes) if axes else unseen
        if unseen.all() or (channels.any() and channels.numel() < SHORTEST_GRID):
            where = f" at index {channels.nonzero()[0].tolist()}" if channels.numel() > 1 else ""
            raise ValueError(f"{self.name} is missing in every example{where}. Leave it out.")
        if unseen.any():
            warnings.warn(
                f"{int(unseen.sum())} of {self.name}'s {unseen.numel()} points are missing in "
                "every training example. Draws there rest on the other points alone.",
                MissingValueWarning,
                stacklevel=2,
            )

    def grid_axes(self, free: Container[int] = ()) -> set[int]:
        """The axes that look like a grid's. Those of a ``free`` length need less evidence."""
        return {axis for axis in range(self.origin.ndim) if self._is_grid(axis, axis in free)}

    def pooled(self, axes: Iterable[int], borrow: bool = False) -> tuple[Tensor, Tensor]:
        """The mean and standard deviation, shared along ``axes``.

        A point with hardly any values counts as constant, unless it may ``borrow`` the usual
        statistics of the others.
        """
        shift, variance = self._central()
        mean, seen, grid = self.origin + shift, self.seen, sorted(axes)
        if grid:
            seen = self.seen.sum(grid, keepdim=True)
            shares = self.seen / seen.clamp_min(1)
            top = mean.where(self.seen > 0, -torch.inf).amax(grid, keepdim=True).where(seen > 0, 0)
            centre = top + (shares * (mean - top)).sum(grid, keepdim=True)  # exact for a constant
            variance = (shares * (variance + (mean - centre) ** 2)).sum(grid, keepdim=True)
            mean = centre
        known = seen >= min(_FEWEST, int(seen.max()))
        if borrow:
            mean = mean.where(seen > 0, mean[known].median())
        fallback = variance.maximum(variance[known].median()) if borrow else 0
        return mean, variance.where(known, fallback).sqrt()

    def _central(self) -> tuple[Tensor, Tensor]:
        """The mean less the origin, and the variance."""
        shift = self.total / self.seen.clamp_min(1)
        return shift, (self.squares / self.seen.clamp_min(1) - shift**2).clamp_min(0)

    def _is_grid(self, axis: int, free: bool) -> bool:
        """Whether the points along an axis are all alike, or change smoothly as a field does."""
        shift, _ = self._central()
        if shift.shape[axis] < SHORTEST_GRID:
            return False

        def profile(values: Tensor) -> Tensor:
            return values.movedim(axis, 0).reshape(values.shape[axis], -1).mean(1)

        centres, scales = self.pooled((), borrow=True)
        mean, std = profile(centres), profile(scales**2).sqrt()
        if std.max() <= 3 * std.min() and mean.max() - mean.min() <= 2 * std.min():
            return True
        inner = std[1:-1].where(std[1:-1] > 0, std.max())  # a boundary may be all but fixed
        low = inner.kthvalue(1 + len(inner) // 20).values  # a few points may have few data
        if free and max(std.max(), mean.max() - mean.min()) <= 30 * low:
            return True
        products = self.neighbours[axis] / self.pairs[axis].clamp_min(1)
        covariance = profile(products - _lagged(shift, axis))
        varying = _lagged(std, 0) > 0  # fixed boundary values say nothing either way
        floored = std.clamp_min(0.01 * std.max())
        low, high = floored.unfold(0, 2, 1).aminmax(dim=1)
        alike = (high <= 4 * low) & (mean.diff().abs() <= 2 * high)
        correlation = (covariance / _lagged(std, 0))[varying]
        return bool(
            2 * varying.sum() > len(varying) and alike[varying].all() and correlation.median() > 0.5
        )


def _lagged(values: Tensor, axis: int) -> Tensor:
    """The products of neighbours along an axis."""
    length = values.shape[axis] - 1
    return values.narrow(axis, 0, length) * values.narrow(axis, 1, length)
