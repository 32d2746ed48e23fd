"""Keeping draws out of batch statistics, through which they would change each other."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import cycle
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from .offsets import replaced_forward
from .probing import call_on_batch

type Statistics = tuple[Tensor, Tensor]  # the variance and the mean of each channel


def batch_norms(net: nn.Module) -> list[_BatchNorm]:
    """The layers that now normalise by the statistics of their batch."""
    layers = (module for module in net.modules() if isinstance(module, _BatchNorm))
    return [layer for layer in layers if layer.training or layer.running_mean is None]


@contextmanager
def noiseless_statistics(net: nn.Module, x: Tensor) -> Iterator[None]:
    """Within the block, BatchNorm takes its statistics from a plain pass of ``x``, with no noise.

    Gradients flow through them, and that pass alone updates the running statistics.
    """
    seen: dict[_BatchNorm, list[Statistics]] = {layer: [] for layer in batch_norms(net)}

    def record(layer: Any, args: tuple[Tensor, ...]) -> None:
        axes = [0, *range(2, args[0].ndim)]
        seen[layer].append(torch.var_mean(args[0], axes, correction=0))

    if seen:
        with ExitStack() as stack:
            for layer in seen:
                stack.enter_context(layer.register_forward_pre_hook(record))
            call_on_batch(net, x)
    with ExitStack() as stack:
        for layer, calls in seen.items():
            stack.enter_context(replaced_forward(layer, partial(_normalize, layer, cycle(calls))))
        yield


def _normalize(layer: _BatchNorm, calls: Iterator[Statistics], x: Tensor) -> Tensor:
    variance, mean = next(calls)
    scale = (variance + layer.eps).rsqrt()
    scale = scale if layer.weight is None else scale * layer.weight
    shift = -mean * scale if layer.bias is None else layer.bias - mean * scale
    shape = (-1, *[1] * (x.ndim - 2))
    return x * scale.reshape(shape) + shift.reshape(shape)
