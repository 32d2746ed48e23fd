"""Putting noise into the linear and convolutional layers of any network."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from pyro.poutine.runtime import get_plates
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.modules.conv import _ConvNd
from torch.utils.hooks import RemovableHandle

from ..arrays import joined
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

    def changed(self, values: Tensor, rows: "Rows", change: Callable[[Tensor], Tensor]) -> Tensor:
        """Apply ``change`` to values of the layer, as ``(..., rows, positions, features)``."""
        features = -1 if isinstance(self.layer, nn.Linear) else -1 - len(self.layer.kernel_size)
        axes = (self.example_axis, features)
        moved = values.movedim(axes, (0, -1))
        count = rows.stop - rows.start
        copies = 2 if count == 1 else 1  # call_on_batch doubles a lone row
        own = (
            moved.unflatten(0, (-1, copies * count)).transpose(0, 1) if self.interleaved else moved
        )
        result = change(own.reshape(copies, count, -1, moved.shape[-1])).reshape(own.shape)
        if self.interleaved:
            result = result.transpose(0, 1).flatten(0, 1)
        return result.movedim((0, -1), axes)


@dataclass
class Rows:
    """The draws of all examples, flattened, and the stretch of them that the network is now on."""

    plates: tuple[int, ...]
    start: int = 0
    stop: int = 0

    def of(self, site: Tensor, event_dim: int) -> Tensor:
        """That stretch of a site's value."""
        event = site.shape[site.ndim - event_dim :]
        return site.expand(*self.plates, *event).reshape(-1, *event)[self.start : self.stop]

    def run(
        self, net: nn.Module, x: Tensor, hooks: Iterable[RemovableHandle], most: int | None
    ) -> tuple[Tensor, int]:
        """Run every draw of every example, at ``most`` so many at once, then remove the hooks.

        Returns the outputs, ``(*plates, *points)``, and the number of axes in ``points``.
        """
        count = math.prod(self.plates)

        def blocks() -> Iterator[Tensor]:
            for self.start in range(0, count, most or count):
                self.stop = min(count, self.start + (most or count))
                examples = torch.arange(self.start, self.stop, device=x.device) % len(x)
                yield call_on_batch(net, x.index_select(0, examples))

        with ExitStack() as stack:
            for hook in hooks:
                stack.enter_context(hook)
            outputs = joined(blocks(), count, dim=0)
        return outputs.reshape(self.plates + outputs.shape[1:]), outputs.ndim - 1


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
