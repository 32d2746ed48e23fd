"""A perceptron whose first generated entries touch only a few hidden units, as the paper's do.

The other units of that layer are the same in every draw, and so is their share of the next layer.
That spares each draw two products and an activation.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from .varied import Parts, VariedLayer, product


@dataclass(frozen=True)
class SplitStack:
    """The forward of an ``nn.Sequential`` of linear layers and pointwise functions."""

    layers: list[nn.Module]
    start: int  # of the first layer with generated entries
    first: VariedLayer
    second: VariedLayer
    units: Tensor  # of the first layer, that vary or that a varied entry of the second reads
    others: Tensor

    @classmethod
    def of(cls, stack: nn.Sequential, varied: dict[nn.Module, VariedLayer]) -> "SplitStack | None":
        """The split, if it leaves at least half the units alone."""
        layers = list(stack)
        start = next((index for index, layer in enumerate(layers) if layer in varied), len(layers))
        if [isinstance(layer, nn.Linear) for layer in layers[start:][:3]] != [True, False, True]:
            return None
        first, after = varied[layers[start]], layers[start + 2]
        assert isinstance(after, nn.Linear)
        second = varied.get(after, VariedLayer(after, first.inner))
        touched = torch.zeros_like(after.weight[0], dtype=torch.bool)
        for slot, unit in (
            (first.weight, lambda entries: entries // first.layer.in_features),
            (first.bias, lambda entries: entries),
            (second.weight, lambda entries: entries % after.in_features),
        ):
            if slot:
                touched[slice(None) if slot.entries is None else unit(slot.entries)] = True
        count = -(-int(touched.sum()) // 4) * 4  # products of odd widths are slow
        order = touched.int().argsort(descending=True, stable=True)
        if 2 * count > len(order):
            return None
        return cls(layers, start, first, second, order[:count], order[count:])

    def __call__(self, parts: Parts, x: Tensor) -> Tensor:
        for layer in self.layers[: self.start]:
            x = layer(x)
        (rows, shape), rest = self.first.rows(x), self.layers[self.start :]
        if self.first.has_many(rows):
            first, second, activation, rest = self.first.layer, self.second.layer, rest[1], rest[3:]
            weight, bias = self.first.whole(parts)
            own = product(rows, *(values.index_select(-1, self.units) for values in (weight, bias)))
            weight, bias = self.second.whole(parts)
            x = product(activation(own.contiguous()), weight.index_select(2, self.units), bias)
            bias = None if first.bias is None else first.bias[self.others]
            shared = activation(functional.linear(rows, first.weight[self.others], bias))
            x = x + functional.linear(shared, second.weight[:, self.others])
            x = x.reshape(*x.shape[:2], *shape, -1)
        for layer in rest:
            x = layer(x)
        return x
