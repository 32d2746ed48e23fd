"""The layout of fields on regular grids."""

from typing import Any

from torch import Tensor

SHORTEST_GRID = 8  # a shorter axis holds channels or columns


def with_channels(u: Tensor, net: Any) -> Tensor:
    """``u`` as ``(examples, net.in_channels, *grid)``. A lone channel's axis may be missing."""
    fields = u[:, None] if u.ndim == net.grid_dims + 1 else u
    if fields.ndim != net.grid_dims + 2 or fields.shape[1] != net.in_channels:
        raise ValueError(
            f"This {type(net).__name__} takes (examples, {net.in_channels} channels, "
            f"{net.grid_dims} grid axes), not {tuple(u.shape)}. Set dims and in_channels to match "
            "the data."
        )
    return fields
