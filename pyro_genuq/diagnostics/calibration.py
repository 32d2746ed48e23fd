"""Whether draws have the right centre and spread.

``draws`` is ``(draws, examples, *points)`` and ``target`` is ``(examples, *points)``. ``weights``
and the boolean ``mask`` broadcast to the target. Points where the mask is false may hold NaN.
"""

import warnings

import torch
from torch import Tensor

from ..arrays import Array, as_tensor, check_whole
from ..draws import check_count, check_level, checked_draws, masked, point_weights
from ..methods import Prediction


def rmse(
    draws: Array, target: Array, *, weights: Array | None = None, mask: Array | None = None
) -> Tensor:
    """The root-mean-square error of the draws' mean.

    Example:
        >>> rmse(torch.tensor([[0.0], [2.0]]), torch.tensor([4.0]))
        tensor(3.)
    """
    errors, shares = weighted_errors(draws, target, weights, mask)
    return (shares * errors.mean(0).double().square()).sum().sqrt().to(errors.dtype)


def coverage(
    draws: Array,
    target: Array,
    level: float = 0.95,
    *,
    weights: Array | None = None,
    mask: Array | None = None,
) -> Tensor:
    """The share of points inside their central interval. Calibrated draws give ``level``.

    Example:
        >>> coverage(torch.linspace(0, 1, 99)[:, None].expand(-1, 2), torch.tensor([0.5, 2.0]))
        tensor(0.5000)
    """
    errors, shares = weighted_errors(draws, target, weights, mask)
    warn_if_few(len(errors), level)
    return covered_share(Prediction.from_draws(errors), shares, level)


def interval_width(
    draws: Array, level: float = 0.95, *, weights: Array | None = None, mask: Array | None = None
) -> Tensor:
    """The mean width of the points' central intervals.

    Example:
        >>> interval_width(torch.arange(1.0, 100)[:, None], 0.9)
        tensor(90.)
    """
    draws = as_tensor(draws, "draws")
    check_count(draws, "draws")
    errors, shares = weighted_errors(draws, draws[0], weights, mask)
    lower, upper = Prediction.from_draws(errors).interval(level)
    return (shares * (upper - lower)).sum()


def curve_coverage(
    draws: Array,
    target: Array,
    level: float = 0.95,
    *,
    weights: Array | None = None,
    mask: Array | None = None,
) -> Tensor:
    """The share of examples that lie wholly inside a simultaneous band.

    The band is the mean plus or minus a multiple of each point's standard deviation, wide enough
    to hold ``level`` of the draws whole. Calibrated draws give ``level``. Draws that are right at
    each point but too smooth give less. Of the weights, only the zeros matter.

    Example:
        >>> draws = torch.randn(200, 2, 5)
        >>> curve_coverage(draws, torch.tensor([[0.0, 0, 0, 0, 0], [0, 0, 9, 0, 0]]))
        tensor(0.5000)
    """
    check_level(level)
    errors, shares = weighted_errors(draws, target, weights, mask)
    # The target joins the draws, so that the band favours neither.
    pooled = torch.cat([torch.zeros_like(errors[:1]), errors]).reshape(
        len(errors) + 1, len(shares), -1
    )
    kept = shares.reshape(len(shares), -1) > 0
    std, mean = torch.std_mean(pooled, 0)
    extremes = ((pooled - mean).abs() / std).where(kept & (std > 0), 0).amax(-1)
    inside = (extremes[1:] < extremes[0]).sum(0) < min(level * len(pooled), len(errors))
    return inside[kept.any(1)].to(errors.dtype).mean()


def rank_histogram(
    draws: Array,
    target: Array,
    bins: int = 10,
    *,
    weights: Array | None = None,
    mask: Array | None = None,
) -> Tensor:
    """The share of points whose target ranks in each bin of its draws, ``(bins,)``.

    It is flat for calibrated draws, U-shaped for too little spread and sloped for a bias. Ties are
    broken at random, the same way in every call.

    Example:
        >>> rank_histogram(torch.zeros(9, 1), torch.ones(1), bins=2)
        tensor([0., 1.])
    """
    check_whole(bins, "bins")
    errors, shares = weighted_errors(draws, target, weights, mask)
    jitter = torch.rand(shares.shape, generator=torch.Generator().manual_seed(0)).to(shares)
    ranks = (errors < 0).sum(0) + jitter * ((errors == 0).sum(0) + 1)
    index = (ranks * (bins / (len(errors) + 1))).long().clamp_max(bins - 1)
    return _binned(index, shares, bins)


def spread_and_error(
    draws: Array,
    target: Array,
    bins: int = 1,
    *,
    weights: Array | None = None,
    mask: Array | None = None,
) -> tuple[Tensor, Tensor]:
    """The root-mean-square spread and error of the mean, ``(bins,)`` each.

    The points are sorted by their spread into bins of equal weight. For calibrated draws the two
    agree in every bin: the spread includes the factor for a mean of finitely many draws. An empty
    bin gives NaN.

    Example:
        >>> spread_and_error(torch.tensor([[0.0], [2.0]]), torch.tensor([4.0]))
        (tensor([1.7321]), tensor([3.]))
    """
    check_whole(bins, "bins")
    errors, shares = weighted_errors(draws, target, weights, mask)
    std, bias = (values.double() for values in torch.std_mean(errors.flatten(1), 0))
    variance, order = (std.square() * (1 + 1 / len(errors))).sort()
    shares = shares.flatten()[order]
    index = ((shares.double().cumsum(0) - shares / 2) * bins).long().clamp_max(bins - 1)
    total = _binned(index, shares, bins)
    spread, error = (_binned(index, shares * v, bins) / total for v in (variance, bias[order] ** 2))
    return spread.sqrt().to(errors.dtype), error.sqrt().to(errors.dtype)


def weighted_errors(
    draws: Array, target: Array, weights: Array | None, mask: Array | None
) -> tuple[Tensor, Tensor]:
    """``draws - target``, zero where masked, and each point's share of the total weight."""
    draws, target, keep = checked_draws(draws, target, mask)
    if draws.is_complex() or target.is_complex():
        raise TypeError("Diagnostics need real values. Give the real and imaginary parts apart.")
    errors, mass = masked(draws.detach() - target, keep), point_weights(weights, target, keep)
    if not mass.sum() > 0:
        raise ValueError("No point is left to judge. Check the target, the mask and the weights.")
    return errors, (mass / mass.sum()).to(errors.dtype)


def covered_share(errors: Prediction, shares: Tensor, level: float) -> Tensor:
    """:func:`coverage`, from a summary of ``draws - target``."""
    lower, upper = errors.interval(level)
    return (shares * ((lower <= 0) & (upper >= 0))).sum()


def warn_if_few(count: int, level: float) -> None:
    """Warn if even the whole range of so many draws holds less than ``level``."""
    reach = (count - 1) / (count + 1)
    if reach < level - 1e-9 and level < 1:
        warnings.warn(
            f"The range of {count} calibrated draws covers only {reach:.0%}, so coverage will fall "
            f"short of {level:.0%}. Give more draws or a lower level.",
            stacklevel=3,
        )


def _binned(index: Tensor, values: Tensor, bins: int) -> Tensor:
    # A running float32 sum stalls after a few million terms.
    return torch.bincount(index.flatten(), values.flatten().double(), bins).to(values.dtype)
