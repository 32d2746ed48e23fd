"""The Poisson study's figures. Draws are those of one input, ``(draws, nodes)``."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.tri import Triangulation
from torch import Tensor

import pyro_genuq as gq
from models.poisson import Disk, Field

from .figures import pairs, panels

SPOTS = ((0.0, 0.0), (0.25, 0.0), (-0.5, 0.3), (0.3, -0.7))


def operator(disk: Disk, u: Tensor, truth: Tensor) -> Figure:
    """The paper's figure 4: an input, its output, and its outputs under other fluxes."""
    figure, (top, bottom) = panels(2, 2)
    _contours(disk, u, top[0], "input")
    _contours(disk, truth[0], top[1], "output")
    x, nodes = _line(disk)
    bottom[0].plot(x, u[nodes])
    traces = truth[:, nodes]
    bottom[1].plot(x, traces[1:21].T, color="black", linewidth=0.4)[0].set_label("other fluxes")
    bottom[1].plot(x, traces[0], color="C1", label="above")
    bottom[1].legend()
    for ax, name in zip(bottom, "uv", strict=True):
        ax.set(xlabel="x", ylabel=f"{name}(x, 0)")
    return figure


def methods(disk: Disk, truth: Tensor, draws: Mapping[str, Tensor]) -> Figure:
    """The paper's figure 5: each method's draws, and its spread beside the true one."""
    rows = {"truth": truth, **draws}
    figure, axes = panels(len(rows), 4)
    x, nodes = _line(disk)
    true = truth[:, nodes]
    for (name, values), (draw, spread, band, curves) in zip(rows.items(), axes, strict=True):
        _contours(disk, values[0], draw, f"{name}: one draw")
        _contours(disk, values.std(0), spread, "standard deviation", truth.std(0).max().item())
        traces = values[:, nodes]
        gq.plots.band(traces, None if name == "truth" else true, grid=x, ax=band)
        gq.plots.curves(traces, grid=x, ax=curves)
        for ax in (band, curves):
            ax.set(xlabel="x", ylabel="v(x, 0)")
            ax.sharey(axes[0, 2])
    return figure


def joint_law(disk: Disk, truth: Tensor, draws: Mapping[str, Tensor]) -> Figure:
    """The paper's figure 6: the law at three points, alone and against the centre."""
    nodes = _nearest(disk, SPOTS)
    return pairs(truth, draws, {n: "v({:.2f}, {:.2f})".format(*disk.points[n]) for n in nodes})


def _line(disk: Disk) -> tuple[Field, list[int]]:
    """The nodes nearest to y = 0, and their x. Interpolating would narrow independent noise."""
    nodes = _nearest(disk, [(x, 0) for x in np.linspace(-1, 1, 90)])
    return disk.points[nodes, 0], nodes


def _nearest(disk: Disk, spots: Iterable[tuple[float, float]]) -> list[int]:
    return [int(np.linalg.norm(disk.points - spot, axis=1).argmin()) for spot in spots]


def _contours(disk: Disk, values: Tensor, ax: Axes, title: str, top: float | None = None) -> None:
    size = values.abs().max().item() if top is None else top
    style: dict[str, Any] = {"cmap": "RdBu_r", "vmin": -size} if top is None else {"vmin": 0}
    x, y = disk.points.T
    image = ax.tripcolor(
        Triangulation(x, y, disk.mesh.t.T), values.numpy(), shading="gouraud", vmax=size, **style
    )
    ax.figure.colorbar(image, ax=ax)
    ax.axhline(0, color="red", linewidth=0.8)
    ax.set(title=title, aspect="equal")
