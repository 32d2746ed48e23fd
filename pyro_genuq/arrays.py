"""Users' arrays as checked tensors."""

import math
import sys
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain
from numbers import Integral
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from .memory import FEWER_DRAWS, TooLargeError, check_room

type Array = Tensor | ArrayLike
_COPIED = 2**24  # bytes, up to which an array that torch cannot share is simply copied
_BLOCK = 2**22  # numbers that a mask is made for at a time


class MissingValueWarning(UserWarning):
    """Inputs had NaN, which were filled in, or some outputs were never observed."""


def as_tensor(values: Array, name: str) -> Tensor:
    """Return ``values`` as a tensor, without a copy where torch can share the memory."""
    if isinstance(values, Tensor):
        return values
    if np.ma.is_masked(values):  # the numbers under a mask are filler, not data
        values = np.ma.asarray(values, float).filled(np.nan)
    try:
        array = np.asarray(values)
        return torch.from_numpy(np.require(array, _torch_dtype(array.dtype), ["C", "W"]))
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{name} must be a tensor or a rectangular array of numbers, but this "
            f"{type(values).__name__} is not one ({error})"
        ) from error


def _torch_dtype(dtype: np.dtype) -> np.dtype:
    """The nearest type that torch can compute with."""
    if dtype.kind == "u" and dtype.itemsize > 1:
        return np.promote_types(dtype, np.float32)
    return np.dtype(float) if dtype.type is np.longdouble else dtype.newbyteorder("=")


def is_stored(values: Any) -> bool:
    """Whether it is an array that lies in a file, or that :func:`as_tensor` would have to copy."""
    if not isinstance(values, np.ndarray) or np.ma.isMaskedArray(values):
        return isinstance(values, getattr(sys.modules.get("h5py"), "Dataset", ()))
    shared = values.flags.carray and values.dtype == _torch_dtype(values.dtype)
    return isinstance(values, np.memmap) or (not shared and values.nbytes > _COPIED)


def by_rows(values: Array, name: str) -> Any:
    """A stored array as it is, and anything else as a tensor, for :func:`read_rows`."""
    return values if is_stored(values) else as_tensor(values, name)


def read_rows(values: Any, rows: Tensor, name: str) -> Tensor:
    """A copy of those rows of a tensor or a stored array. No others are read."""
    if isinstance(values, Tensor):
        return values.detach()[rows]
    if isinstance(values, np.ndarray):
        return as_tensor(values[rows.numpy()], name)
    # HDF5 takes rising indices only, and reads a range much faster.
    distinct, places = np.unique(rows.numpy(), return_inverse=True)
    first, last = int(distinct[0]), int(distinct[-1])
    index = slice(first, last + 1) if last - first < len(distinct) else distinct
    return as_tensor(values[index][places], name)


def check_finite(values: Tensor, name: str, missing: bool = False) -> None:
    """Raise if ``values`` holds an infinity, or NaN unless values may be ``missing``."""
    # A finite sum settles it in one pass, with no mask as large as the data.
    if values.detach().sum().isfinite():
        return
    for test, kind in ((torch.isnan, "NaN (missing)"), (torch.isinf, "infinite"))[missing:]:
        blocks = values.split(_block_rows(values)) if values.ndim else [values]
        if count := sum(int(test(block).sum()) for block in blocks):
            first = tuple(test(values).nonzero()[0].tolist())
            raise ValueError(
                f"{name} has {count} {kind} values, the first at index {first}. "
                "Drop those examples or fill the values in."
            )


def _block_rows(values: Tensor) -> int:
    return max(1, _BLOCK * len(values) // values.numel())


def check_whole(value: int, name: str, least: int = 1) -> None:
    """Raise unless ``value`` is a whole number of at least ``least``."""
    if not isinstance(value, Integral) or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, but is {value!r}.")


def as_examples(values: Array, name: str, missing: bool = False) -> Tensor:
    """Return a real tensor with examples along its first axis: finite, or NaN if ``missing``."""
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
    check_finite(tensor, name, missing)
    return tensor


def as_pairs(x: Array, y: Array, prefix: str = "") -> tuple[Tensor, Tensor]:
    """Return inputs and targets as checked tensors of equal length. NaN is a missing value."""
    inputs, targets = as_examples(x, f"{prefix}x", True), as_examples(y, f"{prefix}y", True)
    check_lengths(inputs, targets, prefix)
    return inputs, targets


def check_lengths(x: Any, y: Any, prefix: str = "") -> None:
    """Raise unless both arrays hold the same number of examples, and some."""
    for name, values in (("x", x), ("y", y)):
        if not (values.ndim and len(values)):
            raise ValueError(f"{prefix}{name} holds no examples. Put them along its first axis.")
    if len(x) != len(y):
        raise ValueError(
            f"Mismatched lengths: {prefix}x has {len(x)} examples and {prefix}y has "
            f"{len(y)}. Both need one row per example, examples first."
        )


def exact_dtype(values: Tensor) -> torch.dtype:
    """A floating type that holds these values. Whole numbers, such as times, can need float64."""
    if values.is_floating_point():
        return torch.promote_types(values.dtype, torch.float32)
    return torch.float64 if values.element_size() > 2 else torch.float32


def has_target(y: Tensor) -> Tensor:
    """Whether each row has at least one target, on the CPU."""
    if not y.sum().isnan():
        return torch.ones(len(y), dtype=torch.bool)
    blocks = y.split(_block_rows(y))
    return torch.cat([~block.isnan().reshape(len(block), -1).all(1) for block in blocks]).cpu()


def labelled(y: Tensor) -> Tensor:
    """The rows that have at least one target."""
    return labelled_among(has_target(y))


def labelled_among(flags: Tensor) -> Tensor:
    """:func:`labelled`, from the results of :func:`has_target`."""
    rows = flags.nonzero()[:, 0]
    if not len(rows):
        raise ValueError("y is missing in every example. Check that it holds the right array.")
    return rows


def example_hashes(x: Tensor, y: Tensor) -> Tensor:
    """An integer for each example, the same whatever its batch, precision or device."""
    bits = torch.cat([v.detach().reshape(len(v), -1).float().cpu() for v in (x, y)], 1)
    bits = bits.nan_to_num_(torch.inf).view(torch.int32).long()
    weights = torch.randint(2**62, bits.shape[1:], generator=torch.Generator().manual_seed(0))
    return bits.mul_(2 * weights + 1).sum(1)


def sort_last(values: Tensor) -> Tensor:
    """Sort along the last axis, in NumPy where that is possible: it is ten times faster."""
    if values.is_cpu and not values.requires_grad:
        # Under vmap a tensor has no memory to share, and NumPy has no bfloat16.
        with suppress(RuntimeError, TypeError):
            return torch.from_numpy(np.sort(values.contiguous().numpy()))
    return values.sort(-1).values


def joined(blocks: Iterable[Tensor], length: int, dim: int) -> Tensor:
    """``torch.cat`` that holds one block at a time."""
    remaining = iter(blocks)
    first = next(remaining)
    if first.shape[dim] == length:
        return first.contiguous()
    shape = (*first.shape[:dim], length, *first.shape[dim + 1 :])
    what = f"A result of shape {shape}"
    check_room(math.prod(shape) * first.element_size(), first.device, what)
    try:
        whole = first.new_empty(shape)
    except RuntimeError as error:
        raise TooLargeError(f"{what} does not fit in memory. {FEWER_DRAWS}") from error
    done = 0
    for block in chain([first], remaining):
        whole.narrow(dim, done, block.shape[dim]).copy_(block)
        done += block.shape[dim]
    return whole
