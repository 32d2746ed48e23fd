"""A multilayer perceptron."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from torch import Tensor, nn


def perceptron(sizes: Sequence[int]) -> nn.Sequential:
    """Linear layers of the given sizes with GELU between them."""
    if min(sizes) < 1:
        raise ValueError(f"Every layer needs at least one unit, but the sizes are {tuple(sizes)}.")
    layers: list[nn.Module] = []
    for inputs, width in pairwise(sizes[:-1]):
        layer = nn.Linear(inputs, width)
        # torch's default shrinks the signal at each layer, and a deep stack starts out flat.
        nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
        layers += [layer, nn.GELU()]
    return nn.Sequential(*layers, nn.Linear(sizes[-2], sizes[-1]))


class MLP(nn.Module):
    """A multilayer perceptron with GELU activations, between examples of any shape.

    Args:
        inputs: The size or shape of one input. Inputs are flattened.
        outputs: The size or shape of one output; ``()`` for a scalar.
        hidden: The hidden layers' widths.

    Example:
        >>> import torch
        >>> MLP((24, 25), 24)(torch.zeros(7, 24, 25)).shape
        torch.Size([7, 24])
    """

    def __init__(
        self,
        inputs: int | Sequence[int],
        outputs: int | Sequence[int],
        hidden: Sequence[int] = (128, 128),
    ) -> None:
        super().__init__()
        self.inputs, self.outputs, self.hidden = _shape(inputs), _shape(outputs), _shape(hidden)
        self.layers = perceptron([math.prod(self.inputs), *self.hidden, math.prod(self.outputs)])

    def forward(self, x: Tensor) -> Tensor:
        """Map ``(examples, *inputs)`` to ``(examples, *outputs)``."""
        if x.ndim == 0 or x.shape[1:].numel() != math.prod(self.inputs):
            raise ValueError(
                f"This MLP takes (examples, {', '.join(map(str, self.inputs))}), not "
                f"{tuple(x.shape)}. Put examples first, or build it with inputs=x.shape[1:]."
            )
        return self.layers(x.reshape(len(x), math.prod(self.inputs))).reshape(len(x), *self.outputs)

    def settings(self) -> dict[str, Any]:
        """The constructor's arguments, for model files."""
        return {"inputs": self.inputs, "outputs": self.outputs, "hidden": self.hidden}


def _shape(size: int | Sequence[int]) -> tuple[int, ...]:
    return tuple(map(int, size)) if isinstance(size, Sequence) else (int(size),)
