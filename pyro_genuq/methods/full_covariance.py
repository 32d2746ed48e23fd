"""Gaussian noise whose covariance depends on the input."""

from typing import Any

from torch import Tensor, nn

from ..infer.probing import output_shape
from .base import data_plate
from .gaussian import Gaussian
from .likelihood import LikelihoodMethod


class FullCovariance(LikelihoodMethod):
    r""":math:`y \sim N(f(x),\, F(x) F(x)^\top + D(x))`, trained by maximum likelihood.

    The columns of :math:`F` and the diagonal :math:`D` are further heads on the network's body.

    Args:
        net: Any module that maps ``(examples, ...)`` to a tensor shaped like the targets.
        rank: The most columns of :math:`F`. With no more outputs than this, the covariance is full.

    Example:
        >>> import torch
        >>> FullCovariance(nn.Linear(3, 2)).log_score(torch.randn(5, 3), torch.randn(5, 2)).shape
        torch.Size([5])
    """

    def __init__(self, net: nn.Module, *, rank: int = 8) -> None:
        super().__init__(net)
        if rank < 1:
            raise ValueError(f"rank must be at least 1, but is {rank}.")
        self.rank = rank

    def model(self, x: Tensor, y: Tensor | None = None) -> Tensor:
        """The Pyro model, with the observed site ``"y"`` alone."""
        with self.running(x, y, self) as inputs, data_plate(len(x)):
            mean, heads = (values[0] for values in self.fields(inputs, self.heads[None]))
            noise = Gaussian(self.noise_scale(heads[..., 0], self.level), heads[..., 1:])
            return self.observe_noisy(mean, noise, y)

    def prepare(self, inputs: Tensor) -> None:
        self.build_heads(inputs, 1 + min(self.rank, output_shape(self.net, inputs).numel()))

    def settings(self) -> dict[str, Any]:
        return {"rank": self.rank}
