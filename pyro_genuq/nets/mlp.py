"""A multilayer perceptron."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from ..arrays import check_whole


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
        bins: If not zero, each input also enters through two learned piecewise-linear functions
            with so many pieces, cut at its training quantiles (Gorishniy et al., 2022). It suits
            tables with skewed or stepped columns.

    Example:
        >>> MLP((24, 25), 24)(torch.zeros(7, 24, 25)).shape
        torch.Size([7, 24])
    """

    broadcasts = True
    genuq_beta = 1.0  # with few outputs draws often come close, and a lower one is noisy there

    def __init__(
        self,
        inputs: int | Sequence[int],
        outputs: int | Sequence[int],
        hidden: Sequence[int] = (128, 128),
        *,
        bins: int = 0,
    ) -> None:
        super().__init__()
        self.inputs, self.outputs, self.hidden = _shape(inputs), _shape(outputs), _shape(hidden)
        check_whole(bins, "bins", least=0)
        size, self.bins = math.prod(self.inputs), bins
        self.genuq_rate = 1e-2 if size <= 1024 else None
        self.pieces = _Pieces(size, bins) if bins else None
        self.layers = perceptron([size * (3 if bins else 1), *self.hidden, math.prod(self.outputs)])

    def forward(self, x: Tensor) -> Tensor:
        """Map ``(examples, *inputs)`` to ``(examples, *outputs)``."""
        if x.ndim == 0 or x.shape[1:].numel() != math.prod(self.inputs):
            raise ValueError(
                f"This MLP takes (examples, {', '.join(map(str, self.inputs))}), not "
                f"{tuple(x.shape)}. Put examples first, or build it with inputs=x.shape[1:]."
            )
        flat = x.reshape(len(x), math.prod(self.inputs))
        outputs = self.layers(self.pieces(flat) if self.pieces else flat)
        return outputs.reshape(outputs.shape[:-1] + self.outputs)

    def place_bins(self, x: Tensor) -> None:
        """Cut the pieces at the quantiles of these inputs. Methods call it when they normalise."""
        if self.pieces:
            ordered = x.reshape(len(x), -1).sort(0).values
            self.pieces.edges.copy_(ordered[torch.linspace(0, len(x) - 1, self.bins + 1).long()].T)

    def settings(self) -> dict[str, Any]:
        """The constructor's arguments, for model files."""
        return {
            "inputs": self.inputs,
            "outputs": self.outputs,
            "hidden": self.hidden,
            "bins": self.bins,
        }


class _Pieces(nn.Module):
    broadcasts = True
    edges: Tensor

    def __init__(self, size: int, bins: int) -> None:
        super().__init__()
        self.register_buffer("edges", torch.linspace(-2.5, 2.5, bins + 1).repeat(size, 1))
        # A vector, so that each step is learned on its own and not preconditioned as a matrix.
        self.steps = nn.Parameter(0.1 * torch.randn(size * bins * 2))

    def forward(self, x: Tensor) -> Tensor:
        widths = self.edges.diff()
        slopes = widths.reciprocal().where(widths > 1e-4, 0)  # ties leave empty pieces
        ramps = ((x[..., None] - self.edges[:, :-1]) * slopes).clamp(0, 1) - 0.5
        curves = torch.einsum("nib,ibc->nic", ramps, self.steps.reshape(*widths.shape, 2))
        return torch.cat([x, curves.flatten(1)], 1)


def _shape(size: int | Sequence[int]) -> tuple[int, ...]:
    return tuple(map(int, size)) if isinstance(size, Sequence) else (int(size),)
