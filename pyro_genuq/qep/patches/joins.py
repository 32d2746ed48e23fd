"""The residuals that make the fields continuous from patch to patch."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...pde import Box
from ...pde.domain import with_column
from .partition import Partition
from .polynomials import dense, gauss, polynomials, wavenumber

_FACES = 256  # at a time


@dataclass(frozen=True)
class Joins:
    """What each patch gives on its shared faces, row by row, sorted by patch, links first.

    A row is one polynomial's part in a field, or in a derivative across the face. It should equal
    the neighbour's row. Both are tied to one unknown, their link, so that each row has one patch.

    Attributes:
        matrix: ``(rows, fields * features)``.
        owners: Each row's patch.
        links: Each row's link, or -1 if the neighbour is fixed.
        targets: The fixed neighbours' values, and otherwise zero.
        neighbours: ``(2, faces)``, the patches on either side of each face.
    """

    matrix: Tensor
    owners: Tensor
    links: Tensor
    targets: Tensor
    neighbours: Tensor

    @classmethod
    def of(cls, free: Partition, fixed: Partition | None, scales: Tensor) -> "Joins":
        """Join the patches to each other and to ``fixed`` ones, in units of their own scales."""
        every, count = free + fixed if fixed else free, 0
        matrices, owners, links, targets, neighbours = [], [], [], [], []
        for axis in range(free.lower.shape[1]):
            pairs = _neighbours(every, axis)
            pairs = pairs[:, pairs[1] < len(free)]  # a fixed patch comes first along its axis
            neighbours.append(pairs[:, pairs[0] < len(free)])
            for own in pairs.split(_FACES, 1) if pairs.numel() else []:
                sides = _traces(every, own, axis, scales[own[1]])
                at = own[..., None].expand(sides.shape[:3])
                held = at[0] >= len(free)
                ids = count + torch.arange(held.numel(), device=held.device).view_as(held)
                known = sides[0] @ every.weights[own[0]].flatten(1)[..., None]
                matrices += [sides[0][~held], sides[1].flatten(0, 1)]
                owners += [at[0][~held], at[1].flatten()]
                links += [ids[~held], ids.where(~held, -1).flatten()]
                targets += [known[..., 0][~held] * 0, (known[..., 0] * held).flatten()]
                count += held.numel()
        none = free.weights.flatten(1)[:0]
        owner, link = (torch.cat([none[:, 0].long(), *parts]) for parts in (owners, links))
        order = (2 * owner + (link < 0)).argsort(stable=True)
        return cls(
            torch.cat([none, *matrices])[order],
            owner[order],
            link[order],
            torch.cat([none[:, 0], *targets])[order],
            torch.cat(neighbours, 1),
        )

    def residual(self, weights: Tensor) -> Tensor:
        """Each row's, with every link midway between its two sides."""
        own = torch.linalg.vecdot(self.matrix, weights.flatten(1)[self.owners])
        sums = own.new_zeros(len(own) + 1).index_add(0, self.links + 1, own)
        return own - (sums[self.links + 1] / 2).where(self.links >= 0, self.targets)


def _neighbours(partition: Partition, axis: int) -> Tensor:
    """The pairs of patches that share a face across the axis, the earlier one first."""
    lower, upper = partition.lower.clone(), partition.upper.clone()
    if axis in partition.problem.rings:
        upper[:, axis] %= 1
    lower[:, axis] = upper[:, axis]
    first, second = partition.tree.touching(lower, upper)
    overlaps = upper[first].minimum(partition.upper[second]) - lower[first].maximum(
        partition.lower[second]
    )
    overlaps[:, axis] = (partition.lower[second, axis] == upper[first, axis]).double()
    return torch.stack([first, second])[:, (overlaps > 0).all(1)]


def _traces(partition: Partition, pairs: Tensor, axis: int, scales: Tensor) -> Tensor:
    """The rows of both sides of some faces, ``(2, faces, rows, fields * features)``."""
    problem, degree, device = partition.problem, partition.degree, pairs.device
    flat, whole = partition.lower.shape[1] - 1, isinstance(problem.domain, Box)
    rule = gauss(flat, degree + 1, device) if whole else dense(flat, 8 * degree // 2**flat, device)
    lower, upper = partition.lower[pairs].amax(0), partition.upper[pairs].amin(0)
    points = lower[:, None].lerp(upper[:, None], with_column(rule.points, axis, 0))
    points = points.repeat(2, 1, 1, 1)
    points[0, ..., axis] = partition.upper[pairs[0], axis, None]
    points[1, ..., axis] = partition.lower[pairs[1], axis, None]
    weights = rule.weights.expand(pairs.shape[1], -1)
    if not whole:
        inside = problem.domain.contains(problem.domain.from_unit(points[0].flatten(0, 1)))
        weights = weights * inside.view_as(weights)
    roots = weights.sqrt()[..., None]
    # Both sides are polynomials on the face, so their parts in its own polynomials say it all.
    tests = roots * torch.linalg.qr(roots * polynomials(flat, degree, device).values(rule.points)).Q
    reads, owners = problem.continuous(axis), pairs[..., None].expand(points.shape[:3])
    features = partition.features(reads, points.flatten(0, 2), owners.flatten())
    widths = partition.widths[pairs, axis]
    waves = wavenumber(polynomials(flat, degree, device).degrees.double().norm(dim=1))
    shares = ((widths.amin(0) / widths)[..., None] / waves)[..., None]
    rows = points.new_zeros(*pairs.shape, len(reads), tests.shape[2], *partition.weights.shape[1:])
    for index, (read, own) in enumerate(zip(reads, features, strict=True)):
        field = problem.fields.index(read.field)
        factor = shares ** read.orders[axis] / scales[:, field, None, None]
        rows[:, :, index, :, field] = factor * (tests.mT @ own.view(*points.shape[:3], -1))
    return rows.flatten(4).flatten(2, 3)
