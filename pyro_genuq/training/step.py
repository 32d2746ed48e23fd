"""One step of gradient descent. On a GPU, its gradient is replayed as a CUDA graph."""

import gc
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .batches import Batch
from .schedules import descend
from .weights import Average

type Loss = Callable[[Sequence[Batch]], Tensor]
_WARM_UP = 3  # plain steps on batches of one shape, before they are recorded
_SHAPES = 4  # the most that are recorded
_PURE = ("pyro_genuq.", "torch.nn.modules.", "pyro.nn.", "zuko.")


class Step:
    """Takes the gradient of ``loss``, a function of some batches, and descends.

    ``module`` holds the parameters. Without ``replay``, every step runs the Python of ``loss``.
    """

    def __init__(
        self,
        module: nn.Module,
        loss: Loss,
        optimizers: list[Optimizer],
        average: Average | None,
        replay: bool = True,
    ) -> None:
        self.loss, self.optimizers, self.average = loss, optimizers, average
        self.parameters = [p for p in module.parameters() if p.requires_grad]
        on_gpu = all(p.is_cuda for p in self.parameters) and not torch.is_autocast_enabled("cuda")
        self.replay = replay and on_gpu and all(map(_is_pure, module.modules()))
        self.seen: Counter[Any] = Counter()
        self.recordings: dict[Any, _Recording] = {}

    def __call__(self, batches: Sequence[Batch], learning_rate: float) -> Tensor:
        """The loss before the step, on its device. The next step may overwrite it."""
        if self.replay:
            with torch.cuda.device(self.parameters[0].device):
                loss = self._replayed(batches)
        else:
            loss = self._plain(batches)
        descend(self.optimizers, learning_rate)
        if self.average:
            self.average.update()
        return loss

    def _plain(self, batches: Sequence[Batch]) -> Tensor:
        loss = self.loss(batches)
        loss.backward()
        return loss.detach()

    def _replayed(self, batches: Sequence[Batch]) -> Tensor:
        key = tuple((values.shape, values.dtype) for batch in batches for values in batch)
        self.seen[key] += 1
        if self.seen[key] == _WARM_UP + 1 and len(self.recordings) < _SHAPES:
            self.recordings[key] = _Recording.of(self.loss, batches, self.parameters)
        if key in self.recordings:
            return self.recordings[key](batches)
        if self.seen[key] != _WARM_UP:
            return self._plain(batches)
        # A step that waits for the GPU cannot be recorded. One that fills it would gain nothing,
        # and a recording keeps its memory to itself.
        with _waits() as waits:
            loss = self._plain(batches)
        total = torch.cuda.get_device_properties(loss.device).total_memory
        self.replay = not waits and torch.cuda.memory_reserved() < total / 8
        return loss


@dataclass(frozen=True)
class _Recording:
    """The kernels of a loss and its gradient, and the tensors that they read and write."""

    graph: torch.cuda.CUDAGraph
    given: list[Tensor]
    loss: Tensor
    grads: list[tuple[nn.Parameter, Tensor | None]]

    @classmethod
    def of(cls, loss: Loss, batches: Sequence[Batch], own: list[nn.Parameter]) -> "_Recording":
        graph, given = torch.cuda.CUDAGraph(), [(x.clone(), y.clone()) for x, y in batches]
        gc.collect()  # an earlier step's autograd nodes would tie the recording to their stream
        with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
            value = loss(given)
            value.backward()
        flat = [values for batch in given for values in batch]
        return cls(graph, flat, value.detach(), [(p, p.grad) for p in own])

    def __call__(self, batches: Sequence[Batch]) -> Tensor:
        torch._foreach_copy_(self.given, [values for batch in batches for values in batch])
        self.graph.replay()
        for parameter, grad in self.grads:
            parameter.grad = grad
        return self.loss


def _is_pure(module: nn.Module) -> bool:
    """Whether a module is known to depend on tensors alone. A recording would freeze all else."""
    hooked = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks
    known = type(module).__module__.startswith(_PURE) and "forward" not in vars(module)
    return getattr(
        module, "replayable", known and not hooked and not isinstance(module, nn.RNNBase)
    )


@contextmanager
def _waits() -> Iterator[list[warnings.WarningMessage]]:
    """Collect torch's warnings that the host has waited for the GPU."""
    before, waits = torch.cuda.get_sync_debug_mode(), list[warnings.WarningMessage]()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode(before)
            waits += [w for w in caught if "synchronizing CUDA operation" in str(w.message)]
