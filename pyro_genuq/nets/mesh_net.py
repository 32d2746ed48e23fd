"""The output side of a network whose values lie on scattered points."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..arrays import Array, as_examples, as_tensor, check_finite, check_whole
from ..resizable import Resizable

type Boundary = Array | Callable[[Tensor], Array]


class MeshNet(Resizable):
    """Output points, their quadrature weights, and a factor that is zero on a boundary."""

    centre: Tensor
    radius: Tensor
    height: Tensor
    points: Tensor
    quadrature_weights: Tensor
    envelope: Tensor
    constrained: Tensor

    def __init__(
        self,
        points: Array,
        weights: Array | None,
        boundary: Boundary | None,
        channels: int | None,
        training_points: int | None,
    ) -> None:
        super().__init__()
        for name, size in (("channels", channels), ("training_points", training_points)):
            if size is not None:
                check_whole(size, name)
        self.channels, self.training_points = channels, training_points
        self.subset: Tensor | None = None  # the points in use, if not all
        self._boundary = partial(boundary) if callable(boundary) else None  # never a submodule
        self._moved = False
        # Coordinates stay in float64 so that a small mesh far from the origin keeps its digits.
        coordinates = _coordinates(points)
        low, high = coordinates.aminmax(dim=0)
        self.register_buffer("centre", (low + high) / 2)
        self.register_buffer("radius", ((high - low) / 2).where(high > low, 1))
        self.register_buffer("constrained", torch.tensor(boundary is not None))
        self.register_buffer("height", _envelope(boundary, coordinates).abs().max())
        for name, values in self._laid_out(coordinates, weights, boundary).items():
            self.register_buffer(name, values.to(torch.get_default_dtype()))

    @property
    def output_shape(self) -> torch.Size:
        """The shape of one output at all points."""
        return torch.Size([self.channels] if self.channels else []) + self.points.shape[:1]

    @property
    def pinned(self) -> Tensor:
        """Which points the boundary constraint holds at zero."""
        return self.envelope == 0

    @contextmanager
    def at(self, points: Array, *, boundary: Boundary | None = None) -> Iterator[None]:
        """Evaluate at other ``points``, ``(count, dims)``, within a ``with`` block.

        A constrained network needs ``boundary`` there too, unless it was built with a function.
        A model file does not keep that function.
        """
        coordinates = _coordinates(points).to(self.points.device)
        if coordinates.shape[1] != self.points.shape[1]:
            raise ValueError(
                f"points has shape {tuple(coordinates.shape)}, but the network's points have "
                f"{self.points.shape[1]} coordinates. Give (count, {self.points.shape[1]})."
            )
        boundary = self._boundary if boundary is None else boundary
        if bool(self.constrained) != (boundary is not None):
            raise ValueError(
                "This network has a boundary constraint. Give it at the new points too, as "
                "net.at(points, boundary=...)."
                if boundary is None
                else "This network was built without a boundary constraint. Leave boundary out."
            )
        new = self._laid_out(coordinates, None, boundary)
        old = {name: getattr(self, name) for name in new}
        self.fill(**{name: values.to(old[name]) for name, values in new.items()})
        before, self._moved = self._moved, True
        try:
            yield
        finally:
            self.fill(**old)
            self._moved = before

    @contextmanager
    def subsampled(self) -> Iterator[None]:
        """Evaluate at ``training_points`` of the points, drawn in proportion to their weights."""
        count = self.training_points
        if count is not None and count < len(self.points):
            # One draw from each equal share of the weight spreads them more evenly than chance.
            ends = self.quadrature_weights.double().cumsum(0)
            marks = torch.arange(count, device=ends.device) + torch.rand_like(ends[:count])
            self.subset = torch.searchsorted(ends[:-1], marks * (ends[-1] / count), right=True)
        try:
            yield
        finally:
            self.subset = None

    def check_targets(self, least: Tensor, most: Tensor, std: Tensor) -> None:
        """Refuse targets, given by each point's range, that are not level on the boundary."""
        pinned = self.pinned.to(least.device)
        if pinned.any():
            span = most[..., pinned].amax(-1) - least[..., pinned].amin(-1)
            if (span > 0.02 * std[..., 0]).any():
                raise ValueError(
                    f"The targets vary by {span.max():.3g} where boundary is zero. Check that they "
                    "are in the order of points, and subtract their boundary values or set them "
                    "to zero there. Or leave boundary out."
                )

    def restricted(self, values: Tensor) -> Tensor:
        """Values at all points, ``(..., count)``, at those in use."""
        return values if self.subset is None else values[..., self.subset.to(values.device)]

    def relative_weights(self) -> Tensor | float:
        """The weights of the points in use, with a mean of one."""
        return self.quadrature_weights * len(self.points) if self.subset is None else 1.0

    def in_use(self) -> tuple[Tensor, Tensor]:
        """The points in use, scaled so that the mesh spans [-1, 1], and the factor at each."""
        return self.restricted(self.points.T).T, self.restricted(self.envelope)

    def _save_to_state_dict(self, *args: Any) -> None:
        if self._moved:
            raise ValueError("Within net.at(...), the mesh would be lost. Save after that block.")
        super()._save_to_state_dict(*args)

    def _laid_out(
        self, coordinates: Tensor, weights: Array | None, boundary: Boundary | None
    ) -> dict[str, Tensor]:
        envelope = _envelope(boundary, coordinates) / self.height
        if not envelope.isfinite().all():
            raise ValueError("boundary is zero at every point. It must be so only on the boundary.")
        return {
            "points": (coordinates - self.centre) / self.radius,
            "quadrature_weights": shares(weights, len(coordinates), "weights").to(envelope),
            # A function such as 1 - |x|^2 is zero at the boundary's nodes only up to rounding.
            "envelope": envelope.where(envelope.abs() > 1e-6, 0),
        }


def shares(weights: Array | None, count: int, name: str) -> Tensor:
    """Checked quadrature weights that sum to one. By default they are equal."""
    values = _per_point(torch.ones(count) if weights is None else weights, count, name)
    if (values < 0).any() or not values.any():
        raise ValueError(
            f"{name} must not be negative, nor all zero. The row sums of a mass matrix serve for "
            "linear elements, and its diagonal for higher orders."
        )
    return values / values.sum()


def _coordinates(points: Array) -> Tensor:
    values = as_examples(points, "points").detach().double()
    if values.ndim > 2 or (values.ndim == 2 and len(values) <= 3 and values.shape[1] > 8):
        raise ValueError(
            f"points has shape {tuple(values.shape)}. Give (count, dims), such as mesh.p.T for a "
            "scikit-fem mesh."
        )
    return values.reshape(len(values), -1)


def _envelope(boundary: Boundary | None, coordinates: Tensor) -> Tensor:
    if boundary is None:
        return torch.ones_like(coordinates[:, 0])
    values = boundary(coordinates.clone()) if callable(boundary) else boundary
    return _per_point(values, len(coordinates), "boundary").to(coordinates)


def _per_point(values: Array, count: int, name: str) -> Tensor:
    tensor = as_tensor(values, name).detach().double()
    if tensor.numel() != count:
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}. Give one number for each of {count} points."
        )
    check_finite(tensor, name)
    return tensor.flatten()
