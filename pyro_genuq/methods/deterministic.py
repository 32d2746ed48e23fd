"""A network with no uncertainty, as a baseline."""

from typing import Any

from torch import Tensor, nn

from ..infer import EnergyScore
from ..infer.probing import call_on_batch
from .base import Method, data_plate


class Deterministic(Method):
    r"""The plain network :math:`y = f_\theta(x)`, trained by least squares. All draws are equal.

    Example:
        >>> import torch
        >>> Deterministic(nn.Linear(3, 2)).predict(torch.randn(5, 3)).std.max().item()
        0.0
    """

    def __init__(self, net: nn.Module) -> None:
        super().__init__(net)
        self.loss = EnergyScore(2, vectorize_particles=True, max_plate_nesting=1)
        self.loss.beta = 2.0  # here the score is the squared error of the mean

    def model(self, x: Tensor, y: Tensor | None = None) -> Tensor:
        """The Pyro model, with the observed site ``"y"`` alone."""
        with self.running(x, y, self) as inputs, data_plate(len(x)):
            outputs = call_on_batch(self.net, inputs)
            return self.observe(outputs, y, outputs.ndim - 1)

    def direct_loss(self, x: Tensor, y: Tensor) -> Tensor:
        with self.running(x, y, None) as inputs:
            outputs = call_on_batch(self.net, inputs)
            errors = self.errors(outputs, y, outputs.ndim - 1).reshape(len(x), -1)
            return errors.square().sum(1).pow(self.loss.beta / 2).sum()

    @property
    def can_widen(self) -> bool:
        return False

    def settings(self) -> dict[str, Any]:
        return {}
