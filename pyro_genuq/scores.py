"""Proper scoring rules for draws. Lower is better, and every estimate is unbiased.

Draws come first and examples second: ``draws`` is ``(draws, examples, *points)`` and ``target``
is ``(examples, *points)``. A target of NaN is missing, and is left out. Where that leaves nothing
to score, the score is NaN, so average with ``nanmean``.
"""

import math

import torch
from torch import Tensor

from .arrays import Array, as_tensor, check_finite
from .distances import BLOCK, energy, quick_energy, real_points, sorted_crps, summed_distances
from .draws import check_count, checked_draws, like_target, masked, matched, point_weights

__all__ = ["crps", "energy_distance", "energy_score", "relative_energy_distance", "variogram_score"]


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
    draws, target = matched(draws, target)
    step = max(1, BLOCK // (len(draws) * max(len(draws), math.prod(target.shape[1:]))))
    blocks = draws.split(step, 1) if len(target) > step else (draws,)
    if plain := weights is None and mask is None:
        found: list[Tensor] = []
        for x, y in zip(blocks, target.split(step) if blocks[1:] else (target,), strict=True):
            if (quick := quick_energy(x, y, beta)) is None:
                break
            found.append(quick)
        else:
            return torch.cat(found) if found[1:] else found[0]
    _, _, keep = checked_draws(draws, target, mask)
    root = None if weights is None else point_weights(weights, target).sqrt()
    scores, hopeful = [], not plain or keep is not None
    for index, x in enumerate(blocks):
        part = slice(index * step, (index + 1) * step)
        errors = _errors(x, target[part], None if keep is None else keep[part])
        errors = errors if root is None else errors * root[part]
        score = quick_energy(errors, torch.zeros_like(errors[0]), beta) if hopeful else None
        if score is None:
            hopeful = False
            score = energy(errors.to(torch.promote_types(errors.dtype, torch.float64)), beta)
        scores.append(score.to(errors.real.dtype))
    return _unless_missing(torch.cat(scores), target, mask)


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
    draws, target, keep = checked_draws(draws, target, mask, examples=False)
    if draws.is_complex() or target.is_complex():
        raise TypeError("CRPS needs real values. Score the real and imaginary parts apart.")
    errors = _errors(draws, target, keep).reshape(len(draws), target.numel())
    blocks = errors.split(max(1, BLOCK // len(draws)), dim=1)
    scores = torch.cat([sorted_crps(block.T) for block in blocks]).reshape(target.shape)
    return _unless_missing(scores, target, mask)


def variogram_score(
    draws: Array,
    target: Array,
    *,
    order: float = 0.5,
    weights: Array | None = None,
    mask: Array | None = None,
    max_pairs: int = 10_000,
) -> Tensor:
    r"""The variogram score of each example, which is sensitive to wrong correlations.

    .. math:: \sum_{i, j} w_i w_j \left(|y_i - y_j|^p - E|X_i - X_j|^p\right)^2

    It is due to Scheuerer and Hamill (2015). The bias that comes from estimating the expectation
    is removed, so a score can be slightly negative.

    Args:
        draws: As in :func:`energy_score`.
        target: As in :func:`energy_score`.
        order: The exponent :math:`p`.
        weights: As in :func:`energy_score`.
        mask: As in :func:`energy_score`.
        max_pairs: With more pairs of points than this, the sum is estimated from so many. They
            are the same in every call.

    Returns:
        ``(examples,)``.

    Example:
        >>> variogram_score(torch.zeros(2, 1, 2), torch.tensor([[0.0, 4.0]]))
        tensor([8.])
    """
    if not order > 0 or max_pairs < 1:
        raise ValueError(f"order ({order}) and max_pairs ({max_pairs}) must be positive.")
    draws, target, keep = checked_draws(draws, target, mask)
    mass = point_weights(weights, target, keep)
    given, draws, target = target, masked(draws, keep), masked(target, keep)
    count, points = len(draws), math.prod(target.shape[1:])
    pairs = points * (points - 1) // 2
    if pairs <= max_pairs:
        first, second = torch.triu_indices(points, points, 1)
    else:
        generator = torch.Generator().manual_seed(0)
        first = torch.randint(points, (max_pairs,), generator=generator)
        second = (first + torch.randint(1, points, (max_pairs,), generator=generator)) % points
    first, second = first.to(draws.device), second.to(draws.device)
    step = max(1, BLOCK // (4 * count * max(1, len(first), points)))
    scores = []
    for x, y, w in zip(draws.split(step, 1), target.split(step), mass.split(step), strict=True):
        x = x.reshape(count, len(y), points).permute(2, 1, 0).contiguous()
        y, w = y.reshape(len(y), points).T, w.reshape(len(y), points).T
        gaps = (x[first] - x[second]).abs() ** order - (y[first] - y[second]).abs()[
            ..., None
        ] ** order
        # The mean product of two different draws' gaps is the squared mean, without bias.
        squares = (gaps.sum(-1).square() - gaps.square().sum(-1)) / (count * (count - 1))
        scores.append((w[first] * w[second] * squares).sum(0))
    return _unless_missing(torch.cat(scores) * (2 * pairs / max(1, len(first))), given, mask)


def energy_distance(
    draws: Array,
    truth: Array,
    *,
    beta: float = 1.0,
    weights: Array | None = None,
    mask: Array | None = None,
) -> Tensor:
    r"""The energy distance between two sets of draws, for each example.

    .. math:: 2E\|X - Y\|^\beta - E\|X - X'\|^\beta - E\|Y - Y'\|^\beta

    It is zero in expectation when the laws agree, so an estimate can be slightly negative.

    Args:
        draws: ``(draws, examples, *points)``.
        truth: ``(other draws, examples, *points)``.
        beta: As in :func:`energy_score`.
        weights: As in :func:`energy_score`.
        mask: As in :func:`energy_score`.

    Returns:
        ``(examples,)``, in float64.

    Example:
        >>> energy_distance(torch.zeros(2, 1), torch.full((3, 1), 2.0)).tolist()
        [4.0]
    """
    return _distance_and_spread(draws, truth, beta, weights, mask)[0]


def relative_energy_distance(
    draws: Array, truth: Array, *, weights: Array | None = None, mask: Array | None = None
) -> Tensor:
    r"""RED: :func:`energy_distance` over :math:`E\|Y - Y'\|`, each summed over the examples.

    It has no units, and zero is perfect.

    Example:
        >>> truth = torch.tensor([[0.0], [2.0]])
        >>> relative_energy_distance(torch.full((2, 1), 4.0), truth).item()
        2.0
    """
    distance, spread = _distance_and_spread(draws, truth, 1.0, weights, mask)
    return distance.sum() / spread.sum()


def check_beta(beta: float) -> None:
    """Refuse an exponent at which the energy score is not strictly proper."""
    if not 0 < beta < 2:
        raise ValueError(f"beta must lie strictly between 0 and 2, but is {beta}. Try beta=1.")


def _distance_and_spread(
    draws: Array, truth: Array, beta: float, weights: Array | None, mask: Array | None
) -> tuple[Tensor, Tensor]:
    check_beta(beta)
    truth = as_tensor(truth, "truth")
    check_count(truth, "truth")
    draws, first, keep = checked_draws(draws, truth[0], mask)
    root = point_weights(weights, first).sqrt()
    truth, n, m = truth.to(draws.device), len(draws), len(truth)
    draws, truth = masked(draws, keep), masked(truth, keep)
    check_finite(truth, "truth")
    # The distance is a small difference of large terms, so it needs float64.
    precise = torch.promote_types(torch.promote_types(draws.dtype, first.dtype), torch.float64)
    distances, spreads = [], []
    for i in range(len(first)):
        centre = truth[:, i].to(precise).mean(0)
        x, y = (real_points((side[None, :, i] - centre) * root[i], 2) for side in (draws, truth))
        spreads.append(summed_distances(y, y, beta) / (m * (m - 1)))
        own = summed_distances(x, x, beta) / (n * (n - 1))
        distances.append(2 * summed_distances(x, y, beta) / (n * m) - own - spreads[-1])
    return torch.cat(distances), torch.cat(spreads)


def _unless_missing(scores: Tensor, target: Tensor, mask: Array | None) -> Tensor:
    """NaN in place of scores that rest on missing targets alone, where zero would flatter."""
    missing = target.isnan()
    if not missing.any():
        return scores
    wanted = like_target(True if mask is None else mask, "mask", target)
    missing, wanted = (flags.reshape(*scores.shape, -1) for flags in (missing, wanted))
    return scores.masked_fill((missing | ~wanted).all(-1) & wanted.any(-1), torch.nan)


def _errors(draws: Tensor, target: Tensor, keep: Tensor | None) -> Tensor:
    # Subtracting first removes a shared offset before anything is squared.
    return masked(draws - target, keep)
