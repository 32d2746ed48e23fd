"""The networks that suit examples of given shapes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Any

from torch import nn

from ..methods import GenUQ, Method
from ..nets import MLP, Channels, ConvNet, MORPhysics, SiteNet
from ..nets.channels import Place
from ..nets.grids import SHORTEST_GRID

Shape = tuple[int, ...]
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


def candidates(inputs: Shape, outputs: Shape, count: int) -> list[Candidate]:
    """Dense networks for any shapes, and more on a shared grid, for ``count`` examples."""
    found = _on_a_grid(inputs, outputs, count)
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


def _on_a_grid(inputs: Shape, outputs: Shape, count: int) -> list[Candidate]:
    layouts = [
        (grid, (first, second), (before, after))
        for first, second in product(_PLACES, _PLACES)
        for (grid, before), (other, after) in [(_parted(inputs, first), _parted(outputs, second))]
        if grid == other and 1 <= len(grid) <= 3 and min(grid) >= SHORTEST_GRID
    ]
    if not layouts:
        return []
    grid, places, channels = max(layouts, key=lambda layout: math.prod(layout[0]))

    def placed(kind: Any, first: Any, **settings: Any) -> Callable[[bool], nn.Module]:
        return lambda _: Channels(kind(first, *channels, **settings), *places)

    found = [
        Candidate("linear SiteNet", "linear", placed(SiteNet, grid, width=0)),
        Candidate("ConvNet", "operator", placed(ConvNet, len(grid)), 3e-3),
    ]
    if math.prod(grid) <= _DENSE:
        found.append(Candidate("SiteNet", "sites", placed(SiteNet, grid, width=16, context=False)))
    if math.prod(grid) <= _DENSE and count >= _CONTEXT:
        found.append(Candidate("SiteNet with context", "sites", placed(SiteNet, grid)))
    if len(grid) < 3 and max(channels) <= 3:
        found.append(Candidate("MORPhysics", "operator", placed(MORPhysics, len(grid)), 3e-3))
    return found


def _parted(shape: Shape, place: Place) -> tuple[Shape, int]:
    """The grid and the number of channels, if the channels are in that place."""
    if place is None or not shape:
        return shape, 1
    return (shape[1:], shape[0]) if place == "first" else (shape[:-1], shape[-1])
