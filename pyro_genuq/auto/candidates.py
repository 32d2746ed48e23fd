"""The networks that suit examples of given shapes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Any

from torch import Tensor, nn

from ..methods import GenUQ, Method
from ..methods.moments import Moments
from ..nets import MLP, Channels, ConvNet, MORPhysics, SiteNet
from ..nets.channels import Place, channels_first
from ..nets.grids import SHORTEST_GRID

type Shape = tuple[int, ...]
_PLACES: tuple[Place, ...] = (None, "first", "last")
_COLUMNS = 128  # the most that get pieces of their own
_CONTEXT = 100  # examples, below which a summary of the whole input only identifies them
_DENSE = 2**14  # the most inputs or outputs that a dense layer is tried on, if there is a choice


@dataclass(frozen=True)
class Candidate:
    """A network to try. Of those in one family, only the best is trained in full."""

    name: str
    family: str
    net: Callable[[bool], nn.Module]  # from whether it is to be light
    learning_rate: float = 1e-2  # of a light fit
    generated: tuple[str, ...] | str = "auto"  # in a light GenUQ

    def build(self, kind: Any, light: bool) -> Method:
        """A new method. A light one is for trials and ensembles, where steps must be cheap."""
        if kind is GenUQ and light:
            return GenUQ(
                self.net(True), weights=self.generated, widths=(32,), num_particles=8, beta=1.0
            )
        method: Method = kind(self.net(light))
        return method


def candidates(x: Tensor, y: Tensor, count: int | None = None) -> list[Candidate]:
    """Dense networks for any examples, and more where inputs and outputs share a grid.

    ``x`` and ``y`` may be a sample of ``count`` examples.
    """
    found = _on_a_grid(x, y, count or len(x))
    inputs, outputs = tuple(x.shape[1:]), tuple(y.shape[1:])
    columns, points = math.prod(inputs), math.prod(outputs)
    generated = ("layers.4",) if points <= 4 else ("layers.2.bias", "layers.4.bias")

    def dense(name: str, bins: int) -> Candidate:
        def net(light: bool) -> nn.Module:
            return MLP(inputs, outputs, (64, 64) if light else (128, 128), bins=bins)

        return Candidate(name, "dense", net, 1e-2 if columns <= _COLUMNS else 3e-3, generated)

    if not found or max(columns, points) <= _DENSE:
        found.append(dense("MLP", 0))
    if columns <= _COLUMNS and len(found) == 1:
        found.append(dense("MLP with binned inputs", 16))
    return found


def _on_a_grid(x: Tensor, y: Tensor, count: int) -> list[Candidate]:
    inputs, outputs = tuple(x.shape[1:]), tuple(y.shape[1:])
    layouts = [
        (grid, (first, second), (before, after))
        for first, second in product(_PLACES, _PLACES)
        for (grid, before), (other, after) in [(_parted(inputs, first), _parted(outputs, second))]
        if grid == other and 1 <= len(grid) <= 3 and min(grid) >= SHORTEST_GRID
    ]
    if not layouts:
        return []
    grid, places, channels = max(layouts, key=lambda layout: math.prod(layout[0]))
    u, v = channels_first(x, places[0]), channels_first(y, places[1])
    if not (_shares_units(u) and _shares_units(v)):
        return []
    # Inputs that already estimate the output are better corrected than replaced.
    error = (v.double() - u.double().mean(1, keepdim=True)).square().nanmean()
    corrects = channels[1] == 1 and bool(
        error < 0.5 * (v - v.double().nanmean()).square().nanmean()
    )

    def placed(kind: Any, first: Any, **settings: Any) -> Callable[[bool], nn.Module]:
        return lambda _: Channels(kind(first, *channels, **settings), *places)

    found = [
        Candidate("linear SiteNet", "linear", placed(SiteNet, grid, width=0, corrects=corrects)),
        Candidate("ConvNet", "operator", placed(ConvNet, len(grid)), 3e-3),
    ]
    if math.prod(grid) <= _DENSE:
        found.append(
            Candidate(
                "SiteNet",
                "sites",
                placed(SiteNet, grid, width=16, context=False, corrects=corrects),
            )
        )
    if math.prod(grid) <= _DENSE and count >= _CONTEXT:
        found.append(Candidate("SiteNet with context", "sites", placed(SiteNet, grid)))
    if len(grid) < 3 and max(channels) <= 3:
        found.append(Candidate("MORPhysics", "operator", placed(MORPhysics, len(grid)), 3e-3))
    return found


def _shares_units(fields: Tensor) -> bool:
    """Whether the points of ``(examples, channels, *grid)`` are alike, as a table's need not be."""
    moments, axes = Moments("fields", fields), set(range(1, fields.ndim - 1))
    moments.add(fields)
    return axes <= moments.grid_axes(axes)


def _parted(shape: Shape, place: Place) -> tuple[Shape, int]:
    """The grid and the number of channels, if the channels are in that place."""
    if place is None or not shape:
        return shape, 1
    return (shape[1:], shape[0]) if place == "first" else (shape[:-1], shape[-1])
