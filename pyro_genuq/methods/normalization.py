"""Moving between the user's units and a network's."""

import math

import torch
from torch import Tensor

from ..resizable import Resizable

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
        self.neighbours = [_lagged(self.total, axis) for axis in range(self.origin.ndim)]

    def add(self, batch: Tensor) -> None:
        """Include ``(examples, *points)``."""
        if batch.shape[1:] != self.origin.shape:
            raise ValueError(
                f"The examples of {self.name} have shape {tuple(self.origin.shape)} in one batch "
                f"and {tuple(batch.shape[1:])} in another. Train on one shape."
            )
        for block in batch.detach().split(max(1, _BLOCK // self.origin.numel())):
            shifted = block.double() - self.origin
            self.count += len(block)
            self.total += shifted.sum(0)
            self.squares += shifted.square().sum(0)
            for axis, products in enumerate(self.neighbours):
                products += _lagged(shifted, axis + 1).sum(0)

    def pooled(self, grid_dims: int | None) -> tuple[Tensor, Tensor]:
        """The mean and standard deviation, shared along the axes of a grid.

        A grid is the last ``grid_dims`` axes or, for ``None``, each axis that looks like one.
        """
        shift = self.total / self.count
        mean, variance = self.origin + shift, (self.squares / self.count - shift**2).clamp_min(0)
        axes = range(mean.ndim)
        if grid_dims is None:
            grid = [axis for axis in axes if self._is_grid(axis, shift, variance)]
        else:
            grid = [axis for axis in axes if axis >= mean.ndim - grid_dims]
        if grid:
            between, mean = torch.var_mean(mean, grid, correction=0, keepdim=True)
            variance = variance.mean(grid, keepdim=True) + between
        return mean, variance.sqrt()

    def _is_grid(self, axis: int, shift: Tensor, variance: Tensor) -> bool:
        """Whether the points along an axis are all alike, or change smoothly as a field does."""
        if shift.shape[axis] < _SHORTEST_GRID:
            return False

        def profile(values: Tensor) -> Tensor:
            return values.movedim(axis, 0).reshape(values.shape[axis], -1).mean(1)

        mean, std = profile(self.origin + shift), profile(variance).sqrt()
        if std.max() <= 3 * std.min() and mean.max() - mean.min() <= 2 * std.min():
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


class Normalizer(Resizable):
    """An affine map to zero mean and unit variance. Until it is fitted it changes nothing.

    A constant column has ``scale`` zero: it is encoded as zero and decoded as its constant.
    """

    loc: Tensor
    scale: Tensor

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        self.register_buffer("loc", torch.empty(0))
        self.register_buffer("scale", torch.empty(0))

    @property
    def fitted(self) -> bool:
        return self.loc.numel() > 0

    def fit(self, moments: Moments, grid_dims: int | None, like: Tensor) -> None:
        """Take the statistics, at the precision of the data or of ``like``, whichever is finer."""
        dtype = torch.promote_types(moments.dtype, like.dtype)
        loc, scale = (values.to(like.device, dtype) for values in moments.pooled(grid_dims))
        self.fill(loc=loc, scale=scale)

    def inverse_scale(self) -> Tensor:
        """``1 / scale``, and zero for a constant column."""
        return self.scale.reciprocal().where(self.scale > 0, 0)

    def encode(self, values: Tensor) -> Tensor:
        """From the user's units, ``(examples, *points)``."""
        self.check(values.shape[1:])
        return self.encode_any(values)

    def encode_any(self, values: Tensor) -> Tensor:
        """:meth:`encode` for ``(..., *points)``, unchecked."""
        if not self.fitted:
            return values
        return (values.to(torch.promote_types(values.dtype, self.loc.dtype)) - self.loc) * (
            self.inverse_scale()
        )

    def decode(self, values: Tensor) -> Tensor:
        """To the user's units, ``(..., *points)``."""
        return torch.addcmul(self.loc, values, self.scale) if self.fitted else values

    def varying(self, values: Tensor, event_dim: int) -> Tensor:
        """``(..., *points)`` as ``(..., P)``, without the constant columns."""
        lead, points = (
            values.shape[: values.ndim - event_dim],
            values.shape[values.ndim - event_dim :],
        )
        flat, keep = values.reshape(*lead, math.prod(points)), self._kept(points)
        return flat if keep is None else flat[..., keep]

    def scattered(self, flat: Tensor, points: torch.Size) -> Tensor:
        """The inverse of :meth:`varying`, with zeros in the constant columns."""
        if (keep := self._kept(points)) is not None:
            flat = flat.new_zeros(*flat.shape[:-1], math.prod(points)).index_copy(-1, keep, flat)
        return flat.reshape(flat.shape[:-1] + points)

    def log_volume(self, points: torch.Size) -> Tensor | float:
        """The log-determinant of :meth:`decode` on the columns that vary."""
        return (
            self.scale.where(self.scale > 0, 1).log().expand(points).sum() if self.fitted else 0.0
        )

    def _kept(self, points: torch.Size) -> Tensor | None:
        """The flat indices of the columns that vary, or None if all do or none does."""
        varies = self.scale > 0
        if varies.all() or not varies.any():
            return None
        return varies.expand(points).flatten().nonzero()[:, 0]

    def check(self, shape: torch.Size) -> None:
        """Refuse examples of a shape that would broadcast against the statistics."""
        own = self.loc.shape
        if self.fitted and (
            len(shape) != len(own) or any(a not in (1, b) for a, b in zip(own, shape, strict=True))
        ):
            pattern = ", ".join("*" if size == 1 else str(size) for size in own)
            raise ValueError(
                f"An example of {self.name} has shape {tuple(shape)}, but the method was "
                f"normalised on examples of shape ({pattern}). Put examples first, even just one."
            )

    def check_constants(self, values: Tensor) -> None:
        """Refuse training data that vary in a column which is decoded as a constant."""
        self.check(values.shape[1:])
        constant = self.scale == 0
        if constant.any() and (constant & (values.to(self.loc) != self.loc)).any():
            raise ValueError(
                f"A column of {self.name} was constant when the method was normalised, and now "
                "varies. Call method.normalize(x, y) on data in which it does."
            )


def _lagged(values: Tensor, axis: int) -> Tensor:
    """The products of neighbours along an axis."""
    length = values.shape[axis] - 1
    return values.narrow(axis, 0, length) * values.narrow(axis, 1, length)
