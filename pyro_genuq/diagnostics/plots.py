"""Matplotlib plots. Those that take ``ax`` draw on it, or on a new figure, and return it."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ..arrays import Array, as_tensor
from ..methods import Prediction
from ..pde import Mesh
from ..solvers import Solver
from ..training import History
from . import calibration as measures

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

__all__ = [
    "band",
    "calibration",
    "curves",
    "marginal",
    "pair",
    "rank_histogram",
    "solution",
    "training",
]

type Sources = Mapping[str, Array] | Array  # draws by name, or of one source


def band(
    draws: Array,
    truth: Array | None = None,
    *,
    grid: Array | None = None,
    level: float = 0.95,
    ax: "Axes | None" = None,
) -> "Axes":
    """The mean and the central interval of one example's ``(draws, points)``.

    ``truth`` is one curve, ``(points,)``, or draws of the true law, whose own interval is outlined.
    """
    values = _array(draws, "draws", "(draws, points)")
    ax, at = _axes(ax), _grid(grid, values)
    prediction = Prediction.from_draws(as_tensor(values, "draws"))
    lower, upper = prediction.interval(level)
    (line,) = ax.plot(at, prediction.mean, label="mean")
    ax.fill_between(
        at,
        lower,
        upper,
        color=line.get_color(),
        alpha=0.3,
        linewidth=0,
        label=f"{100 * level:g}% interval",
    )
    if truth is not None:
        true = _truth(truth)
        if len(true) > 1:
            true = torch.stack(
                Prediction.from_draws(as_tensor(true, "truth")).interval(level)
            ).numpy()
        label = "truth" if len(true) == 1 else "true interval"
        ax.plot(at, true.T, color="black", linewidth=0.8, linestyle="--")[0].set_label(label)
    ax.legend()
    return ax


def curves(
    draws: Array,
    truth: Array | None = None,
    *,
    grid: Array | None = None,
    count: int = 20,
    ax: "Axes | None" = None,
) -> "Axes":
    """The first ``count`` of one example's ``(draws, points)``, over as many of ``truth``."""
    values = _array(draws, "draws", "(draws, points)")
    ax, at = _axes(ax), _grid(grid, values)
    if truth is not None:
        ax.plot(at, _truth(truth)[:count].T, color="black", linewidth=0.5)[0].set_label("truth")
    ax.plot(at, values[:count].T, color="C0", linewidth=0.5, alpha=0.8)[0].set_label("draws")
    ax.legend()
    return ax


def marginal(draws: Sources, *, bins: int = 40, ax: "Axes | None" = None) -> "Axes":
    """Histograms of one point's ``(draws,)`` from each named source, on shared bins."""
    samples = {name: _array(values, name, "(draws,)") for name, values in _named(draws).items()}
    edges = np.histogram_bin_edges(np.concatenate(list(samples.values())), bins)
    ax = _axes(ax)
    for name, values in samples.items():
        ax.hist(values, edges.tolist(), density=True, alpha=0.5, label=name)
    ax.set_ylabel("density")
    ax.legend()
    return ax


def pair(draws: Sources, first: int, second: int, *, ax: "Axes | None" = None) -> "Axes":
    """The values at two points against each other, for each named ``(draws, points)``."""
    samples = {
        name: _array(values, name, "(draws, points)") for name, values in _named(draws).items()
    }
    ax = _axes(ax)
    for layer, (name, values) in enumerate(samples.items()):
        ax.scatter(
            values[:, first],
            values[:, second],
            s=5,
            alpha=0.5,
            linewidths=0,
            label=name,
            zorder=2 - layer / len(samples),
        )
    ax.set(xlabel=f"point {first}", ylabel=f"point {second}")
    ax.legend(markerscale=3)
    return ax


def calibration(
    draws: Sources,
    target: Array,
    *,
    weights: Array | None = None,
    mask: Array | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Coverage against the intervals' level, for each named ``(draws, examples, *points)``."""
    levels = [step / 20 for step in range(1, 20)] + [0.99]
    ax = _axes(ax)
    ax.plot([0, 1], [0, 1], color="black", linewidth=0.8, linestyle="--")
    for name, values in _named(draws).items():
        errors, shares = measures.weighted_errors(values, target, weights, mask)
        summary = Prediction.from_draws(errors)
        covered = [measures.covered_share(summary, shares, level).item() for level in levels]
        ax.plot(levels, covered, label=name)
    ax.set(xlabel="level", ylabel="coverage")
    ax.legend()
    return ax


def rank_histogram(
    draws: Array,
    target: Array,
    bins: int = 10,
    *,
    weights: Array | None = None,
    mask: Array | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """``gq.diagnostics.rank_histogram`` as bars, under the line that calibrated draws follow."""
    shares = measures.rank_histogram(draws, target, bins, weights=weights, mask=mask)
    ax = _axes(ax)
    ax.stairs(shares.tolist(), np.linspace(0, 1, bins + 1), fill=True, alpha=0.6)
    ax.axhline(1 / bins, color="black", linewidth=0.8, linestyle="--")
    ax.set(xlabel="rank of the target among the draws", ylabel="share")
    return ax


def solution(
    solver: Solver,
    truth: Callable[[torch.Tensor], Array] | None = None,
    *,
    field: str | None = None,
    at: Mapping[str, float] | None = None,
    resolution: int = 80,
) -> "Figure":
    """A new figure with a solver's mean, its standard deviation and, given ``truth``, its error.

    Args:
        solver: A trained solver.
        truth: The true field, as a function of ``(n, axes)`` points.
        field: A field or a derivative. By default the first field.
        at: Values for some axes, as in ``{"t": 0.5}``, which must leave one or two free.
        resolution: Points along each free axis. Those outside a Mesh are left blank.
    """
    from matplotlib import pyplot  # importing it chooses a back end

    domain, at = solver.problem.domain, dict(at or {})
    free = [index for index, axis in enumerate(domain.axes) if axis not in at]
    if set(at) - set(domain.axes) or len(free) not in (1, 2):
        raise ValueError(f"at={at} must fix all but one or two of the axes {domain.axes}.")
    points = domain.lattice(*(1 if axis in at else resolution for axis in domain.axes))
    for axis, value in at.items():
        points[:, domain.axes.index(axis)] = value
    if not (inside := domain.contains(points)).any():
        inside = domain.contains(points, roughly=True)  # a slice along a face, but for rounding
    if not inside.any():
        raise ValueError(
            f"With at={at}, all the points lie outside the domain {domain}. Move the slice, or "
            "raise the resolution."
        )
    prediction = solver.predict(points[inside], field=field)
    panels = {"mean": prediction.mean.cpu(), "standard deviation": prediction.std.cpu()}
    if truth is not None:
        true = solver.checked_values(truth(points[inside]), points[inside]).cpu()
        panels["absolute error"] = (panels["mean"] - true).abs()
    figure, row = pyplot.subplots(
        1, len(panels), figsize=(4 * len(panels), 3.2), layout="constrained"
    )
    shape, name = (resolution,) * len(free), field or solver.problem.fields[0]
    coordinates = [points[:, index].reshape(shape).numpy() for index in free]
    lengths = domain.lengths[free]
    to_scale = isinstance(domain, Mesh) and lengths.max() < 5 * lengths.min()
    for ax, (title, values) in zip(row, panels.items(), strict=True):
        image = np.full(shape, np.nan)
        image[inside.reshape(shape).numpy()] = values.numpy()
        if len(free) == 1:
            ax.plot(*coordinates, image)
        else:
            figure.colorbar(ax.pcolormesh(*coordinates, image), ax=ax)
            ax.set_ylabel(domain.axes[free[1]])
            ax.set_aspect("equal" if to_scale else "auto")
        ax.set(xlabel=domain.axes[free[0]], title=f"{name}: {title}")
    return figure


def training(history: History, *, ax: "Axes | None" = None) -> "Axes":
    """The losses that :func:`fit` recorded, and the epoch whose weights it kept."""
    ax = _axes(ax)
    for name, values in (("training", history.train), ("validation", history.validation)):
        if values:
            ax.plot(range(1, len(values) + 1), values, label=name)
    ax.axvline(history.best_epoch, color="black", linewidth=0.8, linestyle="--", label="kept")
    ax.set(xlabel="epoch", ylabel="loss per example")
    ax.legend()
    return ax


def _named(draws: Sources) -> Mapping[str, Array]:
    return draws if isinstance(draws, Mapping) else {"draws": draws}


def _axes(ax: "Axes | None") -> "Axes":
    if ax is not None:
        return ax
    from matplotlib import pyplot  # importing it chooses a back end

    return pyplot.subplots(layout="constrained")[1]


def _array(values: Array, name: str, layout: str) -> Any:
    array = as_tensor(values, name).detach().cpu().double().numpy()
    if array.ndim != len(layout.strip("(,)").split(",")):
        raise ValueError(
            f"{name} has shape {array.shape}, but this plot takes {layout}. Pick one example, "
            "as in draws[:, 0]."
        )
    return array


def _truth(truth: Array) -> Any:
    return _array(torch.atleast_2d(as_tensor(truth, "truth")), "truth", "(draws, points)")


def _grid(grid: Array | None, values: Any) -> Any:
    if isinstance(grid, torch.Tensor):
        return grid.numpy(force=True)
    return np.arange(values.shape[1]) if grid is None else np.asarray(grid)
