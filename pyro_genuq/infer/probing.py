"""Learning a network's structure by running it, without changing it."""

import copy
import warnings
from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from ..seeding import forked_rng


@dataclass(frozen=True)
class LayerCall:
    """One call of a submodule."""

    layer: nn.Module
    rank: int  # of its first argument
    example_axis: int | None  # of that argument; None if that does not grow with the batch
    outputs: int  # numbers that it returns for one example


@contextmanager
def evaluating(net: nn.Module) -> Iterator[None]:
    """Put ``net`` in eval mode, and give each submodule its own mode back afterwards."""
    with ExitStack() as stack:
        for module in net.modules():
            # cuDNN differentiates a recurrent layer in training mode only.
            recurrent = isinstance(module, nn.RNNBase) and torch.is_grad_enabled()
            setting = "dropout" if recurrent else "training"
            if value := getattr(module, setting):
                stack.callback(setattr, module, setting, value)
                setattr(module, setting, type(value)(0))
        yield


@contextmanager
def trial(net: nn.Module, device: torch.device) -> Iterator[None]:
    """Leave the running statistics of ``net`` and the random stream as they were."""
    with forked_rng(device), ExitStack() as stack:
        for module in net.modules():
            for name, buffer in module._buffers.items():
                if buffer is not None and not nn.parameter.is_lazy(buffer):
                    stack.callback(module._buffers.__setitem__, name, buffer)
                    module._buffers[name] = buffer.clone()
        yield


def take(x: Tensor, count: int) -> Tensor:
    """A copy of the first ``count`` examples, repeated if there are too few."""
    return x.detach()[torch.arange(count, device=x.device) % len(x)]


def output_shape(net: nn.Module, x: Tensor) -> torch.Size:
    """The shape of the output for one example of ``x``."""
    return _run(net, take(x, 2)).shape[1:]


def free_axes(net: nn.Module, x: Tensor) -> tuple[set[int], set[int]]:
    """The axes of an input, and of an output, that ``net`` takes in any length."""
    long = [axis for axis in range(1, x.ndim) if x.shape[axis] >= 8]
    inputs: set[int] = set()
    outputs: set[int] = set()
    if not long:
        return inputs, outputs
    # A network refuses other shapes in its own way, and on a GPU a wrong index would be fatal.
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        twin, x = copy.deepcopy(net).cpu(), take(x, 2).cpu()
        before = _run(twin, x.clone()).shape
        for axes in [*([axis] for axis in long), long[-2:], long[-3:]]:  # some need square grids
            if inputs.issuperset(axis - 1 for axis in axes):
                continue
            longer = x
            for axis in axes:
                longer = longer.repeat_interleave(2, axis)
            with suppress(Exception):
                sizes = zip(before[1:], _run(twin, longer).shape[1:], strict=True)
                if grown := {axis for axis, (old, new) in enumerate(sizes) if new != old}:
                    inputs, outputs = inputs | {axis - 1 for axis in axes}, outputs | grown
    return inputs, outputs


def depends_on_mode(net: nn.Module, x: Tensor) -> bool:
    """Whether ``net`` now computes something else than in eval mode, as with dropout."""
    with torch.no_grad(), trial(net, x.device):
        present = net(take(x, 8))
    return not torch.allclose(present, _run(net, take(x, 8)), rtol=1e-4, atol=1e-5)


def layer_calls(net: nn.Module, x: Tensor) -> list[LayerCall]:
    """The submodules that ``net`` calls on inputs like ``x``, in the order that they return."""
    two, three = (_shapes(net, take(x, count)) for count in (2, 3))
    calls = []
    for layer, (given, outputs) in three.items():
        before, _ = two.get(layer, ((), 0))
        grown = [axis for axis, (a, b) in enumerate(zip(before, given, strict=False)) if a != b]
        axis = grown[0] if grown else None
        calls.append(LayerCall(layer, len(given), axis, outputs if axis is None else outputs // 3))
    return calls


def widest_layer(net: nn.Module, x: Tensor, varied: Container[nn.Module] = ()) -> int:
    """The most numbers that any submodule returns for one example.

    Those that all examples share, such as a DeepONet's trunk, count only if they are ``varied``.
    """
    calls = layer_calls(net, x)
    return max(c.outputs for c in calls if c.example_axis is not None or c.layer in varied)


def widest_downstream(net: nn.Module, x: Tensor, names: Container[str]) -> int:
    """The most numbers that any submodule returns for one example, if these parameters reach it."""
    reached = set()

    def record(layer: nn.Module, args: Any, output: Any) -> None:
        if not isinstance(output, Tensor) or output.requires_grad:
            reached.add(layer)

    with ExitStack() as stack, torch.inference_mode(False), torch.enable_grad():
        weights = {n: p.detach().requires_grad_(n in names) for n, p in net.named_parameters()}
        for module in net.modules():
            stack.enter_context(module.register_forward_hook(record))
        with evaluating(net), trial(net, x.device):
            functional_call(net, weights, (take(x, 2),))
    return max((call.outputs for call in layer_calls(net, x) if call.layer in reached), default=0)


def activations(net: nn.Module, x: Tensor) -> int:
    """The numbers that all layers return for one example, which is a fair measure of its cost."""
    calls = layer_calls(net, x)
    leaves = [c for c in calls if c.example_axis is not None and not list(c.layer.children())]
    return sum(call.outputs for call in leaves or calls)


def call_on_batch(net: nn.Module, x: Tensor) -> Tensor:
    """``net(x)``, safe from in-place operations and from a batch of one, which breaks BatchNorm."""
    return net(torch.cat([x, x]))[:1] if len(x) == 1 else net(x.clone())


def _shapes(net: nn.Module, x: Tensor) -> dict[nn.Module, tuple[tuple[int, ...], int]]:
    shapes = {}

    def record(layer: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        given = args[0] if args else None
        result = output[0] if isinstance(output, tuple) and output else output
        shapes[layer] = (
            tuple(given.shape) if isinstance(given, Tensor) else (),
            result.numel() if isinstance(result, Tensor) else 0,
        )

    with ExitStack() as stack:
        for module in net.modules():
            stack.enter_context(module.register_forward_hook(record))
        _run(net, x)
    return shapes


def _run(net: nn.Module, x: Tensor) -> Tensor:
    with torch.no_grad(), evaluating(net), trial(net, x.device):
        try:
            output = net(x)
        except RuntimeError as error:
            raise ValueError(
                f"The network cannot take examples of shape {tuple(x.shape[1:])}: {error}"
            ) from error
    if not isinstance(output, Tensor):
        raise TypeError(
            f"The network returned a {type(output).__name__}. Wrap it so that it returns one "
            "tensor, shaped like the targets."
        )
    if output.shape[:1] != x.shape[:1]:
        raise ValueError(
            f"The network returned shape {tuple(output.shape)} for {len(x)} examples. It must "
            "return one output per example, examples first."
        )
    return output
