"""Whether a solution meets its equation and its conditions."""

import math

import torch
from torch import Tensor

from ..pde import Problem
from ..pde.terms import Placed
from ..pde.units import rms

UNRESOLVED = 0.1  # the relative residual above which a solution says little


def relative_residual(
    problem: Problem,
    placed: list[Placed],
    values: list[Tensor],
    parameters: Tensor,
    scales: dict[str, float],
    share: float = 1.0,
) -> float:
    """The worst exact row's residual, over the size of the parts that should cancel in it.

    Args:
        problem: The problem.
        placed: Its terms at some points.
        values: Their reads.
        parameters: Its scalars.
        scales: The size of each field. A part counts as no less, since in ``u_xx = 0`` all vanish.
        share: Of the points, those with the least residuals, that count.
    """
    lengths, worst = problem.domain.lengths.tolist(), 0.0
    for each, reads in zip(placed, values, strict=True):
        if each.term.noise != 0:
            continue
        linear = each.linearised(reads, parameters)
        if not linear.residual.isfinite().all():
            return math.inf
        parts = [  # a value counts by the field's variation alone, or an offset would hide errors
            any(read.orders) * value.abs()
            + scales[read.field] / math.prod(map(pow, lengths, read.orders))
            for read, value in zip(each.term.reads, reads, strict=True)
        ]
        sizes = rms((linear.by_read.abs() * torch.stack(parts)).sum(1))
        kept = linear.residual.abs().sort(1).values[:, : math.ceil(share * len(each.points))]
        worst = max(worst, float((rms(kept) / sizes).nan_to_num(0).max()))
    return worst
