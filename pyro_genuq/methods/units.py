"""Choosing the units that a network works in, from the data and from its own structure."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from ..infer.bounds import fixed_outputs, output_bounds
from ..infer.probing import free_axes
from ..nets import Channels, ConvNet
from ..nets.mesh_net import MeshNet
from .moments import Moments


def grid_axes(
    net: nn.Module, x: Tensor, inputs: Moments, outputs: Moments
) -> tuple[set[int], set[int]]:
    """The axes along which the points of an input, and of an output, share their units."""
    ranks = inputs.origin.ndim, outputs.origin.ndim
    if isinstance(net, MeshNet):
        return inputs.grid_axes(), {ranks[1] - 1}
    if isinstance(net, Channels):
        return net.grid_axes()
    if (count := getattr(net, "grid_dims", None)) is not None:
        first, second = (set(range(rank)[max(0, rank - count) :]) for rank in ranks)
        return first, second
    first, second = free_axes(net, x)
    return inputs.grid_axes(first), outputs.grid_axes(second)


def output_units(
    net: nn.Module, inputs: Tensor, moments: Moments, mean: Tensor, std: Tensor
) -> tuple[Tensor, Tensor]:
    """The outputs' ``loc`` and ``scale``, under which limits built into ``net`` still hold."""
    if isinstance(net, ConvNet) and net.bounds is not None:
        return net.hand_over_bounds(mean, std)
    if (bounds := output_bounds(net, inputs)) is not None:
        return _within(bounds, moments, mean, std)
    if (fixed := fixed_outputs(net, inputs)) is not None:
        return _through(fixed.to(mean), moments, mean, std)
    return mean, std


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
