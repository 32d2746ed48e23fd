"""Several arrays of examples as one."""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from .arrays import Array, as_examples, exact_dtype
from .nets.grids import SHORTEST_GRID


def join(*arrays: Array, grid: Sequence[int] | None = None) -> Tensor:
    """One input array from several, each with examples first.

    Fields on one grid become channels, ``(examples, channels, *grid)``, and each scalar beside them
    becomes a constant channel. Anything else is laid side by side as the columns of a table.

    Args:
        arrays: Scalars, short vectors, or fields with or without a first or last channel axis.
        grid: The grid's shape, if the fields have it. By default that of the smallest field.

    Example:
        >>> field, viscosity = torch.zeros(5, 64), torch.ones(5)
        >>> join(field, viscosity).shape, join(viscosity, viscosity).shape
        (torch.Size([5, 2, 64]), torch.Size([5, 2]))
    """
    tensors = [as_examples(v, f"Array {i + 1}", missing=True) for i, v in enumerate(arrays)]
    if len({len(tensor) for tensor in tensors}) != 1:
        raise ValueError(
            f"The arrays have {[len(tensor) for tensor in tensors]} examples. They all need the "
            "same number, along their first axis."
        )
    if len(tensors) == 1:
        return tensors[0]
    dtype = reduce(torch.promote_types, map(exact_dtype, tensors))
    tensors = [tensor.to(dtype) for tensor in tensors]
    fields = [tuple(t.shape[1:]) for t in tensors if t[0].numel() >= SHORTEST_GRID]
    smallest = min(fields, key=len, default=())
    for shape in (tuple(grid or ()), smallest, smallest[1:], smallest[:-1]):
        if fields and shape and min(shape) >= SHORTEST_GRID:
            channels = [_channels(tensor, shape) for tensor in tensors]
            if all(part is not None for part in channels):
                return torch.cat([part for part in channels if part is not None], 1)
    return torch.cat([tensor.reshape(len(tensor), -1) for tensor in tensors], 1)


def _channels(values: Tensor, grid: tuple[int, ...]) -> Tensor | None:
    """``(examples, channels, *grid)``, or None if these values do not lie on the grid."""
    if values[0].numel() < SHORTEST_GRID:
        return values.reshape(len(values), -1, *[1] * len(grid)).expand(-1, -1, *grid)
    options = (values[:, None], values, values.movedim(-1, 1))
    return next((option for option in options if option.shape[2:] == grid), None)
