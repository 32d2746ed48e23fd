"""The points at which each patch enforces a problem's terms."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from ...pde.domain import Rule, Scatter
from ...pde.terms import Placed, Term
from .partition import Partition
from .polynomials import dense, gauss


def placed_terms(partition: Partition, fresh: bool = False) -> list[tuple[Placed, Scatter]]:
    """The terms that have points in the patches: Gauss points, or ``fresh`` quasi-random ones."""
    problem, lower, upper = partition.problem, partition.lower, partition.upper
    domain, axes, device = problem.domain, lower.shape[1], lower.device
    count, make = partition.degree + 1 + (axes < 3), _random if fresh else gauss
    side, found = make(axes - 1, count, device), []
    for term in problem.terms:
        if term.is_equation:
            parts = _inside(partition, make(axes, count - 2 * fresh, device), side, fresh)
        elif term.points is not None:
            term, parts = _observed(partition, term)
        elif any(read.across is not None for read in term.reads):
            continue  # the joins go around a periodic axis
        else:
            parts = [domain.scatter(face, lower, upper, side) for face in term.faces]
        if fresh:
            parts += [_spotted(partition, each) for each in partition.spots if each.term is term]
        merged = Scatter(*map(torch.cat, zip(*parts, strict=True)))
        if len(order := merged.owners.argsort(stable=True)):
            scatter = Scatter(*(each[order] for each in merged))
            normals = scatter.normals if term.faces else None
            found.append((Placed(term, domain.from_unit(scatter.points), normals), scatter))
    return found


def _inside(partition: Partition, rule: Rule, side: Rule, fresh: bool) -> list[Scatter]:
    """Points for the equation. A patch that the boundary cuts gets more, and some on the cut."""
    domain, lower, upper = partition.problem.domain, partition.lower, partition.upper
    cut, axes = partition.cut, lower.shape[1]

    if not cut.any():
        return [partition.filled(rule)]
    some = partition.filled(rule if fresh else dense(axes, 2 * partition.degree, lower.device), cut)
    kept = domain.contains(domain.from_unit(some.points))
    edge = domain.scatter(domain.whole[0], lower[cut], upper[cut], side)
    edge = edge._replace(
        owners=cut.nonzero()[edge.owners, 0], weights=edge.weights / partition.degree**2
    )
    return [partition.filled(rule, ~cut), Scatter(*(each[kept] for each in some)), edge]


def _observed(partition: Partition, term: Term) -> tuple[Term, list[Scatter]]:
    """The exact observations that fall in the patches' span of time, sorted by patch."""
    problem, (read,) = partition.problem, term.reads
    placed = problem.probe(term)
    values = -placed.residual(placed.points.new_zeros(1, len(placed.points)), placed.points[0, :0])
    points = problem.domain.to_unit(placed.points).to(partition.lower).clamp(0, 1)
    owners, order = partition.locate(points).sort(stable=True)
    now = _is_now(partition, points[order])
    owners, order = owners[now], order[now]
    own, points = values[0].to(points)[order], points[order]
    scatter = Scatter(points, owners, torch.ones_like(own), 0 * points)
    return replace(term, function=lambda s: s._read(read) - own), [scatter]


def _spotted(partition: Partition, spots: Placed) -> Scatter:
    """Those in the patches' span of time. Each counts like a hundredth of its patch."""
    spots = spots[_is_now(partition, partition.problem.domain.to_unit(spots.points))]
    points = partition.problem.domain.to_unit(spots.points)
    normals = 0 * points if spots.normals is None else spots.normals
    return Scatter(points, partition.locate(points), torch.full_like(points[:, 0], 0.01), normals)


def _is_now(partition: Partition, points: Tensor) -> Tensor:
    if (axis := partition.problem.time_axis) is None:
        return torch.ones_like(points[:, 0], dtype=torch.bool)
    times = points[:, axis]
    return (partition.lower[:, axis].min() <= times) & (times <= partition.upper[:, axis].max())


def _random(axes: int, count: int, device: torch.device) -> Rule:
    if not axes:
        return gauss(0, 1, device)
    points = SobolEngine(axes, scramble=True).draw(count**axes, dtype=torch.float64).to(device)
    return Rule(points, torch.full_like(points[:, 0], 1 / len(points)))
