"""Scoring rivals, and weighing them in a mixture, on held-out examples."""

from collections.abc import Sequence
from itertools import product

import torch
from torch import Tensor

from ..methods import Method
from ..methods.ridge import without_gaps
from ..training.spread import Judge

DRAWS = 32
_STEPS = 10  # a weight is a multiple of one over this


def held_out_errors(members: Sequence[Method], judge: Judge) -> Tensor:
    """``(draws, examples, points)``, each example's from the members that did not train on it."""
    errors = judge.y.new_zeros(DRAWS, *judge.y.shape, dtype=torch.float32)
    turn = judge.holders.cumsum(0) - 1  # among an example's holders
    wanted = torch.arange(DRAWS)[:, None] % judge.holders.sum(0)
    for member, rows, own in zip(members, judge.holders, turn, strict=True):
        if rows.any():
            mine = (wanted == own)[:, rows, None].to(errors.device)
            errors[:, rows] = judge.errors(member, rows, DRAWS).where(mine, errors[:, rows])
    return errors


def ridge_errors(residuals: Tensor, rows: Tensor, judge: Judge) -> Tensor:
    """The same for a ridge, from the held-out residuals of all examples."""
    residuals = judge.at_points(residuals)
    known = (~residuals.isnan().all(1)).nonzero()[:, 0].cpu()
    index = torch.randint(len(known), (DRAWS, len(rows)))
    index = (index + (known[index] == rows)) % len(known)  # an example's own would be perfect
    return ((without_gaps(residuals[known])[index] - residuals[rows]) / judge.scale).float()


def mixture(errors: Sequence[Tensor]) -> tuple[list[float], list[float]]:
    """Each rival's energy score, and the weights that give their mixture the lowest.

    Missing targets are NaN in ``errors``.
    """
    seen = ~errors[0][0].isnan()
    rivals = [
        values.nan_to_num() / seen.sum(1, keepdim=True).clamp_min(1) ** 0.5 for values in errors
    ]
    misses = torch.stack([values.norm(dim=2).mean() for values in rivals])
    spreads = torch.stack(
        [
            torch.stack([(a - b.roll(shift, 0)).norm(dim=2).mean() for shift in range(1, 9)]).mean()
            for a, b in product(rivals, rivals)
        ]
    ).reshape(len(rivals), -1)
    # The least share is too small a gain to tell from chance, and fattens the tails.
    options = product([0, *range(2, _STEPS + 1)], repeat=len(rivals))
    shares = [option for option in options if sum(option) == _STEPS]
    weights = torch.tensor(shares).to(misses) / _STEPS
    scores = weights @ misses - ((weights @ spreads) * weights).sum(1) / 2
    best = shares[int(scores.argmin())]
    return (misses - spreads.diagonal() / 2).tolist(), [share / _STEPS for share in best]
