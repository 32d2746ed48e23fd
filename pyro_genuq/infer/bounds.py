"""Finding the limits that are built into a network's output: a range, or fixed values."""

import torch
from torch import Tensor, nn

from .offsets import call_with_offsets, find_slots
from .probing import evaluating, take, trial
from .selection import select_heads

_DIRECTIONS = 12
_AMPLE = 6  # a range of this much on either side of zero holds standardised data


def output_bounds(net: nn.Module, x: Tensor) -> tuple[Tensor, Tensor] | None:
    """The least and greatest output at each point, infinite where unbounded; None if all are.

    The heads' weights and the inputs are made larger and larger. An end that stays put is a
    bound, as 0 is behind a softplus.
    """
    if not any(parameter.requires_grad for parameter in net.parameters()):
        return None
    heads, ends = select_heads(net, x), []
    with torch.no_grad(), evaluating(net), trial(net, x.device):
        directions = torch.randn(_DIRECTIONS, len(heads), device=x.device)
        # Huge values can stall a network that holds a solver, so they come only if needed.
        for size in (1, 30, 1e3, 1e6):
            try:
                ends.append(_extremes(net, heads, size * directions, take(x, 4), size))
            except Exception:  # a network refuses absurd values in its own way
                return None
            if (ends[-1] > _AMPLE).all():
                return None
    near, far = ends[-2:]
    negated, high = far.where(far.isfinite() & (far.abs() <= 3 * near.abs() + 1e-6), torch.inf)
    low = -negated
    fixed = high - low < 1e-6  # a boundary value, or a class that never won a softmax
    if fixed.all():
        return None
    low, high = low.where(~fixed, low.min()), high.where(~fixed, high.max())
    return (low, high) if (low.isfinite() | high.isfinite()).any() else None


def fixed_outputs(net: nn.Module, x: Tensor) -> Tensor | None:
    """The output where neither inputs nor heads change it, as on a boundary, and NaN elsewhere."""
    if not any(parameter.requires_grad for parameter in net.parameters()):
        return None
    heads = select_heads(net, x)
    with torch.no_grad(), evaluating(net), trial(net, x.device):
        try:
            negated, high = _extremes(net, heads, torch.randn(4, len(heads)).to(x.device), x, 1)
        except Exception:  # a network refuses odd weights in its own way
            return None
    span = high + negated
    fixed = span <= 1e-6 * span.max()
    values = high.where(high.abs() > span, 0)  # a factor such as sin(pi) is zero up to rounding
    return values.where(fixed, torch.nan) if fixed.any() and not fixed.all() else None


def _extremes(net: nn.Module, heads: Tensor, offsets: Tensor, x: Tensor, size: float) -> Tensor:
    """The negated least output and the greatest, under the offsets and their opposites."""
    slots = find_slots(net, heads)
    inputs = torch.cat([x, size * x, -size * x]) if x.is_floating_point() else x
    values = torch.cat(
        [call_with_offsets(net, slots, own, inputs.clone()) for own in (*offsets, *-offsets)]
    )
    # NaN marks inputs that the network cannot take, which say nothing of its range.
    return torch.stack([-values, values]).where(~values.isnan(), -torch.inf).amax(1)
