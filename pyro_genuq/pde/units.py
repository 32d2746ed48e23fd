"""The sizes of a problem's fields and residuals, so that solvers work alike in any units."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .collocation import Collocation
from .problem import Problem
from .terms import Linear, Placed, Term

_CONDITIONS = 0.3  # their noise over the equation's
_WAVENUMBER = 2 * math.pi  # of a field about which nothing is known yet, in the unit box


@dataclass(frozen=True)
class Units:
    """Each field's typical value and variation, and each term's slopes in such a state."""

    offsets: dict[str, float]
    scales: dict[str, float]
    wavenumbers: dict[str, list[float]]
    linear: list[Linear]


def gains(term: Term, linear: Linear, wavenumbers: dict[str, list[float]]) -> dict[str, Tensor]:
    """How much each row of a term changes under a unit wave in each field, in the user's units."""
    found = {field: linear.residual.new_zeros(term.rows) for field in wavenumbers}
    for read, slope in zip(term.reads, rms(linear.by_read).T, strict=True):
        growth = math.prod(k**n for k, n in zip(wavenumbers[read.field], read.orders, strict=True))
        found[read.field] = found[read.field].hypot(slope * growth)
    return found


def row_units(
    term: Term,
    linear: Linear,
    wavenumbers: dict[str, list[float]],
    scales: dict[str, float],
    stated: bool = True,
) -> Tensor:
    """The scale of each row's noise: the stated one, or else the residual that such waves cause.

    In these units, residuals of all kinds read as relative errors in the fields.
    """
    if term.noise and stated:
        return linear.residual.new_full((term.rows,), term.noise)
    parts = [gain * scales[field] for field, gain in gains(term, linear, wavenumbers).items()]
    sizes = torch.stack(parts).norm(dim=0)
    return sizes.where(sizes > 0, 1) * (1 if term.is_equation or term.noise != 0 else _CONDITIONS)


def per_point(units: Sequence[Tensor], placed: Sequence[Placed]) -> list[Tensor]:
    """Each term's row units, repeated for its points and flattened."""
    pairs = zip(units, placed, strict=True)
    return [own.repeat_interleave(len(each.points)) for own, each in pairs]


def rms(values: Tensor) -> Tensor:
    """The root mean square along the last axis."""
    return values.square().mean(-1).sqrt()


def estimate_units(problem: Problem, device: torch.device, count: int = 256) -> Units:
    """Guess each field's size from the data or, failing that, by balancing the terms it is in.

    Sizes spread from field to field: one that is known sets the size of a term, which sets those of
    the other fields in it.
    """
    collocation = Collocation(problem).to(device)
    collocation.draw(count, [count // 4] * len(problem.domain.axes))
    placed, like = collocation.placed(), collocation.points
    parameters = problem.priors.values(problem.priors.centre.to(like))
    waves = dict.fromkeys(problem.fields, (_WAVENUMBER / problem.domain.lengths).tolist())
    offsets = {field: _offset(problem, field, placed, parameters) for field in problem.fields}
    scales: dict[str, float] = {}
    for field in problem.guess:
        if spread := float(problem.guessed(field, problem.domain.landmarks(7).to(like)).std()):
            scales[field] = spread
    while True:
        linear = [
            each.linearised(_typical(each, offsets, scales, waves), parameters) for each in placed
        ]
        missing = [field for field in problem.fields if field not in scales]
        if not missing:
            for field in problem.fields:
                if field not in problem.guess and _degenerates(
                    problem, field, placed[0], offsets, scales, waves
                ):
                    offsets[field] = scales[field]
            return Units(offsets, scales, waves, linear)
        found = {field: _balance(field, placed, linear, waves) for field in missing}
        scales |= {field: size for field, size in found.items() if size} or {
            missing[0]: abs(offsets[missing[0]]) or 1.0
        }


def _offset(problem: Problem, field: str, placed: list[Placed], parameters: Tensor) -> float:
    """The constant that best meets the conditions and data on the field's values alone."""
    if field in problem.guess:
        return float(problem.guessed(field, problem.domain.landmarks(7).to(parameters)).mean())
    targets = []
    for each in placed:
        plain = [read.field == field and not any(read.orders) for read in each.term.reads]
        if not each.term.is_equation:
            zero = each.linearised(parameters.new_zeros(len(plain), len(each.points)), parameters)
            slope = zero.by_read[:, plain].sum(1)
            alone = ~zero.by_read[:, [not is_plain for is_plain in plain]].any(1)
            targets.append((-zero.residual / slope)[alone])
    values = torch.cat([parameters.new_empty(0), *targets])
    values = values[values.isfinite()]
    return float(values.quantile(0.5)) if len(values) else 0.0


def _typical(
    each: Placed, offsets: dict[str, float], scales: dict[str, float], waves: dict[str, list[float]]
) -> Tensor:
    """Reads of the size known so far. A value stays on its offset's side of zero."""
    rows = []
    for read in each.term.reads:
        offset, noise = offsets[read.field], torch.rand_like(each.points[:, 0])
        size = scales.get(read.field, 0) * math.prod(map(pow, waves[read.field], read.orders))
        rows.append(
            size * (2 * noise - 1)
            if any(read.orders)
            else offset + math.copysign(size, offset) * noise
        )
    return torch.stack(rows)


def _degenerates(
    problem: Problem,
    field: str,
    each: Placed,
    offsets: dict[str, float],
    scales: dict[str, float],
    waves: dict[str, list[float]],
) -> bool:
    """Whether a coefficient of zero would wipe out the equation's leading derivatives."""
    if not each.term.is_equation or field in problem.solved or offsets[field]:
        return False
    values = _typical(each, offsets, scales | {field: 0}, waves)
    slopes = each.linearised(
        values, problem.priors.values(problem.priors.centre.to(values))
    ).by_read
    orders = [sum(read.orders) * (read.field in problem.solved) for read in each.term.reads]
    return not slopes[:, [order == max(orders) for order in orders]].any()


def _balance(
    field: str, placed: list[Placed], linear: list[Linear], waves: dict[str, list[float]]
) -> float:
    """The size at which a field would cancel the rest of a term, or 0 if there is nothing to."""
    observed, forced = [0.0], [0.0]
    for each, state in zip(placed, linear, strict=True):
        sizes = rms(state.residual.nan_to_num(0, 0, 0)) / gains(each.term, state, waves)[field]
        sizes = sizes[sizes.isfinite() & (sizes > 0)]
        if len(sizes):  # a row that the field barely enters would ask for far too much
            (forced if each.term.points is None else observed).append(float(sizes.min()))
    return max(observed) or max(forced)
