"""One step of gradient descent."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor
from torch.optim import Optimizer

from .batches import Batch
from .schedules import descend
from .weights import Average

type Loss = Callable[[Sequence[Batch]], Tensor]


@dataclass(frozen=True)
class Step:
    """Takes the gradient of ``loss``, a function of some batches, and descends."""

    loss: Loss
    optimizers: list[Optimizer]
    average: Average | None

    def __call__(
        self, batches: Sequence[Batch], learning_rate: float, waiting: Sequence[Tensor] = ()
    ) -> Tensor:
        """The loss before the step, on its device. The ``waiting`` parameters stay as they are."""
        loss = self.loss(batches)
        loss.backward()
        for parameter in waiting:
            parameter.grad = None
        descend(self.optimizers, learning_rate)
        if self.average:
            self.average.update()
        return loss.detach()
