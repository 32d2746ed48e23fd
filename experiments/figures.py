"""The experiments' figures. Draws are those of one input, ``(draws, points)``."""

from collections.abc import Mapping
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

import pyro_genuq as gq
from models.periodic import GRID


def panels(rows: int, columns: int, **options: Any) -> tuple[Figure, Any]:
    """A figure and its ``(rows, columns)`` axes."""
    figure = Figure(figsize=(4.2 * columns, 2.7 * rows), layout="constrained", dpi=110)
    return figure, figure.subplots(rows, columns, squeeze=False, **options)


def operator(u: Tensor, truth: Tensor) -> Figure:
    """The paper's figure 1: an input, its output, and its outputs under other draws."""
    figure, ((left, right),) = panels(1, 2)
    left.plot(GRID, u)
    left.set(title="input", xlabel="x", ylabel="u")
    right.plot(GRID, truth[1:21].T, color="black", linewidth=0.4)[0].set_label("other draws")
    right.plot(GRID, truth[0], color="C1", label="in the data")
    right.set(title="output", xlabel="x", ylabel="v")
    right.legend()
    return figure


def methods(truth: Tensor, draws: Mapping[str, Tensor]) -> Figure:
    """The paper's figure 2: each method's band, and some of its draws."""
    rows = {"truth": truth, **draws}
    figure, axes = panels(len(rows), 2, sharex=True, sharey=True)
    for (name, values), (left, right) in zip(rows.items(), axes, strict=True):
        gq.plots.band(values, None if name == "truth" else truth, grid=GRID, ax=left)
        gq.plots.curves(values, grid=GRID, ax=right)
        left.set_ylabel(name)
    figure.supxlabel("x")
    return figure


def joint_law(truth: Tensor, draws: Mapping[str, Tensor]) -> Figure:
    """The paper's figure 3: the law at three points, alone and against a fourth.

    The fourth is the point of most spread. The paper's x = 0.6 has none for half of all inputs.
    """
    anchor = int(truth.std(0).argmax())
    points = [anchor, *((anchor + torch.tensor([4, -8, -20])) % len(GRID)).tolist()]
    return pairs(truth, draws, {point: f"v({GRID[point]:.2f})" for point in points})


def pairs(truth: Tensor, draws: Mapping[str, Tensor], labels: Mapping[int, str]) -> Figure:
    """The law at each labelled point but the first, alone and against that one."""
    shown = {name: draws[name] for name in ("mean_field", "genuq") if name in draws} or draws
    sources, (anchor, *points) = {"truth": truth, **shown}, labels
    figure, axes = panels(2, len(points))
    for point, (top, bottom) in zip(points, axes.T, strict=True):
        values = {name: v[:, point] for name, v in sources.items()}
        gq.plots.marginal(values, ax=top).set_xlabel(labels[point])
        gq.plots.pair(sources, point, anchor, ax=bottom)
        bottom.set(xlabel=labels[point], ylabel=labels[anchor])
    return figure


def training(histories: Mapping[str, gq.History]) -> Figure:
    """Each method's losses, on its own scale."""
    columns = min(4, len(histories))
    figure, axes = panels(-(-len(histories) // columns), columns)
    for ax in axes.flat[len(histories) :]:
        ax.remove()
    for (name, history), ax in zip(histories.items(), axes.flat, strict=False):
        gq.plots.training(history, ax=ax).set_title(name)
    return figure
