"""ArviZ's posterior summaries, in torch.

ESS and R-hat follow Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021). They judge Markov
chains. Independent draws pass them however wrong they are, so do not apply them to ``.sample``.
"""

import math

import torch
from pyro.ops import stats
from torch import Tensor

from ..arrays import Array, as_tensor, check_finite
from ..draws import check_count, check_level


def hdi(draws: Array, level: float = 0.95) -> tuple[Tensor, Tensor]:
    """The ends of the narrowest interval that holds ``level`` of ``(draws, ...)``.

    Example:
        >>> hdi(torch.tensor([0.0, 1.0, 2.0, 9.0]), 0.5)
        (tensor(0.), tensor(2.))
    """
    check_level(level)
    draws = as_tensor(draws, "draws")
    check_count(draws, "draws")
    check_finite(draws, "draws")
    lower, upper = stats.hpdi(draws, level)
    return lower, upper


def rhat(chains: Array) -> Tensor:
    """The rank-normalised split R-hat of ``(chains, draws, ...)``. Mixed chains stay below 1.01.

    Example:
        >>> bool(rhat(torch.randn(2, 100) + torch.tensor([[0.0], [5.0]])) > 1.5)
        True
    """
    halves = _split(chains, least=2)
    ordered = halves.flatten(0, 1).sort(0).values
    median = ordered[len(ordered) // 2 - 1 : len(ordered) // 2 + 1].mean(0)
    bulk, tail = (stats.gelman_rubin(_normal_scores(v)) for v in (halves, (halves - median).abs()))
    return bulk.maximum(tail)


def ess(chains: Array) -> Tensor:
    """The bulk effective sample size of ``(chains, draws, ...)``.

    Example:
        >>> bool(ess(torch.randn(2, 500).cumsum(1)) < 50)
        True
    """
    # Pyro's own estimate weighs and truncates the lags differently, and needs draws² memory.
    scores = _normal_scores(_split(chains, least=1))
    length, total = scores.shape[1], scores.shape[:2].numel()
    overlap = 1 - torch.arange(length).to(scores).reshape(-1, *[1] * (scores.ndim - 2)) / length
    covariance = stats.autocovariance(scores, dim=1).mean(0) * overlap
    within, pooled = covariance[0] * length / (length - 1), covariance[0] + scores.mean(1).var(0)
    correlation = 1 - (within - covariance) / pooled
    correlation[0] = 1
    # Geyer's rule: add pairs of lags while they are positive, and force them to decrease.
    count = max(1, (length - 1) // 2)
    even, odd = correlation[: 2 * count : 2], correlation[1 : 2 * count : 2]
    taken = (even + odd)[:-1].gt(0).cumprod(0)
    last = even.gather(0, taken.sum(0, keepdim=True))[0].clamp_min(0)
    time = 2 * ((even + odd)[:-1].cummin(0).values * taken).sum(0) - 1 + last
    return (total / time.clamp_min(1 / math.log10(total))).where(pooled > 0, total)


def _split(chains: Array, least: int) -> Tensor:
    """The two halves of each chain, as chains in float64."""
    chains = as_tensor(chains, "chains")
    if chains.ndim < 2 or len(chains) < least or chains.shape[1] < 4:
        raise ValueError(
            f"Give (chains, draws, ...) with at least {least} chain(s) of 4 draws, not shape "
            f"{tuple(chains.shape)}. Pyro's get_samples(group_by_chain=True) has that layout."
        )
    check_finite(chains, "chains")
    half = chains.shape[1] // 2
    return torch.cat([chains[:, :half], chains[:, -half:]]).detach().double()


def _normal_scores(chains: Tensor) -> Tensor:
    """Each value's rank among all chains as a normal quantile. Ties share their mean rank."""
    values = chains.reshape(chains.shape[:2].numel(), -1).T.contiguous()
    ordered = values.sort().values
    below, through = (torch.searchsorted(ordered, values, side=side) for side in ("left", "right"))
    ranks = (below + through + 1).double() / 2
    return torch.special.ndtri((ranks - 3 / 8) / (values.shape[1] + 1 / 4)).T.reshape(chains.shape)
