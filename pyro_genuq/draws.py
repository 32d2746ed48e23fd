"""Checking draws against their target, mask and weights."""

import torch
from torch import Tensor

from .arrays import Array, as_tensor, check_finite, exact_dtype


def check_count(draws: Tensor, name: str) -> None:
    """Refuse fewer than two draws."""
    if draws.ndim == 0 or len(draws) < 2:
        raise ValueError(
            f"An unbiased score needs at least 2 draws along the first axis of {name}, "
            f"which has shape {tuple(draws.shape)}."
        )


def matched(draws: Array, target: Array, examples: bool = True) -> tuple[Tensor, Tensor]:
    """Both as floating tensors on the device of the draws, with shapes that agree."""
    draws = as_tensor(draws, "draws")
    target = as_tensor(target, "target")
    check_count(draws, "draws")
    if draws.shape[1:] != target.shape or (examples and target.ndim == 0):
        raise ValueError(
            f"draws of shape {tuple(draws.shape)} do not match a target of shape "
            f"{tuple(target.shape)}. Give (draws, examples, *points) and (examples, *points)."
        )
    if not draws.is_floating_point() and not draws.is_complex():
        draws = draws.double()
    return draws, target.to(draws.device, torch.promote_types(target.dtype, torch.float32))


def checked_draws(
    draws: Array, target: Array, mask: Array | None, examples: bool = True
) -> tuple[Tensor, Tensor, Tensor | None]:
    """All three as :func:`matched` tensors, finite wherever the mask keeps a point.

    Where the target is NaN, the mask that is returned is false.
    """
    draws, target = matched(draws, target, examples)
    keep = None if mask is None else _checked_mask(mask, target)
    if target.detach().sum().isnan():
        keep = ~target.isnan() if keep is None else keep & ~target.isnan()
    for name, values in (("draws", draws), ("target", target)):
        check_finite(masked(values, keep), name)
    return draws, target, keep


def with_gaps(target: Tensor, mask: Array) -> Tensor:
    """``target`` with NaN where the mask is false."""
    return target.to(exact_dtype(target)).where(_checked_mask(mask, target), torch.nan)


def _checked_mask(mask: Array, target: Tensor) -> Tensor:
    keep = like_target(mask, "mask", target)
    if keep.dtype != torch.bool:
        raise TypeError(f"mask must be boolean (true keeps a point), but is {keep.dtype}.")
    return keep


def masked(values: Tensor, keep: Tensor | None) -> Tensor:
    """``values`` with zeros where a mask, if there is one, is false."""
    return values if keep is None else values.where(keep, 0)


def like_target(values: Array, name: str, target: Tensor) -> Tensor:
    """``values`` broadcast to the target."""
    tensor = as_tensor(values, name).to(target.device)
    try:
        return tensor.expand(target.shape)
    except RuntimeError:
        raise ValueError(
            f"{name} of shape {tuple(tensor.shape)} cannot be broadcast to the target's shape "
            f"{tuple(target.shape)}. Give one value per point."
        ) from None


def point_weights(weights: Array | None, target: Tensor, keep: Tensor | None = None) -> Tensor:
    """Checked quadrature weights like the target: ones by default, and zero outside ``keep``."""
    weights = 1.0 if weights is None else weights
    tensor = as_tensor(weights, "weights").to(torch.promote_types(target.real.dtype, torch.float32))
    if not (tensor.isfinite() & (tensor >= 0)).all():
        raise ValueError("Quadrature weights must be finite and not negative.")
    return masked(like_target(tensor, "weights", target), keep)


def check_level(level: float) -> None:
    """Refuse an interval's level that is not a probability."""
    if not 0 < level < 1:
        raise ValueError(f"level is a probability between 0 and 1, such as 0.95, not {level}.")
