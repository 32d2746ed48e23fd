"""Proper scoring rules for draws. Lower is better, and every estimate is unbiased.

Draws come first and examples second: ``draws`` is ``(draws, examples, *points)`` and ``target``
is ``(examples, *points)``.
"""

import math

import torch
from torch import Tensor

from .arrays import Array, as_tensor, check_finite, sort_last

__all__ = ["crps", "energy_distance", "energy_score", "relative_energy_distance"]

_BLOCK = 2**22  # elements in the largest temporary


def energy_score(
    draws: Array,
    target: Array,
    *,
    beta: float = 1.0,
    weights: Array | None = None,
    mask: Array | None = None,
) -> Tensor:
    r"""The energy score of each example.

    .. math:: E\|X - y\|^\beta - \tfrac12 E\|X - X'\|^\beta, \qquad \|v\|^2 = \sum_p w_p v_p^2

    The second term averages over the :math:`n(n-1)` pairs of distinct draws. Time grows as
    draws² × points, memory as draws × points.

    Args:
        draws: ``(draws, examples, *points)``, at least two draws.
        target: ``(examples, *points)``.
        beta: The exponent, in (0, 2), where the score is strictly proper.
        weights: Quadrature weights :math:`w`, broadcastable to ``target``. By default ones.
        mask: Boolean, broadcastable to ``target``. Points where it is false leave the norm and
            may hold NaN.

    Returns:
        ``(examples,)``.

    Example:
        >>> draws = torch.tensor([[[0.0, 0.0]], [[6.0, 8.0]]])
        >>> energy_score(draws, torch.tensor([[-3.0, -4.0]]))
        tensor([5.])
    """
    check_beta(beta)
    draws, target, keep = _checked(draws, target, mask)
    root = None if weights is None else _weights(weights, target).sqrt()
    step = max(1, _BLOCK // max(1, len(draws) * math.prod(target.shape[1:])))
    scores = []
    for start in range(0, max(1, len(target)), step):
        rows = slice(start, start + step)
        errors = _errors(draws[:, rows], target[rows], None if keep is None else keep[rows])
        scores.append(score_errors(errors if root is None else errors * root[rows], beta))
    return torch.cat(scores)


def crps(draws: Array, target: Array, *, mask: Array | None = None) -> Tensor:
    r"""The continuous ranked probability score of each point.

    .. math:: E|X - y| - \tfrac12 E|X - X'|

    Args:
        draws: ``(draws, *shape)``, at least two draws.
        target: ``shape``.
        mask: Boolean, broadcastable to ``target``. Points where it is false score zero and may
            hold NaN.

    Returns:
        A tensor shaped like ``target``.

    Example:
        >>> crps(torch.tensor([[0.0], [2.0]]), torch.tensor([3.0]))
        tensor([1.])
    """
    draws, target, keep = _checked(draws, target, mask, examples=False)
    if draws.is_complex() or target.is_complex():
        raise TypeError("CRPS needs real values. Score the real and imaginary parts apart.")
    errors = _errors(draws, target, keep).reshape(len(draws), target.numel())
    blocks = errors.split(max(1, _BLOCK // len(draws)), dim=1)
    return torch.cat([_sorted_crps(block.T) for block in blocks]).reshape(target.shape)


def energy_distance(
    draws: Array, truth: Array, *, beta: float = 1.0, weights: Array | None = None
) -> Tensor:
    r"""The energy distance between two sets of draws, for each example.

    .. math:: 2E\|X - Y\|^\beta - E\|X - X'\|^\beta - E\|Y - Y'\|^\beta

    It is zero in expectation when the laws agree, so an estimate can be slightly negative.

    Args:
        draws: ``(draws, examples, *points)``.
        truth: ``(other draws, examples, *points)``.
        beta: As in :func:`energy_score`.
        weights: As in :func:`energy_score`.

    Returns:
        ``(examples,)``, in float64.

    Example:
        >>> energy_distance(torch.zeros(2, 1), torch.full((3, 1), 2.0)).tolist()
        [4.0]
    """
    return _distance_and_spread(draws, truth, beta, weights)[0]


def relative_energy_distance(draws: Array, truth: Array, *, weights: Array | None = None) -> Tensor:
    r"""RED: :func:`energy_distance` over :math:`E\|Y - Y'\|`, each summed over the examples.

    It has no units, and zero is perfect.

    Example:
        >>> truth = torch.tensor([[0.0], [2.0]])
        >>> relative_energy_distance(torch.full((2, 1), 4.0), truth).item()
        2.0
    """
    distance, spread = _distance_and_spread(draws, truth, 1.0, weights)
    return distance.sum() / spread.sum()


def check_beta(beta: float) -> None:
    """Refuse an exponent at which the energy score is not strictly proper."""
    if not 0 < beta < 2:
        raise ValueError(f"beta must lie strictly between 0 and 2, but is {beta}. Try beta=1.")


def score_errors(errors: Tensor, beta: float) -> Tensor:
    """The energy score of weighted, unchecked ``draws - target``: ``(draws, examples, ...)``."""
    points = _by_example(errors)
    count = points.shape[1]
    if beta == 1 and points.shape[2] == 1:
        return _sorted_crps(points[..., 0])
    if beta < 1:  # a small exponent magnifies the rounding of near ties
        points = points.double()
    squares = points.square().sum(-1)
    miss = _power(squares, squares == 0, beta).mean(-1)
    centred = points - points.detach().mean(1, keepdim=True)
    spread = _summed_distances(centred, centred, beta) / (count * (count - 1))
    return (miss - spread / 2).to(torch.promote_types(errors.real.dtype, torch.float32))


def _by_example(draws: Tensor) -> Tensor:
    """``(draws, examples, *points)`` as real ``(examples, draws, points)``, float32 or better."""
    if draws.is_complex():
        draws = torch.view_as_real(draws)
    flat = draws.reshape(*draws.shape[:2], math.prod(draws.shape[2:]))
    return flat.transpose(0, 1).to(torch.promote_types(flat.dtype, torch.float32))


def _power(squares: Tensor, tied: Tensor, beta: float) -> Tensor:
    """``squares ** (beta / 2)``, with value and gradient zero where ``tied``."""
    return squares.masked_fill(tied, 1).pow(beta / 2).masked_fill(tied, 0)


def _summed_distances(a: Tensor, b: Tensor, beta: float) -> Tensor:
    """Sum ``|a_i - b_j| ** beta`` over i and j, for centred ``(examples, draws, points)``."""
    resolution = torch.finfo(a.dtype).eps ** 0.85  # of a squared distance from a Gram matrix
    b_squares = b.square().sum(-1)
    a_squares = b_squares if a is b else a.square().sum(-1)
    step = max(1, _BLOCK // max(1, len(b) * b.shape[1]))
    total = a.new_zeros(len(a))
    for rows, row_squares in zip(a.split(step, 1), a_squares.split(step, 1), strict=True):
        lengths = row_squares[:, :, None] + b_squares[:, None, :]
        squares = torch.baddbmm(lengths, rows, b.mT, alpha=-2)
        total = total + _power(squares, squares <= resolution * lengths.detach(), beta).sum((1, 2))
    return total


def _sorted_crps(errors: Tensor) -> Tensor:
    """CRPS along the last axis. Sorting sums the pair distances in n log n time."""
    count = errors.shape[-1]
    ordered = sort_last(errors)
    ranks = torch.arange(1 - count, count, 2, dtype=errors.dtype, device=errors.device)
    centred = ordered - ordered[..., count // 2, None]
    return errors.abs().mean(-1) - centred @ ranks / (count * (count - 1))


def _distance_and_spread(
    draws: Array, truth: Array, beta: float, weights: Array | None
) -> tuple[Tensor, Tensor]:
    check_beta(beta)
    truth = as_tensor(truth, "truth")
    _check_count(truth, "truth")
    check_finite(truth, "truth")
    draws, first, _ = _checked(draws, truth[0], None)
    root = _weights(1.0 if weights is None else weights, first).sqrt()
    truth, n, m = truth.to(draws.device), len(draws), len(truth)
    # The distance is a small difference of large terms, so it needs float64.
    precise = torch.promote_types(torch.promote_types(draws.dtype, first.dtype), torch.float64)
    distances, spreads = [], []
    for i in range(len(first)):
        centre = truth[:, i].to(precise).mean(0)
        x, y = (_by_example((side[:, i, None] - centre) * root[i]) for side in (draws, truth))
        spreads.append(_summed_distances(y, y, beta) / (m * (m - 1)))
        own = _summed_distances(x, x, beta) / (n * (n - 1))
        distances.append(2 * _summed_distances(x, y, beta) / (n * m) - own - spreads[-1])
    return torch.cat(distances), torch.cat(spreads)


def _errors(draws: Tensor, target: Tensor, keep: Tensor | None) -> Tensor:
    # Subtracting first removes a shared offset before anything is squared.
    errors = draws - target
    return errors if keep is None else errors.where(keep, 0)


def _check_count(draws: Tensor, name: str) -> None:
    if draws.ndim == 0 or len(draws) < 2:
        raise ValueError(
            f"An unbiased score needs at least 2 draws along the first axis of {name}, "
            f"which has shape {tuple(draws.shape)}."
        )


def _checked(
    draws: Array, target: Array, mask: Array | None, examples: bool = True
) -> tuple[Tensor, Tensor, Tensor | None]:
    draws = as_tensor(draws, "draws")
    target = as_tensor(target, "target").to(draws.device)
    _check_count(draws, "draws")
    if draws.shape[1:] != target.shape or (examples and target.ndim == 0):
        raise ValueError(
            f"draws of shape {tuple(draws.shape)} do not match a target of shape "
            f"{tuple(target.shape)}. Give (draws, examples, *points) and (examples, *points)."
        )
    if not draws.is_floating_point() and not draws.is_complex():
        draws = draws.double()
    target = target.to(torch.promote_types(target.dtype, torch.float32))
    keep = None if mask is None else _like_target(mask, "mask", target)
    if keep is not None and keep.dtype != torch.bool:
        raise TypeError(f"mask must be boolean (true keeps a point), but is {keep.dtype}.")
    for name, values in (("draws", draws), ("target", target)):
        check_finite(values if keep is None else values.where(keep, 0), name)
    return draws, target, keep


def _like_target(values: Array, name: str, target: Tensor) -> Tensor:
    tensor = as_tensor(values, name).to(target.device)
    try:
        return tensor.expand(target.shape)
    except RuntimeError:
        raise ValueError(
            f"{name} of shape {tuple(tensor.shape)} cannot be broadcast to the target's shape "
            f"{tuple(target.shape)}. Give one value per point."
        ) from None


def _weights(weights: Array, target: Tensor) -> Tensor:
    tensor = as_tensor(weights, "weights").to(torch.promote_types(target.real.dtype, torch.float32))
    if not (tensor.isfinite() & (tensor >= 0)).all():
        raise ValueError("Quadrature weights must be finite and not negative.")
    return _like_target(tensor, "weights", target)
