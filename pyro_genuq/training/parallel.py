"""A loss whose gradient is summed over several processes."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .batches import Batch
from .step import Loss
from .team import Team


def data_parallel(loss: Loss, module: nn.Module, team: Team, device: torch.device) -> Loss:
    """``loss``, with the gradients of ``module`` averaged over the team as they are computed."""
    wrapped = DistributedDataParallel(
        _Weights(loss, module), process_group=team.gradient_group(device), init_sync=False
    )
    return wrapped.__call__


class _Weights(nn.Module):
    """The trainable parameters alone, or every step would broadcast the method's buffers."""

    def __init__(self, loss: Loss, module: nn.Module) -> None:
        super().__init__()
        self.loss, self.listed = loss, [p for p in module.parameters() if p.requires_grad]
        self.weights = nn.ParameterList(self.listed)

    def forward(self, batches: Sequence[Batch]) -> Tensor:
        try:
            loss = self.loss(batches)
        except torch.linalg.LinAlgError:  # the others wait for a gradient, and diverge with it
            loss = torch.stack([p.real.sum() for p in self.listed]).sum() * math.nan
        return _Reaching.apply(loss, *self.listed)


class _Reaching(torch.autograd.Function):
    """Makes the backward pass visit every parameter, since DDP waits for even the unused ones.

    DDP's own search for those synchronises with the GPU.
    """

    @staticmethod
    def forward(ctx: Any, loss: Tensor, *parameters: Tensor) -> Tensor:
        ctx.count = len(parameters)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return gradients[0], *[None] * ctx.count
