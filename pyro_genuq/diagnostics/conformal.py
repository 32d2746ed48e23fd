"""Intervals and bands with a finite-sample guarantee."""

import math

import torch
from torch import Tensor

from ..arrays import Array, as_pairs, example_hashes
from ..draws import check_level, with_gaps
from ..methods import Predictor

_FLOOR = 0.003  # of the training outputs' standard deviation


class Conformal:
    r"""Split conformal prediction around a trained method.

    Each calibration target is scored by :math:`|y - \text{mean}| / \text{std}`. If a new example is
    exchangeable with those ``n``, a set at ``level`` holds it with probability at least ``level``,
    and without ties at most ``level + 1 / (n + 1)``. That is an average over examples, however good
    or bad the method is. Examples in time order are rarely exchangeable.

    Args:
        method: A trained method. Do not train it further.
        x: Inputs that played no part in training, stopping or calibrating it.
        y: Their targets. NaN is left out, and must be missing at random.
        mask: Boolean, broadcastable to ``y``. Targets where it is false are left out too.
        num_samples: Draws per example.
        seed: Fixes the draws.

    Example:
        >>> import pyro_genuq as gq
        >>> x, y = torch.randn(1200, 3), 5 * torch.randn(1200, 4)
        >>> conformal = Conformal(gq.GenUQ(gq.nets.MLP(3, 4)), x[:600], y[:600], num_samples=50)
        >>> lower, upper = conformal.band(x[600:], 0.9)
        >>> bool(0.85 < ((lower <= y[600:]) & (y[600:] <= upper)).all(1).float().mean() < 0.95)
        True
    """

    def __init__(
        self,
        method: Predictor,
        x: Array,
        y: Array,
        *,
        mask: Array | None = None,
        num_samples: int = 256,
        seed: int | None = None,
    ) -> None:
        if not isinstance(method, Predictor):
            raise TypeError(f"Conformal takes a trained method, not a {type(method).__name__}.")
        x, y = as_pairs(x, y)
        hashes = example_hashes(x, y)
        for part in method.modules():
            if isinstance(part, Predictor):
                _check_unseen(part.known_examples.cpu(), hashes)
        y = y if mask is None else with_gaps(y, mask)
        self.method, self.num_samples, self.seed = method, num_samples, seed
        mean, scale = self._centre_and_scale(x, seed)
        method.check_target(mean.shape, y)
        self.scores = (y.to(mean.device).double() - mean).abs() / scale

    def interval(self, x: Array, level: float = 0.95) -> tuple[Tensor, Tensor]:
        """Lower and upper ends that hold each point of the output with probability ``level``.

        A point that was missing from too many calibration examples gets infinite ends.
        """
        return self._around(x, _bound(self.scores, level))

    def band(self, x: Array, level: float = 0.95, *, gaps: bool = False) -> tuple[Tensor, Tensor]:
        """Lower and upper ends that hold the whole output at once with probability ``level``.

        Only complete calibration examples can vouch for that. With ``gaps``, all serve, and the
        band holds the points that are observed, where outputs have gaps as those examples do.
        """
        scores = self.scores.reshape(len(self.scores), -1)
        if not gaps:
            complete = "complete " * bool(scores.isnan().any())
            return self._around(x, _bound(scores.amax(1), level, complete))
        worst = scores.nan_to_num(-1).amax(1)
        return self._around(x, _bound(worst.where(worst >= 0, math.nan), level))

    def _around(self, x: Array, bound: Tensor) -> tuple[Tensor, Tensor]:
        mean, scale = self._centre_and_scale(x, None if self.seed is None else self.seed + 1)
        self.method.check_target(mean.shape[:1] + self.scores.shape[1:], mean)
        reach = (bound * scale).to(mean)
        # One step outwards, so that rounding cannot lose a target that ties with the bound.
        return (mean - reach).nextafter(mean - math.inf), (mean + reach).nextafter(mean + math.inf)

    def _centre_and_scale(self, x: Array, seed: int | None) -> tuple[Tensor, Tensor]:
        p = self.method.predict(x, self.num_samples, seed=seed)
        # Without a floor, a point with no spread would set the width of a whole band.
        unit = self.method.output_scale().to(p.std.device, torch.float64)
        return p.mean, p.std.double() + _FLOOR * unit.where(unit > 0, 1)


def _bound(scores: Tensor, level: float, kind: str = "") -> Tensor:
    """The score of rank ``ceil(level * (n + 1))`` along the first axis. NaN does not count."""
    check_level(level)
    counts = (~scores.isnan()).sum(0)
    ranks = (level * (counts.double() + 1) - 1e-9).ceil().long()
    if (ranks > counts).all():
        raise ValueError(
            f"A guarantee at level {level} needs at least {math.ceil(level / (1 - level) - 1e-9)} "
            f"{kind}calibration examples, and there are {int(counts.max())}. Give more, or a lower "
            f"level{', or gaps=True' if kind else ''}."
        )
    ordered = scores.sort(0).values  # NaN sorts last
    bound = ordered.gather(0, (ranks - 1).clamp_max(len(scores) - 1)[None])[0]
    return bound.where(ranks <= counts, math.inf)


def _check_unseen(known: Tensor, hashes: Tensor) -> None:
    """Refuse examples that ``fit`` was given, beyond what repeats in the data account for."""
    seen = float(torch.isin(hashes, known).double().mean())
    counts = known.unique(return_counts=True)[1]
    repeats = float(counts[counts > 1].sum()) / max(1, len(known))
    if seen > repeats + 0.05 + 3 * (max(repeats, 1 / len(hashes)) / len(hashes)) ** 0.5:
        raise ValueError(
            f"{seen:.0%} of these examples were given to fit, which voids the guarantee. Set "
            "calibration examples aside before fitting, apart from any validation data."
        )
