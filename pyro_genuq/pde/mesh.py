"""A domain given by a mesh."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from . import simplices
from .box_tree import BoxTree
from .domain import Domain, Rule, Scatter, irrational_shares
from .mesh_source import WHOLE, mesh_arrays

# A curved boundary bulges beyond its facets: by at most these shares of a cell and of the domain.
_BULGE, _MOST_BULGE = 0.15, 0.005
_NUDGE = 1e-7  # of a box, to tell on which side of its face a point belongs
_ROUNDING = 1e-12  # of the unit box
_OVERSAMPLING = 3  # scattered points do the work of fewer Gauss points
_PIECE = 1 / 16  # of a box, for finding the domain's extent in it


class Mesh(Domain):
    """The region that a mesh covers, holes and all, with axes ``x``, ``y`` and perhaps ``z``.

    The mesh gives the shape alone: its cells do not limit the solver's resolution. Its boundary
    names serve for ``on=``.

    Args:
        source: A scikit-fem mesh of triangles, quadrilaterals, tetrahedra or hexahedra, or the path
            of a gmsh file, whose physical groups name the boundaries.

    Attributes:
        nodes: ``(n, axes)``.
        cells: The nodes of each triangle or tetrahedron.

    Example:
        >>> import skfem
        >>> disc = skfem.MeshTri.init_circle(3).with_boundaries({"top": lambda x: x[1] > 0})
        >>> Mesh(disc).faces
        ('top', 'whole boundary')
    """

    def __init__(self, source: Any | str | os.PathLike[str]) -> None:
        self.nodes, self.cells, facets, behind, self._named = mesh_arrays(source)
        super().__init__("xyz"[: self.nodes.shape[1]], self.nodes.amin(0), self.nodes.amax(0))
        self.faces, self.whole = tuple(self._named), (WHOLE,)
        self._normals = simplices.normals(self.nodes[facets], behind)
        unit = self.to_unit(self.nodes)
        self._cells, self._facets = unit[self.cells], unit[facets]
        self._facet_tree = BoxTree(self._facets.amin(1), self._facets.amax(1))
        self._cell_trees = {
            roughly: BoxTree(self._cells.amin(1) - margin, self._cells.amax(1) + margin)
            for roughly, margin in ((False, _ROUNDING), (True, self._bulges()))
        }
        # Barycentric coordinates are these matrices times (1, point - first corner).
        edges = self._cells - self._cells[:, :1]
        self._inverses = torch.cat([torch.ones_like(edges[..., :1]), edges], 2).mT.inverse()

    def __repr__(self) -> str:
        return f"Mesh({len(self.cells)} cells within {self._extent()})"

    def contains(self, points: Tensor, roughly: bool = False) -> Tensor:
        return self._holds(self.to_unit(points.detach().cpu().double()), roughly).to(points.device)

    def interior(self, count: int, crowding: float = 0.0) -> Tensor:
        # Points sifted from the box are spread more evenly than points drawn cell by cell.
        share, engine = self._volume(), SobolEngine(len(self.axes), scramble=True)
        tries = round(count * min(1.1 / share, 20)) + 16
        sifted = self.from_unit(engine.draw(tries, dtype=torch.float64))
        sifted = sifted[self.contains(sifted)][:count]
        drawn = simplices.spread(self._cells, engine.draw(count + 1, dtype=torch.float64))[0]
        points = torch.cat([sifted, self.from_unit(drawn)])[:count]
        if edge := int(crowding * min(count / 4, 4 * count ** (1 - 1 / len(self.axes)))):
            points[-edge:] = self._on(WHOLE, self._shares(edge))[0]
        return points

    def boundary(
        self, face: str, counts: Sequence[int], crowding: float = 0.0
    ) -> tuple[Tensor, Tensor]:
        size = float(simplices.measures(self._facets[self._named[face]]).sum())
        count = math.prod(counts) ** (1 / len(counts)) * max(size, 0.25)
        return self._on(face, self._shares(math.ceil(count)))

    def probes(self, face: str | None = None) -> tuple[Tensor, Tensor | None]:
        if face:
            return self._on(face, irrational_shares(7, len(self.axes) - 1))
        return self._inside(7), None

    def landmarks(self, count: int) -> Tensor:
        return self._inside(count ** len(self.axes))

    def is_enclosed(self, conditions: Mapping[str, int], needed: Sequence[float]) -> bool:
        given = torch.zeros(len(self._facets))
        for face, count in conditions.items():
            given[self._named[face]] += count
        return bool((2 * given[self._named[WHOLE]] >= max(needed)).all())

    def outline(self) -> list[list[float]]:
        sizes = simplices.measures(self._facets)
        moments = sizes[:, None] * (1 + self._facets.mean(1)).square()
        faces = [moments[self._named[face]].sum(0).tolist() for face in sorted(self.faces)]
        return [*torch.stack([self.lower, self.lengths], 1).tolist(), [self._volume()], *faces]

    def scatter(self, face: str, lower: Tensor, upper: Tensor, rule: Rule) -> Scatter:
        flat = len(self.axes) - 1
        density = _OVERSAMPLING * len(rule.points)
        pieces, owners, facets = self._pieces(
            face, lower.cpu(), upper.cpu(), density ** (-1 / flat)
        )
        local = simplices.within(pieces, torch.rand(len(pieces), flat, dtype=torch.float64))
        kept = self._owned(local, facets)
        # Thinned in proportion to their size, but never to nothing.
        sizes = simplices.measures(pieces) * kept
        totals = sizes.new_zeros(len(lower)).index_add(0, owners, sizes)
        shares = sizes * density * (totals.clamp(0.25, 6) / totals).nan_to_num(0, 0)[owners]
        kept &= shares.cumsum(0).floor().diff(prepend=shares.new_zeros(1)) > 0
        owners, weights = owners[kept].to(lower.device), shares[kept].clamp_min(1) / density
        points = lower[owners].lerp(upper[owners], local[kept].to(lower))
        return Scatter(points, owners, weights.to(lower), self._normals[facets[kept]].to(lower))

    def cuts(self, lower: Tensor, upper: Tensor) -> Tensor:
        pieces, owners, _ = self._pieces(WHOLE, lower.cpu(), upper.cpu(), _PIECE)
        through = ((pieces.amax(1) > _NUDGE) & (pieces.amin(1) < 1 - _NUDGE)).all(1)
        return owners[through].bincount(minlength=len(lower)).bool().to(lower.device)

    def trimmed(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        # The domain's extremes in a box lie on the boundary, or at corners of the box.
        low, high = lower.cpu(), upper.cpu()
        pieces, owners, facets = self._pieces(WHOLE, low, high, _PIECE)
        corners = torch.cartesian_prod(*[low.new_tensor([0, 1])] * len(self.axes))
        nudge = (10 * _ROUNDING / (high - low)).clamp(_NUDGE, 0.5)[:, None]
        nudged = low[:, None].lerp(high[:, None], corners.clamp(nudge, 1 - nudge))
        inside = self._holds(nudged.flatten(0, 1)).view(len(low), len(corners), 1)
        first, last = corners.where(inside, 2).amin(1), corners.where(inside, -1).amax(1)
        tips = ((pieces > nudge[owners]) & (pieces < 1 - nudge[owners])).all(2).any(1)
        found = tips | self._owned(pieces.mean(1), facets)
        found = owners[found].bincount(minlength=len(low)).bool() | inside.any(1)[:, 0]
        at = owners[:, None].expand(-1, len(self.axes))
        first = first.scatter_reduce(0, at, pieces.amin(1), "amin").clamp(0, 1)
        last = last.scatter_reduce(0, at, pieces.amax(1), "amax").clamp(0, 1)
        first, last = first.where(found[:, None], 1), last.where(found[:, None], 0)
        return lower.lerp(upper, first.to(lower)), lower.lerp(upper, last.to(lower))

    def _holds(self, unit: Tensor, roughly: bool = False) -> Tensor:
        asked, cells = self._cell_trees[roughly].touching(unit, unit)
        inside = torch.zeros(len(unit), dtype=torch.bool)
        for rows, own in zip(asked.split(2**18), cells.split(2**18), strict=True):
            inverses, gaps = self._inverses[own], unit[rows] - self._cells[own, 0]
            coordinates = inverses[..., 0] + (inverses[..., 1:] * gaps[:, None]).sum(2)
            slack = roughly * (_MOST_BULGE * inverses[..., 1:].norm(dim=2)).clamp_max(_BULGE)
            inside[rows[(coordinates >= -_ROUNDING - slack).all(1)]] = True
        return inside

    def _pieces(
        self, face: str, lower: Tensor, upper: Tensor, size: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Small pieces of a face, each in its box's coordinates, with that box and its facet."""
        margin = _NUDGE * (upper - lower)
        boxes, facets = self._facet_tree.touching(lower - margin, upper + margin)
        named = torch.isin(facets, self._named[face])
        boxes, facets = boxes[named], facets[named]
        local = (self._facets[facets] - lower[boxes, None]) / (upper - lower)[boxes, None]
        pieces, parents = simplices.clipped(local, size)
        # Neighbours stay together, so that thinning leaves no gaps.
        order = pieces.mean(1).sum(1).argsort()
        order = order[boxes[parents[order]].argsort(stable=True)]
        return pieces[order], boxes[parents[order]], facets[parents[order]]

    def _owned(self, local: Tensor, facets: Tensor) -> Tensor:
        """Whether the domain just behind each point of a facet is in the point's box."""
        behind = local - _NUDGE * self._normals[facets]
        return ((behind >= 0) & (behind < 1)).all(1)

    def _on(self, face: str, shares: Tensor) -> tuple[Tensor, Tensor]:
        facets = self._named[face]
        points, chosen = simplices.spread(self._facets[facets], shares)
        return self.from_unit(points), self._normals[facets[chosen]]

    def _inside(self, count: int) -> Tensor:
        shares = irrational_shares(count, len(self.axes))
        return self.from_unit(simplices.spread(self._cells, shares)[0])

    def _shares(self, count: int) -> Tensor:
        return SobolEngine(len(self.axes) - 1, scramble=True).draw(count, dtype=torch.float64)

    def _volume(self) -> float:
        return float(simplices.measures(self._cells).sum())

    def _bulges(self) -> Tensor:
        sizes = (self._cells.amax(1) - self._cells.amin(1)).amax(1, keepdim=True)
        return (_BULGE * sizes).clamp_max(_MOST_BULGE)
