"""Where a PDE holds."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from ..arrays import Array, as_examples

MOST_AXES = 4
_SLACK = 1e-6  # of a bound, for points that were rounded to float32


class Rule(NamedTuple):
    """Points of a unit cube, ``(n, axes)``, with weights that sum to one."""

    points: Tensor
    weights: Tensor


class Scatter(NamedTuple):
    """Points of the unit box, sorted by the smaller box that owns each."""

    points: Tensor
    owners: Tensor
    weights: Tensor
    normals: Tensor


class Domain(ABC):
    """A region with named faces. Its unit box is its bounding box, scaled to [0, 1]."""

    faces: tuple[str, ...]
    whole: tuple[str, ...]  # the faces that make up the boundary once

    def __init__(self, axes: Sequence[str], lower: Tensor, upper: Tensor) -> None:
        self.axes, self.lower, self.upper = tuple(axes), lower, upper
        self.lengths = upper - lower

    @abstractmethod
    def contains(self, points: Tensor, roughly: bool = False) -> Tensor:
        """Whether each point is in the domain or, ``roughly``, as near as users' points may be."""

    @abstractmethod
    def interior(self, count: int, crowding: float = 0.0) -> Tensor:
        """Quasi-random points. A ``crowding`` of 1 packs them near the faces of a box."""

    @abstractmethod
    def boundary(
        self, face: str, counts: Sequence[int], crowding: float = 0.0
    ) -> tuple[Tensor, Tensor]:
        """Points on a face, and the outward normals there.

        ``counts`` says how many a whole side of the bounding box would get, across each axis.
        """

    @abstractmethod
    def probes(self, face: str | None = None) -> tuple[Tensor, Tensor | None]:
        """Seven points, inside or with their normals on a face, the same in every release."""

    @abstractmethod
    def landmarks(self, count: int) -> Tensor:
        """Fixed points all over the domain, about ``count`` along each axis."""

    @abstractmethod
    def is_enclosed(self, conditions: Mapping[str, int], needed: Sequence[float]) -> bool:
        """Whether the faces' ``conditions`` give as many as ``needed`` along each axis."""

    @abstractmethod
    def outline(self) -> list[list[float]]:
        """A few numbers that tell this domain from another."""

    @abstractmethod
    def scatter(self, face: str, lower: Tensor, upper: Tensor, rule: Rule) -> Scatter:
        """Points on a face within each of some boxes, as dense as ``rule`` on one of its sides."""

    def cuts(self, lower: Tensor, upper: Tensor) -> Tensor:
        """Whether the boundary may pass through each of some parts of the unit box."""
        return torch.zeros_like(lower[:, 0], dtype=torch.bool)

    def trimmed(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        """The bounding boxes of the domain within those parts. An empty one has lower > upper."""
        return lower, upper

    def grid(self, *counts: int) -> Tensor:
        """Evenly spaced points in the domain, with one count for all axes or one for each."""
        points = self.lattice(*counts)
        return points[self.contains(points)]

    def lattice(self, *counts: int) -> Tensor:
        """:meth:`grid` over the whole bounding box, faces included."""
        if len(counts) not in (1, len(self.axes)):
            raise ValueError(f"Give one count, or one for each of {self.axes}, not {counts}.")
        counts = counts * (len(self.axes) // len(counts))
        lines = [torch.linspace(0, 1, count, dtype=torch.float64) for count in counts]
        return self.from_unit(torch.cartesian_prod(*lines).reshape(-1, len(self.axes)))

    def to_unit(self, points: Tensor) -> Tensor:
        """Points as shares of the bounding box."""
        return (points - self.lower.to(points)) / self.lengths.to(points)

    def from_unit(self, shares: Tensor) -> Tensor:
        """The inverse of :meth:`to_unit`."""
        return self.lower.to(shares).lerp(self.upper.to(shares), shares)

    def checked(self, points: Array, name: str = "points") -> Tensor:
        """``points`` as an ``(n, axes)`` tensor in float64, if they all lie in the domain."""
        tensor = as_examples(points, name).double()
        if tensor.ndim == 1 and len(self.axes) == 1:
            tensor = tensor[:, None]
        if tensor.shape[1:] != (len(self.axes),):
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)}. Give (n, {len(self.axes)}), with a "
                f"column for each of {self.axes}."
            )
        if (outside := ~self.contains(tensor.detach(), roughly=True)).any():
            raise ValueError(
                f"{int(outside.sum())} of the {name} lie outside the domain {self}, the first at "
                f"{tensor[outside][0].tolist()}. Check their units and the order of their columns."
            )
        return tensor

    def _extent(self) -> str:
        ends = zip(self.axes, self.lower.tolist(), self.upper.tolist(), strict=True)
        return ", ".join(f"{axis}=({a:.10g}, {b:.10g})" for axis, a, b in ends)


class Box(Domain):
    """A product of intervals. Time is an axis like any other.

    The faces are called ``"x_min"``, ``"x_max"`` and so on. Points are ``(n, axes)`` arrays, with
    the axes in the order given here.

    Example:
        >>> Box(x=(-1, 1), t=(0, 1)).faces
        ('x_min', 'x_max', 't_min', 't_max')
    """

    def __init__(self, **intervals: tuple[float, float]) -> None:
        if not 1 <= len(intervals) <= MOST_AXES:
            raise ValueError(
                f"A Box has 1 to {MOST_AXES} axes, as in Box(x=(0, 1), t=(0, 2)), not "
                f"{len(intervals)}."
            )
        bounds = [_interval(name, ends) for name, ends in intervals.items()]
        super().__init__(tuple(intervals), *torch.tensor(bounds, dtype=torch.float64).T)
        self.faces = tuple(f"{axis}_{end}" for axis in self.axes for end in ("min", "max"))
        self.whole = self.faces

    def __repr__(self) -> str:
        return f"Box({self._extent()})"

    def contains(self, points: Tensor, roughly: bool = False) -> Tensor:
        slack = _SLACK * (torch.maximum(self.lower.abs(), self.upper.abs()) / self.lengths)
        reach = 0.5 + roughly * slack.clamp_max(1e-3).to(points)
        return ((self.to_unit(points) - 0.5).abs() <= reach).all(1)

    def interior(self, count: int, crowding: float = 0.0) -> Tensor:
        even = SobolEngine(len(self.axes), scramble=True).draw(count, dtype=torch.float64)
        return self.from_unit(even.lerp((1 - torch.cos(torch.pi * even)) / 2, crowding))

    def boundary(
        self, face: str, counts: Sequence[int], crowding: float = 0.0
    ) -> tuple[Tensor, Tensor]:
        count = counts[self.faces.index(face) // 2] if len(self.axes) > 1 else 1
        return self._onto(face, self.interior(count, crowding))

    def probes(self, face: str | None = None) -> tuple[Tensor, Tensor | None]:
        points = self.from_unit(irrational_shares(7, len(self.axes)))
        return self._onto(face, points) if face else (points, None)

    def landmarks(self, count: int) -> Tensor:
        return self.lattice(count)

    def is_enclosed(self, conditions: Mapping[str, int], needed: Sequence[float]) -> bool:
        pairs = zip(self.axes, needed, strict=True)
        return all(conditions[f"{a}_min"] + conditions[f"{a}_max"] >= least for a, least in pairs)

    def outline(self) -> list[list[float]]:
        return torch.stack([self.lower, self.lengths], 1).tolist()

    def scatter(self, face: str, lower: Tensor, upper: Tensor, rule: Rule) -> Scatter:
        axis, far = divmod(self.faces.index(face), 2)
        boxes = ((upper if far else lower)[:, axis] == far).nonzero()[:, 0]
        shares = with_column(rule.points, axis, far)
        points = lower[boxes, None].lerp(upper[boxes, None], shares).flatten(0, 1)
        normals = torch.zeros_like(points)
        normals[:, axis] = 2 * far - 1
        owners = boxes.repeat_interleave(len(shares))
        return Scatter(points, owners, rule.weights.repeat(len(boxes)), normals)

    def _onto(self, face: str, points: Tensor) -> tuple[Tensor, Tensor]:
        axis, far = divmod(self.faces.index(face), 2)
        points, normals = points.clone(), torch.zeros_like(points)
        points[:, axis] = float((self.upper if far else self.lower)[axis])
        normals[:, axis] = 1 if far else -1
        return points, normals


def with_column(points: Tensor, axis: int, value: float) -> Tensor:
    """``points`` with one more axis, on which they all have ``value``."""
    column = points.new_full((len(points), 1), value)
    return torch.cat([points[:, :axis], column, points[:, axis:]], 1)


def irrational_shares(count: int, axes: int) -> Tensor:
    """Fixed, evenly spread points of the unit box."""
    steps = torch.arange(1, count + 1, dtype=torch.float64)[:, None]
    return (steps * torch.tensor([2.0, 3, 5, 7], dtype=torch.float64)[:axes].sqrt()) % 1


def _interval(name: str, ends: tuple[float, float]) -> tuple[float, float]:
    try:
        lower, upper = map(float, ends)
    except (TypeError, ValueError):
        lower = upper = math.nan
    if not -math.inf < lower < upper < math.inf:
        raise ValueError(f"Axis {name} needs finite ends (lower, upper), in order, not {ends!r}.")
    return lower, upper
