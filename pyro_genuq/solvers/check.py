"""Whether a solution meets its equation and its conditions."""

import math

import torch
from torch import Tensor

from ..pde import Problem
from ..pde.terms import Placed
from ..pde.units import rms

UNRESOLVED = 0.1  # the relative residual above which a solution says little
MISFIT = 3.0  # stated standard deviations that residuals may have, in the root mean square


def missed_data(excess: float) -> str:
    """The trouble with a solution that is far from its observations."""
    return (
        f"misses the observations by {excess:.2g} times their stated noise. Check the equation and "
        "the noise. For outliers, use QEP with likelihood='pointwise'"
    )


def without_outliers(each: Placed, residual: Tensor, problem: Problem) -> Tensor:
    """Each residual's size, as the third least among the seven nearest points.

    Outliers in data stand alone, and vanish. An unresolved front has neighbours, and stays.
    """
    if len(each.points) < 7:
        return residual
    unit = problem.domain.to_unit(each.points)
    nearest = [torch.cdist(part, unit).topk(7, largest=False).indices for part in unit.split(1024)]
    return residual.abs()[:, torch.cat(nearest)].kthvalue(3).values


def relative_residual(
    problem: Problem,
    placed: list[Placed],
    values: list[Tensor],
    parameters: Tensor,
    scales: dict[str, float],
    outliers: bool = False,
) -> float:
    """The worst exact row's residual, over the size of the parts that should cancel in it.

    Args:
        problem: The problem.
        placed: Its terms at some points.
        values: Their reads.
        parameters: Its scalars.
        scales: The size of each field. A part counts as no less, since in ``u_xx = 0`` all vanish.
        outliers: Leave out isolated large residuals.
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
        kept = without_outliers(each, linear.residual, problem) if outliers else linear.residual
        worst = max(worst, float((rms(kept) / sizes).nan_to_num(0).max()))
    return worst
