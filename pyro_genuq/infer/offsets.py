"""Calling a module with offsets added to some of its weights."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from .linear import dense_forward, sparse_forward
from .selection import real_size


@dataclass(frozen=True)
class Slot:
    """The generated entries of one parameter."""

    names: tuple[str, ...]  # several where the parameter is tied
    span: slice  # of the vector of offsets
    entries: Tensor | None  # flat indices, or None for all

    def added(self, base: Tensor, part: Tensor) -> Tensor:
        """``base`` plus the slot's part of a vector of offsets."""
        if self.entries is not None:
            part = part.new_zeros(real_size(base)).index_put((self.entries,), part)
        if base.is_complex():
            part = torch.complex(part[0::2], part[1::2])
        return base + part.reshape(base.shape).to(base.dtype)


def slot_parts(slots: list[Slot], offsets: Tensor) -> list[tuple[Slot, Tensor]]:
    """Each slot with its part of ``offsets``. Slices would each get a gradient of full length."""
    cuts = sorted({0, len(offsets)}.union(*((slot.span.start, slot.span.stop) for slot in slots)))
    parts = offsets.split([stop - start for start, stop in pairwise(cuts)] or [0])
    return [(slot, parts[cuts.index(slot.span.start)]) for slot in slots]


def find_slots(net: nn.Module, positions: Tensor) -> list[Slot]:
    """Split a selection by parameter."""
    names: dict[nn.Parameter, list[str]] = {}
    seen = set()
    for name, parameter in net.named_parameters(remove_duplicate=False):
        place = owner(net, name)  # a layer used twice has one place, two names
        if place not in seen:
            seen.add(place)
            names.setdefault(parameter, []).append(name)
    slots, start = [], 0
    for parameter, aliases in names.items():
        stop = start + real_size(parameter)
        first, last = int((positions < start).sum()), int((positions < stop).sum())
        if last > first:
            entries = None if last - first == stop - start else positions[first:last] - start
            slots.append(Slot(tuple(aliases), slice(first, last), entries))
        start = stop
    return slots


def flat_weights(net: nn.Module) -> Tensor:
    """The parameters laid end to end, as a selection indexes them."""
    parts = (torch.view_as_real(p) if p.is_complex() else p for p in net.parameters())
    return torch.cat([part.flatten() for part in parts])


def named_weights(net: nn.Module, positions: Tensor, values: Tensor) -> dict[str, Tensor]:
    """Split ``(..., len(positions))`` by parameter, in the shapes of those that it holds whole."""
    named = {}
    for slot in find_slots(net, positions):
        parameter, part = net.get_parameter(slot.names[0]), values[..., slot.span]
        if slot.entries is None:
            part = part.reshape(*part.shape[:-1], *parameter.shape, *[2] * parameter.is_complex())
        named[slot.names[0]] = part
    return named


def slots_by_layer(net: nn.Module, slots: list[Slot]) -> dict[nn.Module, list[Slot]]:
    """The same slots, named relative to the submodules that own them."""
    layers: dict[nn.Module, list[Slot]] = {}
    for slot in slots:
        for name in slot.names:
            layer, local = owner(net, name)
            layers.setdefault(layer, []).append(replace(slot, names=(local,)))
    return layers


def is_sparse(module: nn.Module, slot: Slot) -> bool:
    """Whether a slot is a few entries of a plain linear layer's matrix."""
    layer, local = owner(module, slot.names[0])
    return (
        slot.entries is not None
        and len(slot.names) == 1
        and _is_plain_matrix(layer, local)
        and 8 * len(slot.entries) <= getattr(layer, local).numel()
    )


def offset_weights(
    module: nn.Module, parts: list[tuple[Slot, Tensor]], bases: dict[str, Tensor]
) -> dict[str, Tensor]:
    """The slots' parameters by name, or their stand-ins in ``bases``, with offsets added."""
    weights = dict(bases)
    for slot, part in parts:
        base = bases.get(slot.names[0], getattr(*owner(module, slot.names[0])))
        weights |= dict.fromkeys(slot.names, slot.added(base, part))
    return weights


def call_with_offsets(
    module: nn.Module,
    slots: list[Slot],
    offsets: Tensor,
    x: Tensor,
    linear: bool = False,
    bases: dict[str, Tensor] | None = None,
) -> Tensor:
    """``module(x)`` under one vector of offsets, on its parameters or their stand-ins in ``bases``.

    With ``linear``, linear layers take forms that suit ``vmap``. Those miss a few generated entries
    of a matrix that the network reads without calling its layer.
    """
    whole = []
    with ExitStack() as stack:
        for slot, part in slot_parts(slots, offsets):
            layer, local = owner(module, slot.names[0])
            if linear and slot.entries is not None and is_sparse(module, slot):
                forward = partial(sparse_forward, layer, slot.entries, part)
                stack.enter_context(replaced_forward(layer, forward))
                continue
            if linear and _is_plain_matrix(layer, local):
                stack.enter_context(replaced_forward(layer, partial(dense_forward, layer)))
            whole.append((slot, part))
        weights = offset_weights(module, whole, bases or {})
        return functional_call(module, weights, (x,), tie_weights=False)


@contextmanager
def replaced_forward(layer: nn.Module, forward: Callable[..., Any] | None) -> Iterator[None]:
    """Give one layer another ``forward`` for a while; ``None`` means its class's."""

    def assign(value: Callable[..., Any] | None) -> None:
        vars(layer).pop("forward", None)
        if value is not None:
            vars(layer)["forward"] = value

    before = vars(layer).get("forward")
    assign(forward)
    try:
        yield
    finally:
        assign(before)


def owner(module: nn.Module, name: str) -> tuple[Any, str]:
    """The submodule that holds a dotted name, and the name within it."""
    path, _, local = name.rpartition(".")
    return module.get_submodule(path), local


def _is_plain_matrix(layer: nn.Module, local: str) -> bool:
    return type(layer) is nn.Linear and local == "weight" and not layer.weight.is_complex()
