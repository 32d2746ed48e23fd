"""A small network from points to fields, which takes its weights as a batch of vectors."""

from collections.abc import Sequence
from functools import cache
from itertools import pairwise

import torch
from torch import Tensor, nn

from ..pde import Problem
from ..pde.names import Derivative
from ..pde.units import Units


class FieldNetwork(nn.Module):
    """A tanh perceptron from the domain, mapped to [-1, 1], to the fields in the user's units."""

    offsets: Tensor
    scales: Tensor

    def __init__(self, problem: Problem, units: Units, hidden: Sequence[int]) -> None:
        super().__init__()
        self.problem, sizes = problem, [len(problem.domain.axes), *hidden, len(problem.fields)]
        self.layers = nn.ParameterList()  # each with its bias as a last row
        for inputs, outputs in pairwise(sizes):
            gain = 0.1 if len(self.layers) == len(hidden) else 1.0
            self.layers.append(gain * torch.randn(inputs + 1, outputs).double() / inputs**0.5)
        for name, values in (("offsets", units.offsets), ("scales", units.scales)):
            self.register_buffer(
                name, torch.tensor([values[f] for f in problem.fields], dtype=torch.float64)
            )

    def weights(self) -> Tensor:
        """Its own weights, laid end to end."""
        return torch.cat([layer.flatten() for layer in self.layers])

    def forward(self, weights: Tensor, reads: Sequence[Derivative], points: Tensor) -> Tensor:
        """``(..., reads, n)`` for weights ``(..., size)``."""
        found: dict[Derivative, Tensor] = {}
        keep_graph = torch.is_grad_enabled()
        for across in {read.across for read in reads}:
            own = [read for read in reads if read.across == across]
            moved = points.clone()
            if across is not None:
                moved[:, across] = float(self.problem.domain.upper[across])
            slopes = any(any(read.orders) for read in own)
            with torch.inference_mode(False), torch.set_grad_enabled(keep_graph or slopes):
                found.update(zip(own, self._reads(weights.clone(), own, moved), strict=True))
        stacked = torch.stack([found[read] for read in reads], -2)
        return stacked if keep_graph else stacked.detach()

    def _reads(self, weights: Tensor, reads: list[Derivative], points: Tensor) -> list[Tensor]:
        x = points.detach().expand(*weights.shape[:-1], -1, -1).clone().requires_grad_()
        hidden = 2 * self.problem.domain.to_unit(x) - 1
        parts = weights.split([layer.numel() for layer in self.layers], -1)
        for index, (layer, part) in enumerate(zip(self.layers, parts, strict=True)):
            matrix = part.unflatten(-1, layer.shape)
            hidden = (hidden.tanh() if index else hidden) @ matrix[..., :-1, :] + matrix[
                ..., -1:, :
            ]
        fields = self.offsets + self.scales * hidden

        @cache
        def gradient(field: str, orders: tuple[int, ...]) -> Tensor:
            return torch.autograd.grad(value(field, orders).sum(), x, create_graph=True)[0]

        def value(field: str, orders: tuple[int, ...]) -> Tensor:
            if not any(orders):
                return fields[..., self.problem.fields.index(field)]
            axis = orders.index(max(orders))
            return gradient(field, tuple(n - (a == axis) for a, n in enumerate(orders)))[..., axis]

        return [value(read.field, read.orders) for read in reads]
