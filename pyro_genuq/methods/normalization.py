"""Moving between the user's units and a network's."""

import math
from typing import Any

import torch
from torch import Tensor

from ..resizable import Resizable


class Normalizer(Resizable):
    """An affine map to zero mean and unit variance. Until it is fitted it changes nothing.

    A constant column has ``scale`` zero: it is encoded as zero and decoded as its constant.
    """

    loc: Tensor
    scale: Tensor

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        self.envelope: Tensor | None = None  # zero where points, like constant ones, take no noise
        self._found: tuple[Any, ...] = (None,) * 4
        self.register_buffer("loc", torch.empty(0))
        self.register_buffer("scale", torch.empty(0))

    @property
    def fitted(self) -> bool:
        return self.loc.numel() > 0

    def assign(self, loc: Tensor, scale: Tensor, data: torch.dtype, like: Tensor) -> None:
        """Keep statistics at the precision of the data or of ``like``, whichever is finer."""
        dtype = torch.promote_types(data, like.dtype)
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
        return flat if keep is None else flat.index_select(-1, keep)

    def scattered(self, flat: Tensor, points: torch.Size) -> Tensor:
        """The inverse of :meth:`varying`, with zeros in the constant columns."""
        if (keep := self._kept(points)) is not None:
            flat = flat.new_zeros(*flat.shape[:-1], math.prod(points)).index_copy(-1, keep, flat)
        values = flat.reshape(flat.shape[:-1] + points)
        return values if self.envelope is None else values.masked_fill(self.envelope == 0, 0)

    def log_volume(self, points: torch.Size, seen: Tensor) -> Tensor | float:
        """The log-determinant of :meth:`decode` on the ``seen`` columns of those that vary."""
        if not self.fitted:
            return 0.0
        logs = self.scale.where(self.scale > 0, 1).log().expand(points)
        return (self.varying(logs, len(points)) * seen).sum(-1)

    def _kept(self, points: torch.Size) -> Tensor | None:
        """The flat indices of the columns that vary, or None if all do or none does."""
        scale, envelope, shape, kept = self._found  # finding them makes a GPU wait
        if scale is self.scale and envelope is self.envelope and shape == points:
            return kept
        with torch.inference_mode(False):
            varies = self.scale > 0
            if self.envelope is not None:
                varies = varies & (self.envelope != 0) if self.fitted else self.envelope != 0
            some = varies.any() and not varies.all()
            kept = varies.expand(points).flatten().nonzero()[:, 0] if some else None
        self._found = self.scale, self.envelope, points, kept
        return kept

    def check(self, shape: torch.Size) -> None:
        """Refuse examples of a shape that would broadcast against the statistics."""
        own = self.loc.shape
        if self.fitted and (
            len(shape) != len(own) or any(a not in (1, b) for a, b in zip(own, shape, strict=True))
        ):
            pattern = ", ".join("*" if size == 1 else str(size) for size in own)
            raise ValueError(
                f"An example of {self.name} has shape {tuple(shape)}, but the method was "
                f"normalised on examples of shape ({pattern}). Put examples first, even just one. "
                "For other resolutions, set the network's grid_dims before training."
            )

    def check_constants(self, values: Tensor) -> None:
        """Refuse training data that vary in a column which is decoded as a constant."""
        self.check(values.shape[1:])
        constant = self.scale == 0
        if constant.any() and (constant & ((values.to(self.loc) - self.loc).abs() > 0)).any():
            raise ValueError(
                f"A column of {self.name} was constant when the method was normalised, and now "
                "varies. Call method.normalize(x, y) on data in which it does."
            )
