"""A linear layer that stays cheap when ``vmap`` gives it a matrix for every draw."""

from typing import Any

import torch
from torch import Tensor, nn


def dense_forward(layer: nn.Linear, x: Tensor) -> Tensor:
    """``layer(x)``. Under ``vmap``, torch's own would copy ``x`` once for each matrix."""
    rows = x.reshape(-1, layer.in_features)
    if len(rows) == 1:  # no larger than the matrices, and faster than a batch of thin products
        product = (layer.weight * rows).sum(1, keepdim=True)
    else:
        product = Product.apply(layer.weight[None], rows[None])[0]
    if layer.bias is not None:
        product = product + layer.bias[:, None]
    return product.T.reshape(*x.shape[:-1], layer.out_features)


def sparse_forward(layer: nn.Linear, entries: Tensor, offsets: Tensor, x: Tensor) -> Tensor:
    """``layer(x)`` with offsets on a few entries of its matrix: a shared product plus a term."""
    return sparse_term(nn.Linear.forward(layer, x), x, entries, offsets)


def sparse_term(outputs: Tensor, x: Tensor, entries: Tensor, offsets: Tensor) -> Tensor:
    """A linear layer's outputs, plus the effect of offsets on these flat entries of its matrix."""
    rows, columns = entries // x.shape[-1], entries % x.shape[-1]
    return outputs.index_add(-1, rows, (x.index_select(-1, columns) * offsets).to(outputs.dtype))


class Product(torch.autograd.Function):
    """``(groups, m, k)`` by ``(groups, n, k)`` to ``(groups, m, n)``."""

    @staticmethod
    def forward(a: Tensor, b: Tensor) -> Tensor:
        return torch.bmm(a, b.mT)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (a, b), (needs_a, needs_b) = ctx.saved_tensors, ctx.needs_input_grad
        grad = grad.contiguous()
        a, b = a.to(grad.dtype), b.to(grad.dtype)  # autocast may have lowered the product
        return grad @ b if needs_a else None, grad.mT @ a if needs_b else None

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, Any], a: Tensor, b: Tensor) -> tuple[Tensor, int]:
        # The mapped axis joins the groups if both factors have it, and otherwise one's rows.
        a_dim, b_dim = in_dims
        axis = 1 if a_dim is None or b_dim is None else 0
        a = a if a_dim is None else a.movedim(a_dim, axis).flatten(axis, axis + 1)
        b = b if b_dim is None else b.movedim(b_dim, axis).flatten(axis, axis + 1)
        out_dim = 2 if a_dim is None else axis
        return Product.apply(a, b).unflatten(out_dim, (info.batch_size, -1)), out_dim
