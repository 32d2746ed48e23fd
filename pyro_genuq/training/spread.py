"""Calibrating a trained method's spread on held-out examples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..arrays import joined
from ..methods import Method, Prediction, Predictor
from ..scores import crps
from .plan import HeldOut

_LEVEL = 0.9
_LIMITS = 0.25, 32.0  # of the factor
_GAIN = 1.6
_POINTS = 256  # of an output, that are judged
_NEGLIGIBLE = 0.02  # of the mean interval's width


class Judge:
    """Draws for held-out examples less their targets, at some points and in comparable units."""

    def __init__(self, checks: HeldOut, scale: Tensor, seed: int) -> None:
        self.x, self.holders, self.seed = checks.x, checks.holders, seed
        y = checks.y.to(scale.device)
        scale = scale.expand(y.shape[1:]).flatten()
        order = torch.randperm(len(scale), generator=torch.Generator().manual_seed(seed))
        self.points = order[(scale > 0).cpu()[order]][:_POINTS]
        self.y, self.scale = self.at_points(y).to(scale), scale[self.points]

    def at_points(self, outputs: Tensor) -> Tensor:
        """``(examples, *points)`` at the judged points."""
        return outputs.reshape(len(outputs), -1)[:, self.points]

    def errors(self, method: Predictor, rows: Tensor, count: int) -> Tensor:
        """``(count, rows, points)``, NaN where the target is. Each call has the same noise."""
        with method.sampling(self.seed):
            blocks = method.blocks(self.x[rows], count)
            kept = (b.reshape(*b.shape[:2], -1)[..., self.points] for b in blocks)
            return ((joined(kept, len(self.x[rows]), dim=1) - self.y[rows]) / self.scale).float()


@dataclass(frozen=True)
class _Verdict:
    """How members' draws meet the examples that they held out, each member's in turn."""

    rows: Tensor
    summary: Prediction  # of the errors
    score: Tensor  # each example's CRPS
    needed: Tensor  # at each point, the stretch that makes the interval hold the target; or NaN

    @classmethod
    def of(cls, members: Sequence[Method], judge: Judge, factor: float) -> "_Verdict":
        parts, count = [], max(64, min(256, 2048 // len(judge.points)))
        for member, rows in zip(members, judge.holders, strict=True):
            member.set_spread(factor)
            if rows.any():
                parts.append(judge.errors(member, rows, count))
        errors = torch.cat(parts, 1)
        seen, errors = ~errors[0].isnan(), errors.nan_to_num()
        summary = Prediction.from_draws(errors)
        (lower, upper), middle = summary.interval(_LEVEL), summary.quantile(0.5)
        # Where the process has no noise, any draw misses by a hair. Widening is no cure for that.
        miss = (middle.abs() - _NEGLIGIBLE * (upper - lower)[seen].mean()).clamp_min(0)
        reach = (middle - lower).where(middle > 0, upper - middle)
        needed = (miss / reach.clamp_min(1e-30)).where(seen, math.nan)
        score = crps(errors, torch.zeros_like(middle)).mean(1)
        return cls(judge.holders.nonzero()[:, 1], summary, score, needed)

    def stretch(self) -> float:
        """What brings the coverage to its level, allowing for how few the examples are."""
        level = min(1.0, _LEVEL * (1 + 1 / int((~self.needed.isnan()).sum())))
        return max(1e-3, float(self.needed.flatten().nanquantile(level)))

    def is_calibrated(self) -> bool:
        """Whether the coverage is within a standard error of its level."""
        gaps = ((self.needed <= 1).float() - _LEVEL).where(~self.needed.isnan(), 0).sum(1)
        return bool(gaps.sum().abs() <= gaps.square().sum().sqrt())


def calibrate(members: Sequence[Method], checks: HeldOut, seed: int) -> float:
    """Scale the members' noise by one factor, and return it.

    The factor brings held-out 90% intervals to their level, as far as the held-out CRPS allows.
    """
    scale = members[0].outputs.scale
    if not all(member.can_widen for member in members) or not scale.any():
        return 1.0
    judge = Judge(checks, scale, seed)
    if (~judge.y.isnan()).any(1).sum() < 2:
        return 1.0
    factor = 1.0
    try:
        alone, verdict = _alone(members, judge)
        factor = alone * _left_to_cover(verdict, len(members))
    finally:
        for member in members:
            member.set_spread(factor)
    return factor


def _alone(members: Sequence[Method], judge: Judge) -> tuple[float, _Verdict]:
    """The factor that each member needs on its own, and how the members then do."""
    factor = 1.0
    trained = verdict = _Verdict.of(members, judge, factor)
    if trained.is_calibrated():
        return factor, trained
    for _ in range(4):  # a network's spread is only roughly proportional to its noise
        wanted = min(max(factor * verdict.stretch(), _LIMITS[0]), _LIMITS[1])
        if abs(math.log(wanted / factor)) < 0.03:
            break
        factor, verdict = wanted, _Verdict.of(members, judge, wanted)
    while not _is_borne_out(verdict.score - trained.score, factor):
        factor = math.sqrt(factor)
        if abs(math.log(factor)) < 0.05:
            return 1.0, trained
        verdict = _Verdict.of(members, judge, factor)
    return factor, verdict


def _is_borne_out(change: Tensor, factor: float) -> bool:
    """Widening must not clearly worsen the score, and narrowing must clearly improve it."""
    error = change.std() / len(change) ** 0.5
    return bool(change.mean() <= (2 * error if factor > 1 else -2 * error))


def _left_to_cover(verdict: _Verdict, members: int) -> float:
    """The share of a lone member's spread that it needs in a mixture.

    A share ``own`` of a member's squared error is not common to the others. Mixing averages that
    away, and adds as much again to the spread. That would make a gain of 2, but members do not
    always disagree where they err.
    """
    order = verdict.rows.argsort(stable=True)
    pairs = verdict.rows[order].diff() == 0
    first, second = order[:-1][pairs], order[1:][pairs]
    mean, variance = verdict.summary.mean, verdict.summary.std**2
    squares = mean[first] ** 2 + mean[second] ** 2
    weights = 1 / (squares + variance[first] + variance[second]).clamp_min(1e-20)
    own = (weights * (mean[first] - mean[second]) ** 2).sum() / (weights * squares).sum()
    return math.sqrt(max(0.1, 1 - float(own.nan_to_num()) * _GAIN * (1 - 1 / members)))
