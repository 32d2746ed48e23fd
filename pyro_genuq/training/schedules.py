"""Optimisers and learning rates: the default recipe and the paper's."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from torch import nn
from torch.optim import Adam, Optimizer

from .soap import Soap


@dataclass(frozen=True)
class Schedule:
    """A training recipe."""

    learning_rate: float
    epochs: Callable[[int], int]  # from the number of steps in an epoch
    rate: Callable[[int, int], float]  # the share of learning_rate, from the step and their total
    optimizers: Callable[[list[nn.Parameter]], list[Optimizer]]
    adaptive: bool  # averages the weights, stops early and settles dropout and BatchNorm


def _adam(
    parameters: list[nn.Parameter], betas: tuple[float, float] = (0.9, 0.999)
) -> list[Optimizer]:
    fused = all(p.is_floating_point() and p.is_contiguous() for p in parameters)
    return [Adam(parameters, betas=betas, fused=fused)] if parameters else []


def _soap(parameters: list[nn.Parameter]) -> list[Optimizer]:
    """SOAP for real matrices. For the rest it would be Adam, which torch runs faster."""
    matrices = {p: None for p in parameters if p.ndim > 1 and p.is_floating_point()}
    betas = (0.95, 0.99)
    optimizers = _adam([p for p in parameters if p not in matrices], betas)
    return [*optimizers, Soap(list(matrices), betas)] if matrices else optimizers


def descend(optimizers: list[Optimizer], learning_rate: float) -> None:
    """Take one step of each optimiser, and clear the gradients."""
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] = learning_rate
        optimizer.step()
        optimizer.zero_grad()


def _auto_epochs(steps_per_epoch: int) -> int:
    steps = 3600 * math.sqrt(max(1, steps_per_epoch / 32))
    return math.ceil(steps / steps_per_epoch)


SCHEDULES = {
    "auto": Schedule(
        learning_rate=3e-3,
        epochs=_auto_epochs,
        rate=lambda step, total: (
            min(1, (step + 1) / min(50, total / 10)) * max(0, 1 - step / total)
        ),
        optimizers=_soap,
        adaptive=True,
    ),
    "paper": Schedule(
        learning_rate=1e-3,
        epochs=lambda steps_per_epoch: 1600,
        rate=lambda step, total: 0.1 ** min(3, 4 * step // total),
        optimizers=_adam,
        adaptive=False,
    ),
}
