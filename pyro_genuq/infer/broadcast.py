"""Running a network for every draw at once by plain broadcasting, with no ``vmap``.

A linear layer with generated weights returns ``(draws, examples, ...)``, and the layers behind it
carry those axes along. Probing cannot prove that a network does so: a gate that starts at zero
would hide a wrong axis. So only stacks of known layers qualify, and classes that say so
themselves with ``broadcasts = True``.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from torch import Tensor, nn

from .offsets import Slot, replaced_forward, slots_by_layer
from .probing import LayerCall
from .split_stack import SplitStack
from .varied import Parts, VariedLayer

_POINTWISE = (nn.ELU, nn.GELU, nn.LeakyReLU, nn.ReLU, nn.SiLU, nn.Sigmoid, nn.Softplus, nn.Tanh)


class Broadcast:
    """Maps ``(examples, ...)`` and offsets ``(draws, examples, size)`` to the draws."""

    def __init__(self, net: nn.Module, slots: list[Slot], calls: list[LayerCall]) -> None:
        self.net, self.slots = net, slots
        self.parts = [(module, dict(module._modules)) for module in net.modules()]
        inner = {call.layer: call.rank - 1 - (call.example_axis == 0) for call in calls}
        varied: dict[nn.Module, VariedLayer] = {}
        for layer, own in slots_by_layer(net, slots).items():
            assert isinstance(layer, nn.Linear)
            varied[layer] = VariedLayer(layer, inner[layer], **{s.names[0]: s for s in own})
        self.forwards: dict[nn.Module, Callable[[Parts, Tensor], Tensor]] = dict(varied)
        for stack in net.modules():
            flat = all(type(layer) in (nn.Linear, *_POINTWISE) for layer in stack.children())
            if type(stack) is nn.Sequential and flat and (split := SplitStack.of(stack, varied)):
                self.forwards[stack] = split

    @classmethod
    def of(cls, net: nn.Module, slots: list[Slot], calls: list[LayerCall]) -> "Broadcast | None":
        """The route, if the network and its generated weights allow it."""
        called = {call.layer for call in calls if call.example_axis in (0, None)}
        linear = all(
            type(layer) is nn.Linear and layer in called and not layer.weight.is_complex()
            for layer in slots_by_layer(net, slots)
        )
        return cls(net, slots, calls) if linear and _broadcasts(net) else None

    def applies(self) -> bool:
        """Whether the network still has its layers, and no hooks, which expect the usual axes."""
        return not any(
            module._forward_hooks or module._forward_pre_hooks or module._modules != children
            for module, children in self.parts
        )

    def __call__(self, x: Tensor, offsets: Tensor) -> Tensor:
        sizes = [slot.span.stop - slot.span.start for slot in self.slots]
        pieces = zip(self.slots, offsets.split(sizes, 2), strict=True)
        parts = {slot.span.start: part for slot, part in pieces}
        with ExitStack() as stack:
            for module, forward in self.forwards.items():
                stack.enter_context(replaced_forward(module, partial(forward, parts)))
            return self.net(x.clone())


def _broadcasts(module: nn.Module) -> bool:
    kind = type(module)
    known = kind in (nn.Sequential, nn.Linear, *_POINTWISE) or vars(kind).get("broadcasts", False)
    return known and all(map(_broadcasts, module.children()))
