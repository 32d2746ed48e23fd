"""Boxes that cover a domain, and the fields on them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...pde import Problem
from ...pde.box_tree import BoxTree
from ...pde.domain import Rule, Scatter
from ...pde.names import Derivative
from ...pde.terms import Placed
from .polynomials import Polynomials, gauss, polynomials

type Fields = Callable[[Tensor, Tensor], Tensor]  # unit-box points and their patches: (n, fields)
_THINNEST = 0.25  # a patch that is trimmed to the domain, over its untrimmed width
_POINTS = 8192  # at a time


@dataclass(frozen=True, eq=False)
class Partition:
    """Disjoint parts of the unit box, with each field's weights on each.

    Attributes:
        problem: Whose domain and fields they are.
        lower: ``(patches, axes)``.
        upper: The same.
        degree: Of the features.
        weights: ``(patches, fields, features)``, in the fields' units.
        spots: Narrow features of the problem, at which every solution is checked.
    """

    problem: Problem
    lower: Tensor
    upper: Tensor
    degree: int
    weights: Tensor
    spots: Sequence[Placed] = ()

    @classmethod
    def whole(cls, problem: Problem, degree: int, device: torch.device) -> "Partition":
        """One patch, on which the fields are zero."""
        lower = torch.zeros(1, len(problem.domain.axes), dtype=torch.float64, device=device)
        features = len(polynomials(lower.shape[1], degree, device))
        return cls(
            problem, lower, lower + 1, degree, lower.new_zeros(1, len(problem.fields), features)
        )

    def fitted(self, fields: Fields) -> "Partition":
        """These patches, with the weights that follow ``fields`` best."""
        rule = gauss(self.lower.shape[1], self.degree + 1, self.lower.device)
        points, owners = self.filled(rule)[:2]
        parts = zip(points.split(_POINTS), owners.split(_POINTS), strict=True)
        values = torch.cat([fields(*part) for part in parts]).unflatten(0, (len(self), -1))
        projector = rule.weights[:, None] * self.polynomials.values(rule.points)
        return replace(self, weights=values.mT @ projector)

    def filled(self, rule: Rule, which: Tensor | None = None) -> Scatter:
        """A rule's points in every patch, or in those that ``which`` marks."""
        patches = torch.arange(len(self), device=self.lower.device)
        patches = patches if which is None else patches[which]
        points = (
            self.lower[patches, None].lerp(self.upper[patches, None], rule.points).flatten(0, 1)
        )
        owners = patches.repeat_interleave(len(rule.points))
        return Scatter(points, owners, rule.weights.repeat(len(patches)), 0 * points)

    def quadrature(self) -> tuple[Tensor, Tensor, Tensor]:
        """Points of the unit box, their patches, and weights for a rough mean over the domain."""
        axes, domain = self.lower.shape[1], self.problem.domain
        rule = gauss(axes, self.degree // 2 + 2, self.lower.device)
        points, owners, weights, _ = self.filled(rule)
        weights = weights * self.widths.prod(1)[owners]
        kept = ~self.cut[owners]
        kept[~kept] = domain.contains(domain.from_unit(points[~kept]))
        return points[kept], owners[kept], weights[kept] / weights[kept].sum()

    def spreads(self) -> Tensor:
        """Each field's standard deviation over the domain."""
        points, owners, weights = self.quadrature()
        values = self.values(points, owners)
        return (weights @ (values - weights @ values).square()).sqrt().nan_to_num(0, 0)

    def peaks(self, axis: int) -> Tensor:
        """``(patches, fields)``: the largest size in any patch that starts before this one ends."""
        starts, order = self.lower[:, axis].sort()
        last = torch.searchsorted(starts, self.upper[:, axis].contiguous()) - 1
        return self.weights.norm(dim=2)[order].cummax(0).values[last]

    def __len__(self) -> int:
        return len(self.lower)

    def __getitem__(self, which: Tensor) -> "Partition":
        return replace(
            self, lower=self.lower[which], upper=self.upper[which], weights=self.weights[which]
        )

    def __add__(self, other: "Partition") -> "Partition":
        lower, upper = torch.cat([self.lower, other.lower]), torch.cat([self.upper, other.upper])
        weights = torch.cat([self.weights, other.weights])
        return replace(self, lower=lower, upper=upper, weights=weights)

    @property
    def polynomials(self) -> Polynomials:
        """The features of each patch."""
        return polynomials(self.lower.shape[1], self.degree, self.lower.device)

    @cached_property
    def widths(self) -> Tensor:
        """``(patches, axes)``, in the unit box."""
        return self.upper - self.lower

    @cached_property
    def cut(self) -> Tensor:
        """Whether the boundary passes through each patch."""
        return self.problem.domain.cuts(self.lower, self.upper)

    @cached_property
    def tree(self) -> BoxTree:
        """For finding patches by place."""
        return BoxTree(self.lower, self.upper)

    def locate(self, points: Tensor) -> Tensor:
        """The patch of each point of the unit box: the last that holds it, or else the nearest."""
        asked, found = self.tree.touching(points, points)
        owners = found.new_full((len(points),), -1).scatter_reduce(0, asked, found, "amax")
        for lost in (owners < 0).nonzero()[:, 0].split(256):
            near = points[lost, None]
            owners[lost] = (near - near.clamp(self.lower, self.upper)).norm(dim=2).argmin(1)
        return owners

    def features(self, reads: Sequence[Derivative], points: Tensor, owners: Tensor) -> list[Tensor]:
        """For each read, ``(n, features)``, with derivatives across the whole of each patch."""
        local = (points - self.lower[owners]) / self.widths[owners]
        return self.polynomials.features(local, [read.orders for read in reads])

    def stretches(self, reads: Sequence[Derivative]) -> Tensor:
        """``(reads, patches)``: the factors that put :meth:`features` in the user's units."""
        lengths = self.widths * self.problem.domain.lengths.to(self.widths)
        return (lengths ** -lengths.new_tensor([read.orders for read in reads])[:, None]).prod(2)

    def read(self, reads: Sequence[Derivative], points: Tensor, owners: Tensor) -> Tensor:
        """``(reads, n)``, in the user's units."""
        parts = []
        for own, at in zip(points.split(_POINTS), owners.split(_POINTS), strict=True):
            weights = dict(zip(self.problem.fields, self.weights[at].unbind(1), strict=True))
            pairs = zip(reads, self.features(reads, own, at), strict=True)
            parts.append(torch.stack([torch.linalg.vecdot(f, weights[r.field]) for r, f in pairs]))
        return torch.cat(parts, 1) * self.stretches(reads)[:, owners]

    def values(self, points: Tensor, owners: Tensor | None = None) -> Tensor:
        """All the fields, ``(n, fields)``."""
        reads = [self.problem.names.derivative(field) for field in self.problem.fields]
        return self.read(reads, points, self.locate(points) if owners is None else owners).T

    def with_degree(self, degree: int) -> "Partition":
        """The same patches with more or fewer features."""
        extra = len(polynomials(self.lower.shape[1], degree, self.lower.device))
        return replace(
            self, degree=degree, weights=pad(self.weights, (0, extra - self.weights.shape[2]))
        )

    def halved(self, along: Tensor, fields: Fields | None = None) -> "Partition":
        """Each patch cut in two along the axes that its row marks, with these or new ``fields``."""
        marked = along.any(1)
        parents = marked.nonzero()[:, 0]
        lower, upper = self.lower[parents], self.upper[parents]
        for axis in range(along.shape[1]):
            cut = along[parents, axis]
            later_lower, later_upper = lower[cut], upper[cut]
            later_lower[:, axis] = upper[cut, axis] = (lower[cut, axis] + upper[cut, axis]) / 2
            lower, upper = torch.cat([lower, later_lower]), torch.cat([upper, later_upper])
            parents = torch.cat([parents, parents[cut]])
        first, last = self.problem.domain.trimmed(lower, upper)
        kept, spare = (first < last).all(1), (_THINNEST * (upper - lower) - (last - first)).relu()
        lower, upper = (first - spare).maximum(lower)[kept], (last + spare).minimum(upper)[kept]
        parents = parents[kept]
        fields = fields or (lambda points, owners: self.values(points, parents[owners]))
        return self[~marked] + replace(self, lower=lower, upper=upper).fitted(fields)

    @property
    def size(self) -> int:
        """The number of weights."""
        return math.prod(self.weights.shape)
