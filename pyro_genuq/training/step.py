"""One step of gradient descent."""

from collections.abc import Callable, Sequence

from torch import Tensor, nn
from torch.optim import Optimizer

from .batches import Batch
from .schedules import descend
from .weights import Average


class Step:
    """Takes the gradient of ``loss``, a function of some batches, and descends.

    ``module`` holds the parameters. With ``replay``, the loss is a pure function of tensors, so a
    recording of it may serve in its place.
    """

    def __init__(
        self,
        module: nn.Module,
        loss: Callable[[Sequence[Batch]], Tensor],
        optimizers: list[Optimizer],
        average: Average | None,
        replay: bool = True,
    ) -> None:
        self.module, self.loss, self.optimizers, self.average = module, loss, optimizers, average

    def __call__(self, batches: Sequence[Batch], learning_rate: float) -> Tensor:
        """The loss before the step, on its device."""
        loss = self.loss(batches)
        loss.backward()
        descend(self.optimizers, learning_rate)
        if self.average:
            self.average.update()
        return loss.detach()
