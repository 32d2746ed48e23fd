"""Putting noise into the linear and convolutional layers of any network."""

import math
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from pyro.poutine.runtime import get_plates
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.modules.conv import _ConvNd
from torch.utils.hooks import RemovableHandle

from .probing import call_on_batch, evaluating, layer_calls, take, trial

_PROBES = 8


@dataclass(frozen=True)
class Tap:
    """A layer that the examples pass through."""

    name: str
    layer: nn.Linear | _ConvNd
    example_axis: int
    interleaved: bool  # whether the examples vary fastest along that axis, as in (time × batch)
    hidden: bool  # whether its input has passed through another such layer

    @property
    def width(self) -> int:
        """The number of output features."""
        layer = self.layer
        return layer.out_features if isinstance(layer, nn.Linear) else layer.out_channels

    def changed(self, values: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
        """Apply ``change`` to values of the layer, as ``(..., *plates, positions, features)``."""
        features = -1 if isinstance(self.layer, nn.Linear) else -1 - len(self.layer.kernel_size)
        axes = (self.example_axis, features)
        moved = values.movedim(axes, (0, -1))
        shape = plate_shape()
        copies = 2 if math.prod(shape) == 1 else 1  # call_on_batch doubles a lone row
        rows = moved
        if self.interleaved:
            rows = moved.unflatten(0, (-1, copies * math.prod(shape))).transpose(0, 1)
        result = change(rows.reshape(copies, *shape, -1, moved.shape[-1])).reshape(rows.shape)
        if self.interleaved:
            result = result.transpose(0, 1).flatten(0, 1)
        return result.movedim((0, -1), axes)


def find_taps(net: nn.Module, x: Tensor) -> list[Tap]:
    """The linear and convolutional layers that ``net`` calls on the examples, in order."""
    calls = [c for c in layer_calls(net, x) if isinstance(c.layer, nn.Linear | _ConvNd)]
    seen: dict[nn.Module, list[Tensor]] = {call.layer: [] for call in calls}

    def mark(layer: nn.Module, args: tuple[Any, ...], output: Tensor) -> Tensor:
        seen[layer].extend(args[:1])
        return output.detach().requires_grad_().clone()

    # With the weights detached, a gradient is required only downstream of a marked output.
    weights = {name: parameter.detach() for name, parameter in net.named_parameters()}
    with ExitStack() as stack, torch.enable_grad(), evaluating(net), trial(net, x.device):
        for call in calls:
            stack.enter_context(call.layer.register_forward_hook(mark))
        for batch in (take(x, _PROBES), take(x, _PROBES).roll(1, 0)):
            functional_call(net, weights, (batch,))
    names = {module: name for name, module in net.named_modules()}
    taps = []
    for call in calls:
        layer, axis, given = call.layer, call.example_axis, seen[call.layer]
        if axis is not None and given and isinstance(layer, nn.Linear | _ConvNd):
            first, second = given[0], given[len(given) // 2]
            if layouts := [way for way in (False, True) if _is_rolled(first, second, axis, way)]:
                taps.append(Tap(names[layer], layer, axis, layouts[0], first.requires_grad))
    if not taps:
        raise ValueError(
            "The network passes its whole batch through no nn.Linear or convolution layer, so this "
            "method has nowhere to put its noise. GenUQ takes any network."
        )
    return taps


def _is_rolled(first: Tensor, second: Tensor, axis: int, interleaved: bool) -> bool:
    """Whether a layer's input followed a shift of the examples by one, under this layout."""
    if first.shape != second.shape or first.shape[axis] % _PROBES:
        return False
    expected = first.unflatten(axis, (-1, _PROBES) if interleaved else (_PROBES, -1))
    expected = expected.roll(1, axis + interleaved).reshape(first.shape)
    return bool((second - expected).abs().max() <= 0.01 * (second - first).abs().max())


def plate_shape() -> tuple[int, ...]:
    """The batch shape that the enclosing plates give a site."""
    sizes = {frame.dim: frame.size for frame in get_plates() if frame.dim is not None}
    return tuple(sizes.get(dim, 1) for dim in range(min(sizes), 0))


def call_for_plates(
    net: nn.Module, x: Tensor, hooks: Iterable[RemovableHandle]
) -> tuple[Tensor, int]:
    """Run every draw of every example as one batch, then remove the hooks.

    Returns the outputs, ``(*plates, *points)``, and the number of axes in ``points``.
    """
    shape = plate_shape()
    with ExitStack() as stack:
        for hook in hooks:
            stack.enter_context(hook)
        rows = x.expand(*shape, *x.shape[1:]).reshape(-1, *x.shape[1:])
        outputs = call_on_batch(net, rows)
    return outputs.reshape(shape + outputs.shape[1:]), outputs.ndim - 1
