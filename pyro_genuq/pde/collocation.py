"""The points at which a solver enforces each term."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..resizable import Resizable
from .problem import Problem
from .terms import Placed

_CROWDING = 0.7  # least squares with smooth functions is unstable at the faces without it


class Collocation(Resizable):
    """Points for the equation and for each condition, in the user's units."""

    points: Tensor
    normals: Tensor
    counts: Tensor  # for each term

    def __init__(self, problem: Problem) -> None:
        super().__init__()
        self.problem = problem
        for name in ("points", "normals", "counts"):
            self.register_buffer(name, torch.empty(0, dtype=torch.float64))

    def draw(self, interior: int | Tensor, per_face: Sequence[int]) -> None:
        """Choose new points. ``per_face`` has a count for the faces at the ends of each axis."""
        domain, parts, counts = self.problem.domain, [], []
        for term in self.problem.terms:
            own = []
            if term.is_equation:
                inside = (
                    interior
                    if isinstance(interior, Tensor)
                    else domain.interior(interior, _CROWDING)
                )
                own.append((inside.cpu(), torch.zeros_like(inside, device="cpu")))
            for face in term.faces:
                own.append(domain.boundary(face, per_face, _CROWDING))
            parts += own
            counts.append(sum(len(points) for points, _ in own))
        none = self.points.new_empty(0, len(domain.axes))
        points, normals = (torch.cat([none, *(part[i].to(none) for part in parts)]) for i in (0, 1))
        self.fill(points=points, normals=normals, counts=torch.tensor(counts))

    def placed(self) -> list[Placed]:
        """Every term of the problem at its points."""
        counts = self.counts.long().tolist()
        parts = zip(
            self.problem.terms, self.points.split(counts), self.normals.split(counts), strict=True
        )
        return [
            Placed(term, points, normals if term.faces else None)
            if term.points is None
            else Placed(term, term.points.to(points))
            for term, points, normals in parts
        ]
