"""Where a PDE holds."""

import math

import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from ..arrays import Array, as_examples

MOST_AXES = 4
_SLACK = 1e-6  # of a bound, for points that were rounded to float32


class Box:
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
        self.axes = tuple(intervals)
        self.faces = tuple(f"{axis}_{end}" for axis in self.axes for end in ("min", "max"))
        self.lower, self.upper = torch.tensor(bounds, dtype=torch.float64).T
        self.lengths = self.upper - self.lower

    def __repr__(self) -> str:
        ends = zip(self.axes, self.lower.tolist(), self.upper.tolist(), strict=True)
        return f"Box({', '.join(f'{axis}=({a:.10g}, {b:.10g})' for axis, a, b in ends)})"

    def grid(self, *counts: int) -> Tensor:
        """Evenly spaced points, faces included, with one count for all axes or one for each."""
        if len(counts) not in (1, len(self.axes)):
            raise ValueError(f"Give one count, or one for each of {self.axes}, not {counts}.")
        counts = counts * (len(self.axes) // len(counts))
        lines = [torch.linspace(0, 1, count, dtype=torch.float64) for count in counts]
        return self.from_unit(torch.cartesian_prod(*lines).reshape(-1, len(self.axes)))

    def interior(self, count: int, crowding: float = 0.0) -> Tensor:
        """Quasi-random points. A ``crowding`` of 1 packs them near the faces, like Chebyshev's."""
        even = SobolEngine(len(self.axes), scramble=True).draw(count, dtype=torch.float64)
        return self.from_unit(even.lerp((1 - torch.cos(torch.pi * even)) / 2, crowding))

    def onto(self, face: str, points: Tensor) -> tuple[Tensor, Tensor]:
        """``points`` moved straight onto a face, and the outward normals there."""
        axis, far = divmod(self.faces.index(face), 2)
        points, normals = points.clone(), torch.zeros_like(points)
        points[:, axis] = float((self.upper if far else self.lower)[axis])
        normals[:, axis] = 1 if far else -1
        return points, normals

    def to_unit(self, points: Tensor) -> Tensor:
        """Points as shares of each interval."""
        return (points - self.lower.to(points)) / self.lengths.to(points)

    def from_unit(self, shares: Tensor) -> Tensor:
        """The inverse of :meth:`to_unit`."""
        return self.lower.to(shares).lerp(self.upper.to(shares), shares)

    def checked(self, points: Array, name: str = "points") -> Tensor:
        """``points`` as an ``(n, axes)`` tensor in float64, if they all lie in the box."""
        tensor = as_examples(points, name).double()
        if tensor.ndim == 1 and len(self.axes) == 1:
            tensor = tensor[:, None]
        if tensor.shape[1:] != (len(self.axes),):
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)}. Give (n, {len(self.axes)}), with a "
                f"column for each of {self.axes}."
            )
        slack = _SLACK * (torch.maximum(self.lower.abs(), self.upper.abs()) / self.lengths)
        outside = ((self.to_unit(tensor) - 0.5).abs() > 0.5 + slack.clamp_max(1e-3).to(tensor)).any(
            1
        )
        if outside.any():
            raise ValueError(
                f"{int(outside.sum())} of the {name} lie outside the domain {self}, the first at "
                f"{tensor[outside][0].tolist()}. Check their units and the order of their columns."
            )
        return tensor


def _interval(name: str, ends: tuple[float, float]) -> tuple[float, float]:
    try:
        lower, upper = map(float, ends)
    except (TypeError, ValueError):
        lower = upper = math.nan
    if not -math.inf < lower < upper < math.inf:
        raise ValueError(f"Axis {name} needs finite ends (lower, upper), in order, not {ends!r}.")
    return lower, upper
