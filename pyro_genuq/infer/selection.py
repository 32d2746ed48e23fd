"""Choosing which weights of a network to generate.

A selection is a sorted vector of positions in the network's parameters laid end to end, in the
order of ``named_parameters``. A complex entry takes two positions and a tied tensor counts once.
"""

import difflib
from collections.abc import Sequence
from contextlib import ExitStack
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.conv import _ConvNd

from .probing import evaluating, layer_calls, take, trial

_HEAD_ENTRIES = 4096  # of one tensor; each costs a row of the generator's last layer
_SPARE_ENTRIES = 1024  # of a head behind varied hidden biases, beyond which it is left as it is
_HIDDEN_UNITS = 1536  # activations that may be computed again for every draw of an example


def real_size(parameter: Tensor) -> int:
    """The number of positions that a parameter takes."""
    return parameter.numel() * (2 if parameter.is_complex() else 1)


def select_named(net: nn.Module, names: Sequence[str]) -> Tensor:
    """Every entry of the named parameters or submodules. Names may hold ``*`` wildcards."""
    known = dict(net.named_parameters(remove_duplicate=False))
    if not names:
        raise ValueError("weights is empty. Name at least one parameter or submodule.")
    chosen: dict[Tensor, Tensor] = {}
    for name in names:
        matches = [
            p for n, p in known.items() if fnmatchcase(n, name) or fnmatchcase(n, name + ".*")
        ]
        if not matches:
            close = difflib.get_close_matches(name, known, n=5, cutoff=0)
            raise ValueError(
                f"Unknown weight name {name!r}. The closest in net.named_parameters() are {close}. "
                "Give such names, weights='auto' or weights='random'."
            )
        chosen |= {parameter: _entries(parameter) for parameter in matches}
    return _positions(net, chosen)


def select_trainable(net: nn.Module) -> Tensor:
    """Every trainable entry."""
    return _positions(net, {parameter: _entries(parameter) for parameter in _trainable(net)})


def select_heads(net: nn.Module, x: Tensor) -> Tensor:
    """The output heads, whole: those in ``net.genuq_weights``, or else those found by probing."""
    if names := getattr(net, "genuq_weights", None):
        return select_named(net, [names] if isinstance(names, str) else names)
    return _positions(net, {parameter: _entries(parameter) for parameter in _heads(net, x)})


def select_random(net: nn.Module, fraction: float) -> Tensor:
    """A share of the trainable entries, at least one, chosen uniformly as in the paper."""
    pool = select_trainable(net)
    count = max(1, round(fraction * len(pool)))
    return pool[torch.randperm(len(pool))[:count]].sort().values


def select_auto(net: nn.Module, x: Tensor) -> Tensor:
    """The output heads, and the hidden biases behind them as far as that stays cheap."""
    heads, biases = _heads(net, x), _hidden_biases(net, x)
    chosen = {bias: _entries(bias) for bias in biases}
    hidden = any(bias not in set(heads) for bias in biases)
    for parameter in heads:
        if (
            real_size(parameter) <= (_SPARE_ENTRIES if hidden else _HEAD_ENTRIES)
            or parameter in chosen
        ):
            chosen[parameter] = _entries(parameter)
        elif not hidden:  # hidden biases already vary the output smoothly with the input
            chosen[parameter] = torch.randperm(real_size(parameter))[:_HEAD_ENTRIES]
    return _positions(net, chosen)


def _heads(net: nn.Module, x: Tensor) -> list[nn.Parameter]:
    """The parameters that reach the output without passing through another trainable matrix."""

    def cut(layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(arg.detach() if isinstance(arg, Tensor) else arg for arg in args)

    trainable = _trainable(net)
    with ExitStack() as stack, torch.enable_grad(), evaluating(net), trial(net, x.device):
        for layer in net.modules():
            if any(p.requires_grad and p.ndim > 1 for p in layer.parameters(recurse=False)):
                stack.enter_context(layer.register_forward_pre_hook(cut))
        output = net(take(x, 2))
        if not output.requires_grad:
            raise ValueError(
                "The network's output does not depend on any trainable parameter. Remove the "
                "detach() or no_grad() on its way."
            )
        grads = torch.autograd.grad(output.sum(), trainable, allow_unused=True)
    return [p for p, grad in zip(trainable, grads, strict=True) if grad is not None]


def _hidden_biases(net: nn.Module, x: Tensor) -> list[Tensor]:
    biases: list[Tensor] = []
    units = 0
    for call in reversed(layer_calls(net, x)):
        # Draws would leak into batch statistics, and recurrent layers cannot be vectorised.
        if isinstance(call.layer, _BatchNorm | nn.RNNBase | nn.RNNCellBase):
            break
        if isinstance(call.layer, nn.Linear | _ConvNd):
            units += call.outputs if biases else 0  # the output is computed per draw anyway
            if units > _HIDDEN_UNITS:
                break
            if isinstance(call.layer.bias, nn.Parameter) and call.layer.bias.requires_grad:
                biases.append(call.layer.bias)
    return biases


def _trainable(net: nn.Module) -> list[nn.Parameter]:
    trainable = [parameter for parameter in net.parameters() if parameter.requires_grad]
    if not trainable:
        raise ValueError(
            "The network has no trainable parameter to generate. Unfreeze some, or name the "
            "frozen ones to vary with weights=[...]."
        )
    return trainable


def _entries(parameter: Tensor) -> Tensor:
    return torch.arange(real_size(parameter))


def _positions(net: nn.Module, chosen: dict[Tensor, Tensor]) -> Tensor:
    parts, start = [], 0
    for parameter in net.parameters():
        if parameter in chosen:
            parts.append(start + chosen[parameter].sort().values)
        start += real_size(parameter)
    return torch.cat(parts)
