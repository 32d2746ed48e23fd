"""Moving between the user's units and a network's."""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from ..resizable import Resizable
from .moments import Moments


class Normalizer(Resizable):
    """An affine map to zero mean and unit variance. Until it is fitted it changes nothing.

    A constant column has ``scale`` zero: it is encoded as zero and decoded as its constant.
    """

    loc: Tensor
    scale: Tensor

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        self.pinned: Tensor | None = None  # points that, like constant columns, take no noise
        self.register_buffer("loc", torch.empty(0))
        self.register_buffer("scale", torch.empty(0))

    @property
    def fitted(self) -> bool:
        return self.loc.numel() > 0

    def fit(
        self,
        moments: Moments,
        grid: Iterable[int],
        like: Tensor,
        bounds: tuple[Tensor, Tensor] | None = None,
        fixed: Tensor | None = None,
    ) -> None:
        """Take the statistics, at the precision of the data or of ``like``, whichever is finer.

        They are shared along the axes in ``grid``. ``bounds`` is the range that encoded values must
        lie in. ``fixed`` holds the values that they must take at some points, and NaN at others.
        """
        dtype = torch.promote_types(moments.dtype, like.dtype)
        loc, scale = moments.pooled(grid)
        if bounds is not None:
            loc, scale = _within(bounds, moments, loc, scale)
        elif fixed is not None:
            loc, scale = _through(fixed.to(loc), moments, loc, scale)
        self.fill(loc=loc.to(like.device, dtype), scale=scale.to(like.device, dtype))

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
        if not self.fitted:
            return 0.0
        logs = self.scale.where(self.scale > 0, 1).log().expand(points)
        return self.varying(logs, len(points)).sum()

    def _kept(self, points: torch.Size) -> Tensor | None:
        """The flat indices of the columns that vary, or None if all do or none does."""
        varies = self.scale > 0
        if self.pinned is not None:
            varies = varies & ~self.pinned if self.fitted else ~self.pinned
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


def _pooled(values: Tensor, reduce: Callable[..., Tensor], like: Tensor) -> Tensor:
    """Reduce over the points that share one of the statistics in ``like``."""
    axes = [axis for axis, size in enumerate(like.shape) if size == 1]
    return (reduce(values, axes, keepdim=True) if axes else values).to(like)


def _through(fixed: Tensor, moments: Moments, mean: Tensor, std: Tensor) -> tuple[Tensor, Tensor]:
    """A ``loc`` and ``scale`` under which a network's fixed outputs stay a boundary condition.

    Zeros stand for the level that the data have there. Other values, if the data agree with them,
    show that the network works in the user's units.
    """
    known = ~fixed.isnan()

    def there(values: Tensor, reduce: Callable[..., Tensor], otherwise: float) -> Tensor:
        return _pooled(values.where(known, otherwise), reduce, mean)

    least, most = (
        there(moments.least, torch.amin, math.inf),
        there(moments.most, torch.amax, -math.inf),
    )
    level = (least + most) / 2
    level = level.where(level.abs() > most - least + 1e-6 * std, 0)
    zero = there(fixed.abs(), torch.amax, -1) == 0
    misfit = (moments.least - fixed).abs().maximum((moments.most - fixed).abs())
    own_units = ~zero & least.isfinite() & (there(misfit, torch.amax, 0) <= 0.01 * std) & (std > 0)
    shifted = zero & (there(torch.ones_like(fixed), torch.sum, 0) < fixed.numel() / mean.numel())
    return level.where(shifted, mean).where(~own_units, 0), std.where(~own_units, 1)


def _within(
    bounds: tuple[Tensor, Tensor], moments: Moments, mean: Tensor, std: Tensor
) -> tuple[Tensor, Tensor]:
    """A ``loc`` and ``scale`` under which a network with these output bounds can reach the data.

    Where the data respect the bounds, the bounds keep their values, so a positive network gives
    positive draws. Elsewhere the data's range, with a margin, is mapped into the network's.
    """

    low, least = (_pooled(values, torch.amin, mean) for values in (bounds[0], moments.least))
    high, most = (_pooled(values, torch.amax, mean) for values in (bounds[1], moments.most))
    # Probing may fall a little short of a bound, and bounds are mostly whole numbers.
    respected = (least >= (low + 1e-3).floor().minimum(low)) & (
        most <= (high - 1e-3).ceil().maximum(high)
    )
    bottom, top = low.where(respected, least - std), high.where(respected, most + std)
    bound, end = low.where(low.isfinite(), high), bottom.where(low.isfinite(), top)
    scale = ((top - bottom) / (high - low)).where((high - low).isfinite(), std.hypot(mean - end))
    applies = bound.isfinite() & (std > 0)
    return (end - bound * scale).where(applies, mean), scale.where(applies, std)
