"""Users' arrays as checked tensors."""

from collections.abc import Iterable
from itertools import chain
from numbers import Integral

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

Array = Tensor | ArrayLike


def as_tensor(values: Array, name: str) -> Tensor:
    """Return ``values`` as a tensor, without a copy where torch can share the memory."""
    if isinstance(values, Tensor):
        return values
    if np.ma.is_masked(values):  # the numbers under a mask are filler, not data
        values = np.ma.asarray(values, float).filled(np.nan)
    try:
        return torch.from_numpy(np.require(values, requirements=["C", "W"]))
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{name} must be a tensor or a rectangular array of numbers, but this "
            f"{type(values).__name__} is not one ({error})"
        ) from error


def check_finite(values: Tensor, name: str) -> None:
    """Raise if ``values`` holds NaN or an infinity, and say where."""
    # A finite sum settles it in one pass, with no mask as large as the data.
    if values.detach().sum().isfinite():
        return
    for test, kind in ((torch.isnan, "NaN (missing)"), (torch.isinf, "infinite")):
        bad = test(values)
        if bad.any():
            first = tuple(bad.nonzero()[0].tolist())
            raise ValueError(
                f"{name} has {int(bad.sum())} {kind} values, the first at index {first}. "
                "Drop those examples or fill the values in."
            )


def check_whole(value: int, name: str, least: int = 1) -> None:
    """Raise unless ``value`` is a whole number of at least ``least``."""
    if not isinstance(value, Integral) or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, but is {value!r}.")


def as_examples(values: Array, name: str) -> Tensor:
    """Return a real, finite tensor with at least one example along its first axis."""
    tensor = as_tensor(values, name)
    if tensor.ndim == 0 or tensor.numel() == 0:
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}, which holds no examples. "
            "Give at least one, with examples along the first axis."
        )
    if tensor.is_complex():
        raise TypeError(
            f"{name} is complex. Give its real and imaginary parts as two channels, "
            "for example with torch.view_as_real."
        )
    check_finite(tensor, name)
    return tensor


def as_pairs(x: Array, y: Array, prefix: str = "") -> tuple[Tensor, Tensor]:
    """Return inputs and targets as checked tensors of equal length."""
    inputs, targets = as_examples(x, f"{prefix}x"), as_examples(y, f"{prefix}y")
    if len(inputs) != len(targets):
        raise ValueError(
            f"Mismatched lengths: {prefix}x has {len(inputs)} examples and {prefix}y has "
            f"{len(targets)}. Both need one row per example, examples first."
        )
    return inputs, targets


def sort_last(values: Tensor) -> Tensor:
    """Sort along the last axis, in NumPy where that is possible: it is ten times faster."""
    if values.is_cpu and not values.requires_grad:
        return torch.from_numpy(np.sort(values.contiguous().numpy()))
    return values.sort(-1).values


def joined(blocks: Iterable[Tensor], length: int, dim: int) -> Tensor:
    """``torch.cat`` that holds one block at a time."""
    remaining = iter(blocks)
    first = next(remaining)
    if first.shape[dim] == length:
        return first.contiguous()
    whole = first.new_empty(*first.shape[:dim], length, *first.shape[dim + 1 :])
    done = 0
    for block in chain([first], remaining):
        whole.narrow(dim, done, block.shape[dim]).copy_(block)
        done += block.shape[dim]
    return whole
