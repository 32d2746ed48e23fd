"""The statistics of training data, and which of their axes are grids."""

from collections.abc import Container, Iterable

import torch
from torch import Tensor

_SHORTEST_GRID = 8  # a shorter axis holds channels or columns
_BLOCK = 2**22  # elements converted to float64 at a time


class Moments:
    """Running statistics of every point of an example, gathered batch by batch."""

    def __init__(self, name: str, first: Tensor) -> None:
        self.name, self.count = name, 0
        self.dtype = first.dtype if first.is_floating_point() else torch.float32
        self.origin = first[0].double()  # sums about a data point keep their digits
        self.total = torch.zeros_like(self.origin)
        self.squares = torch.zeros_like(self.origin)
        self.least, self.most = self.origin, self.origin
        self.neighbours = [_lagged(self.total, axis) for axis in range(self.origin.ndim)]

    def add(self, batch: Tensor) -> None:
        """Include ``(examples, *points)``."""
        if batch.shape[1:] != self.origin.shape:
            raise ValueError(
                f"The examples of {self.name} have shape {tuple(self.origin.shape)} in one batch "
                f"and {tuple(batch.shape[1:])} in another. Train on one shape."
            )
        for block in batch.detach().split(max(1, _BLOCK // self.origin.numel())):
            block = block.double()
            shifted = block - self.origin
            self.count += len(block)
            self.least = self.least.minimum(block.amin(0))
            self.most = self.most.maximum(block.amax(0))
            self.total += shifted.sum(0)
            self.squares += shifted.square().sum(0)
            for axis, products in enumerate(self.neighbours):
                products += _lagged(shifted, axis + 1).sum(0)

    def grid_axes(self, free: Container[int] = ()) -> set[int]:
        """The axes that look like a grid's. Those of a ``free`` length need less evidence."""
        shift, variance = self._central()
        axes = range(shift.ndim)
        return {axis for axis in axes if self._is_grid(axis, shift, variance, axis in free)}

    def pooled(self, axes: Iterable[int]) -> tuple[Tensor, Tensor]:
        """The mean and standard deviation, shared along ``axes``."""
        shift, variance = self._central()
        mean, grid = self.origin + shift, sorted(axes)
        if grid:
            between, mean = torch.var_mean(mean, grid, correction=0, keepdim=True)
            variance = variance.mean(grid, keepdim=True) + between
        return mean, variance.sqrt()

    def _central(self) -> tuple[Tensor, Tensor]:
        """The mean less the origin, and the variance."""
        shift = self.total / self.count
        return shift, (self.squares / self.count - shift**2).clamp_min(0)

    def _is_grid(self, axis: int, shift: Tensor, variance: Tensor, free: bool) -> bool:
        """Whether the points along an axis are all alike, or change smoothly as a field does."""
        if shift.shape[axis] < _SHORTEST_GRID:
            return False

        def profile(values: Tensor) -> Tensor:
            return values.movedim(axis, 0).reshape(values.shape[axis], -1).mean(1)

        mean, std = profile(self.origin + shift), profile(variance).sqrt()
        if std.max() <= 3 * std.min() and mean.max() - mean.min() <= 2 * std.min():
            return True
        inner = std[1:-1].where(std[1:-1] > 0, std.max())  # a boundary may be all but fixed
        if free and max(std.max(), mean.max() - mean.min()) <= 30 * inner.min():
            return True
        covariance = profile(self.neighbours[axis] / self.count - _lagged(shift, axis))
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
