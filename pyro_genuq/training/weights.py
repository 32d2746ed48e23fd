"""Copies of a module's weights during training: the running average and the best so far."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn


class Snapshot:
    """A copy of a module's trainable parameters and its buffers."""

    def __init__(self, module: nn.Module) -> None:
        self.live: list[Tensor] = [p for p in module.parameters() if p.requires_grad]
        self.live += [buffer for buffer in module.buffers() if buffer.is_floating_point()]
        self.saved = [tensor.detach().clone() for tensor in self.live]

    @torch.no_grad()
    def take(self) -> None:
        """Copy the module's present values."""
        torch._foreach_copy_(self.saved, self.live)

    @torch.no_grad()
    def restore(self) -> None:
        """Put the copy back into the module."""
        torch._foreach_copy_(self.live, self.saved)

    def live_is_finite(self) -> bool:
        """Whether the module's parameters are free of NaN and infinities."""
        own = [t.detach() for t in self.live if isinstance(t, nn.Parameter) and t.numel()]
        return not own or bool(torch.nn.utils.get_total_norm(own, math.inf).isfinite())


class Average(Snapshot):
    """The mean of roughly the last tenth of the steps, which is less noisy than the last one."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.steps = 0
        self.spare = Snapshot(module)

    @torch.no_grad()
    def update(self) -> None:
        """Include the module's present values."""
        torch._foreach_lerp_(self.saved, self.live, 1 / (1 + self.steps / 10))
        self.steps += 1

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Give the module the averaged values for a while."""
        self.spare.take()
        self.restore()
        try:
            yield
        finally:
            self.spare.restore()
