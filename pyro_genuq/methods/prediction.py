"""Pointwise summaries of draws."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..arrays import joined, sort_last
from ..draws import check_level
from ..memory import check_room

_TAILS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.015)
LEVELS = (*_TAILS, *(step / 40 for step in range(1, 40)), *(1 - tail for tail in reversed(_TAILS)))
NUMBERS_KEPT = 2 + len(LEVELS)  # for each point
_BLOCK = 2**22  # elements sorted at a time


@dataclass(frozen=True)
class Prediction:
    """The predictive law of each point, in the user's units.

    Attributes:
        mean: ``(examples, *points)``.
        std: ``(examples, *points)``.
        epistemic: For an :class:`Ensemble`, the part of ``std ** 2`` that comes from its members'
            disagreement. Otherwise None.

    Example:
        >>> draws = torch.linspace(0, 1, 101)[:, None]
        >>> Prediction.from_draws(draws).interval(0.9)
        (tensor([0.0410]), tensor([0.9590]))
    """

    mean: Tensor
    std: Tensor
    quantiles: Tensor = field(repr=False)  # (len(LEVELS), examples, *points)
    epistemic: Tensor | None = field(default=None, repr=False)

    @property
    def aleatoric(self) -> Tensor | None:
        """The rest of ``std ** 2``: the variance that an ensemble's members each predict."""
        return None if self.epistemic is None else (self.std**2 - self.epistemic).clamp_min(0)

    @classmethod
    def from_draws(cls, draws: Tensor) -> "Prediction":
        """Summarise ``(draws, examples, *points)``."""
        count = len(draws)
        check_room(4 * count * draws.element_size(), draws.device, f"Sorting {count:,} draws")
        # A new draw falls below the k-th of n with probability k / (n + 1).
        ranks = (torch.tensor(LEVELS, dtype=torch.float64) * (count + 1) - 1).clamp(0, count - 1)
        below, above = ranks.floor().long(), ranks.ceil().long()
        share = (ranks - below).to(draws)
        parts = []
        for block in draws.reshape(count, -1).split(max(1, _BLOCK // count), dim=1):
            ordered = sort_last(block.T)
            middle = ordered[:, count // 2]
            centred = ordered - middle[:, None]
            offset = centred.mean(1)
            span = (ordered[:, -1] - ordered[:, 0]).clamp_min(torch.finfo(draws.dtype).tiny)
            unit = (centred - offset[:, None]) / span[:, None]  # squares of raw values may overflow
            std = span * (torch.linalg.vector_norm(unit, dim=1) / (count - 1) ** 0.5)
            quantiles = ordered[:, below].lerp(ordered[:, above], share)
            parts.append(torch.cat([torch.stack([middle + offset, std]), quantiles.T]))
        table = torch.cat(parts, 1).reshape(-1, *draws.shape[1:])
        return cls(table[0], table[1], table[2:])

    @classmethod
    def joined(cls, parts: Iterable["Prediction"], examples: int) -> "Prediction":
        """One prediction from those for a few examples at a time."""

        def rows(p: Prediction) -> Tensor:
            split = [] if p.epistemic is None else [p.epistemic[None]]
            return torch.cat([p.mean[None], p.std[None], p.quantiles, *split])

        table, end = joined(map(rows, parts), examples, dim=1), NUMBERS_KEPT
        epistemic = table[end].clone() if len(table) > end else None
        return cls(table[0].clone(), table[1].clone(), table[2:end], epistemic)

    def quantile(self, level: float) -> Tensor:
        """A quantile of each point: that of the draws at multiples of 0.025, else interpolated."""
        if not LEVELS[0] - 1e-12 <= level <= LEVELS[-1] + 1e-12:
            raise ValueError(
                f"Quantiles are kept from {LEVELS[0]} to {LEVELS[-1]}, not at {level}. "
                "For rarer events, count the draws of .sample()."
            )
        knots = torch.special.ndtri(torch.tensor((*LEVELS, level), dtype=torch.float64))
        upper = int(torch.searchsorted(knots[:-1], knots[-1]).clamp(1, len(LEVELS) - 1))
        share = (knots[-1] - knots[upper - 1]) / (knots[upper] - knots[upper - 1])
        return self.quantiles[upper - 1].lerp(self.quantiles[upper], float(share))

    def interval(self, level: float = 0.95) -> tuple[Tensor, Tensor]:
        """The lower and upper ends of each point's central interval of probability ``level``."""
        check_level(level)
        return self.quantile((1 - level) / 2), self.quantile((1 + level) / 2)
