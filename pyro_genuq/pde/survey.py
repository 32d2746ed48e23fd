"""Narrow features in a problem's own formulas, which a solver's few points could all miss."""

import math
from itertools import combinations_with_replacement

import torch
from torch import Tensor

from .problem import Problem
from .terms import Placed, Term
from .units import Units

_POINTS = {1: 2**15, 2: 2**17}  # by the dimension of the set that is scanned
_CELL = 64  # points
_STANDS_OUT = 300  # a cell's roughness, over the median cell's
_ROUNDING = 1e-6  # which allows for formulas in float32
_MOST = 128  # cells, for each term and face


def narrow_spots(problem: Problem, units: Units, device: torch.device) -> list[Placed]:
    """Points where a source, a coefficient or a condition changes far faster than elsewhere.

    The fields are held at one state, so a scan of many points needs no solution and costs little.
    """
    domain, found = problem.domain, []
    for term in problem.terms:
        flat = len(domain.axes) - bool(term.faces)
        if term.points is not None or not flat or any(d.across is not None for d in term.reads):
            continue
        count = _POINTS[min(flat, 2)] // (4 if term.faces else 1)
        sets: list[tuple[Tensor, Tensor | None]]
        sets = [domain.boundary(face, [count] * len(domain.axes)) for face in term.faces]
        for points, normals in sets or [(domain.interior(count), None)]:
            each = Placed(term, points.to(device), None if normals is None else normals.to(device))
            parameters = problem.priors.values(problem.priors.centre.to(each.points))
            values = each.residual(_state(term, units, each.points), parameters).detach()
            if len(at := _rough(domain.to_unit(each.points), values.nan_to_num(0, 0, 0))):
                found.append(each[at])
    return found


def _state(term: Term, units: Units, points: Tensor) -> Tensor:
    """Reads of a usual size, the same at every point. They differ, so that no terms cancel."""
    sizes = [
        units.offsets[read.field] * (not any(read.orders))
        + math.copysign(units.scales[read.field], units.offsets[read.field])
        * math.prod(map(pow, units.wavenumbers[read.field], read.orders))
        / (index + 2)
        for index, read in enumerate(term.reads)
    ]
    return points.new_tensor(sizes)[:, None].expand(-1, len(points))


def _rough(points: Tensor, values: Tensor) -> Tensor:
    """In each small cell that a quadratic fits badly, the extremes of the values and the gaps."""
    varied = (values != values[:, :1]).any(1)
    if not varied.any() or len(points) < 8 * _CELL:
        return torch.arange(0, device=points.device)
    cells, values = _cells(points), values[varied]
    local = points[cells] - points[cells].mean(1, keepdim=True)
    terms = [torch.ones_like(local[..., 0]), *(local / local.abs().amax((1, 2), True)).unbind(2)]
    design = torch.stack([a * b for a, b in combinations_with_replacement(terms, 2)], 2)
    span, own = torch.linalg.qr(design).Q, values.T[cells]
    gaps = own - span @ (span.mT @ own)
    misses = gaps.abs().amax(1)
    usual = _STANDS_OUT * misses.median(0).values + _ROUNDING * values.abs().mean(1)
    scores, rows = (misses / usual).max(1)
    worst = scores.topk(min(_MOST, int((scores > 1).sum()))).indices
    both = torch.stack([gaps[worst, :, rows[worst]], own[worst, :, rows[worst]]], 2)
    return cells[worst].gather(1, torch.cat([both.argmax(1), both.argmin(1)], 1)).unique()


def _cells(points: Tensor) -> Tensor:
    """Indices of neighbouring points, a cell in each row, by cuts across the widest axis."""
    depth = int(math.log2(len(points) // _CELL))
    cells = torch.arange(len(points) >> depth << depth, device=points.device)[None]
    coarse = points.float()
    for parts in [4] * (depth // 2) + [2] * (depth % 2):
        own = coarse[cells]
        widest = (own.amax(1) - own.amin(1)).argmax(1)
        keys = own[torch.arange(len(cells), device=points.device), :, widest]
        cells = cells.gather(1, keys.argsort(1)).view(parts * len(cells), -1)
    return cells
