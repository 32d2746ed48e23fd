"""Linear layers that take offsets for every draw of every example, as leading axes."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from .linear import Product, sparse_term
from .offsets import Slot

type Parts = dict[int, Tensor]  # (draws, examples, entries) of each slot, by its span's start


@dataclass(frozen=True)
class VariedLayer:
    """A linear layer and what is generated in it. It returns ``(draws, examples, ...)``."""

    layer: nn.Linear
    inner: int  # axes of its input between the examples and the features
    weight: Slot | None = None
    bias: Slot | None = None

    def rows(self, x: Tensor) -> tuple[Tensor, torch.Size]:
        """``x`` as ``(draws or 1, examples or 1, rows, features)``, and the shape of its rows."""
        lead, shape = x.shape[: -self.inner - 1], x.shape[-self.inner - 1 : -1]
        return x.reshape(*(1, 1, *lead)[-2:], math.prod(shape), x.shape[-1]), shape

    def has_many(self, rows: Tensor) -> bool:
        """Whether a matrix for each draw is small beside the work on these rows."""
        dense = self.weight is not None and self.weight.entries is None
        return rows.shape[2] > (1 if dense else min(self.layer.weight.shape))

    def whole(self, parts: Parts) -> tuple[Tensor, Tensor]:
        """The transposed matrix and the bias, after axes for draws and examples, or ones."""
        matrix, slot = self.layer.weight, self.weight
        if slot is None:
            weight = matrix.T[None, None]
        elif slot.entries is None:
            weight = (matrix + parts[slot.span.start].unflatten(2, matrix.shape)).mT
        else:
            turned = slot.entries % matrix.shape[1] * len(matrix) + slot.entries // matrix.shape[1]
            weight = _added(matrix.T.flatten(), turned, parts[slot.span.start])
            weight = weight.unflatten(2, matrix.T.shape)
        return weight, self._bias(parts)

    def __call__(self, parts: Parts, x: Tensor) -> Tensor:
        (rows, shape), layer, slot = self.rows(x), self.layer, self.weight
        if slot is None or self.has_many(rows):
            outputs = product(rows, *self.whole(parts))
        else:
            part = parts[slot.span.start]
            outputs = functional.linear(rows, layer.weight) + self._bias(parts)
            if slot.entries is None:
                outputs = (
                    outputs + (part.unflatten(2, layer.weight.shape) * rows).sum(3)[:, :, None]
                )
            else:
                outputs = outputs.expand(*part.shape[:2], -1, -1)
                outputs = sparse_term(outputs, rows, slot.entries, part[:, :, None])
        return outputs.reshape(*outputs.shape[:2], *shape, layer.out_features)

    def _bias(self, parts: Parts) -> Tensor:
        layer, slot = self.layer, self.bias
        base = layer.weight.new_zeros(layer.out_features) if layer.bias is None else layer.bias
        if slot is None:
            return base
        part = parts[slot.span.start]
        return (base + part if slot.entries is None else _added(base, slot.entries, part))[
            :, :, None
        ]


def product(rows: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """``rows @ weight + bias``, without a copy of what draws or examples share."""
    (draws, examples, _, outputs), count = weight.shape, rows.shape[2]
    if draws * examples == 1:
        return rows @ weight.flatten(0, 2) + bias
    if rows.shape[:2] == weight.shape[:2]:
        bias = bias.expand(draws, examples, 1, outputs).flatten(0, 1)
        return bias.baddbmm(rows.flatten(0, 1), weight.flatten(0, 1)).unflatten(0, weight.shape[:2])
    # Both products give the rows a contiguous gradient. Activations are slow on any other.
    if rows.shape[1] == 1:
        flat = weight.mT.flatten(0, 2) @ rows.flatten(0, 2).T
        turned = flat.view(draws, examples, outputs, count)
    else:
        flat = Product.apply(weight.permute(1, 0, 3, 2).flatten(1, 2), rows.squeeze(0))
        turned = flat.view(examples, draws, outputs, count).transpose(0, 1)
    return turned.mT + bias if outputs == 1 else turned.mT.contiguous() + bias


def _added(base: Tensor, entries: Tensor, part: Tensor) -> Tensor:
    return base.expand(*part.shape[:2], -1).index_add(2, entries, part.to(base.dtype))
