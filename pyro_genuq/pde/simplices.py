"""Segments, triangles and tetrahedra, as ``(n, corners, axes)`` tensors."""

import math

import torch
from torch import Tensor


def measures(simplices: Tensor) -> Tensor:
    """Their lengths, areas or volumes."""
    edges = simplices[:, 1:] - simplices[:, :1]
    if edges.shape[1] == edges.shape[2]:  # squaring would lose thin cells to rounding
        return edges.det().abs() / math.factorial(edges.shape[1])
    return (edges @ edges.mT).det().clamp_min(0).sqrt() / math.factorial(edges.shape[1])


def normals(facets: Tensor, behind: Tensor) -> Tensor:
    """The unit normals that point away from the points ``behind``."""
    edges = facets[:, 1:] - facets[:, :1]
    if edges.shape[1] == 1:
        found = torch.stack([edges[:, 0, 1], -edges[:, 0, 0]], 1)
    else:
        found = torch.linalg.cross(edges[:, 0], edges[:, 1])
    signs = ((facets[:, 0] - behind) * found).sum(1, keepdim=True).sign()
    return signs * found / found.norm(dim=1, keepdim=True)


def spread(simplices: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """Points that are uniform over the simplices if ``shares`` are in a cube, and where each is.

    ``shares`` has a column for each dimension of a simplex.
    """
    sizes = measures(simplices)
    ends = sizes.cumsum(0)
    along = shares[:, 0] * ends[-1]
    chosen = torch.searchsorted(ends, along.contiguous()).clamp_max(len(ends) - 1)
    left = ((ends[chosen] - along) / sizes[chosen]).clamp(0, 1)
    return within(simplices[chosen], torch.cat([left[:, None], shares[:, 1:]], 1)), chosen


def within(simplices: Tensor, shares: Tensor) -> Tensor:
    """One point of each simplex, uniform if its row of ``shares`` is."""
    edges = simplices.diff(dim=1)
    return simplices[:, 0] + (shares.sort(descending=True).values[..., None] * edges).sum(1)


def clipped(simplices: Tensor, size: float) -> tuple[Tensor, Tensor]:
    """Pieces up to ``size`` long that cover the simplices in the unit cube, and their parents."""
    parents, done = torch.arange(len(simplices), device=simplices.device), []
    pairs = torch.combinations(torch.arange(simplices.shape[1], device=simplices.device))
    while True:
        near = ((simplices.amax(1) >= -1e-6) & (simplices.amin(1) <= 1 + 1e-6)).all(1)
        longest, edge = simplices[:, pairs].diff(dim=2)[:, :, 0].norm(dim=2).max(1)
        done.append((simplices[near & (longest <= size)], parents[near & (longest <= size)]))
        if not (long := near & (longest > size)).any():
            return torch.cat([each[0] for each in done]), torch.cat([each[1] for each in done])
        halves, ends = simplices[long].repeat(2, 1, 1), pairs[edge[long]]
        rows = torch.arange(len(halves), device=halves.device)
        middles = halves[rows[:, None], ends.repeat(2, 1)].mean(1)
        halves[rows, ends.T.flatten()] = middles
        simplices, parents = halves, parents[long].repeat(2)
