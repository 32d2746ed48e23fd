"""A comparison of methods as one self-contained HTML page.

Names from the user go into the page's captions and never into a figure. Matplotlib would read
them as formulas, drop some from legends, and lack the glyphs of many scripts.
"""

import base64
import io
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import resources
from itertools import cycle
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..draws import check_level, checked_draws
from ..methods import Prediction
from . import plots

if TYPE_CHECKING:
    import pandas
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_SHORT = 4  # an unnamed axis up to this long holds channels, not points
_MOST = {"scalars": 6, "curves": 6, "fields": 3}  # channels plotted, by the number of grid axes
_CURVES = 3  # examples plotted of a lone channel
_DOTS = 300  # examples in a plot of scalars
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
_STROKES = ("solid", "dashed", "dotted")  # CSS and matplotlib spell these alike


@dataclass(frozen=True)
class _Image:
    method: str
    subject: str
    source: str


def html_report(
    table: "pandas.DataFrame",
    draws: Mapping[str, Tensor],
    y: Tensor,
    *,
    level: float,
    title: str,
    notes: Sequence[str] = (),
    output_names: Sequence[str] | None = None,
    baselines: Sequence[str] = ("ridge", "climatology"),
) -> str:
    """A page that says whether a network was worth it, with the scores and plots behind that.

    It holds no script and requests nothing. Save it as UTF-8.

    Args:
        table: From :func:`compare`, best first. It may have more columns, such as ``fit_seconds``.
        draws: ``(draws, examples, *points)`` for each method in the table, on some test examples.
        y: The targets of those examples. NaN means missing.
        level: The probability of the intervals, as given to :func:`compare`.
        title: The page's heading.
        notes: Lines on the data, the split and the choices made.
        output_names: One for each column of ``y``, or each channel on its second or last axis.
        baselines: The methods that are not networks.

    Example:
        >>> from pyro_genuq import compare
        >>> y, draws = torch.randn(40), {"network": torch.randn(50, 40)}
        >>> table = compare(draws, torch.zeros(40), y, level=0.9)
        >>> html_report(table, draws, y, level=0.9, title="Yachts")[:15]
        '<!doctype html>'
    """
    import jinja2  # only reports need it

    check_level(level)
    if table.empty or not set(table.index) <= set(draws):
        raise ValueError(
            f"Give draws for each method in the table, {list(table.index)}, not {list(draws)}."
        )
    keep = ~y.isnan().cpu()
    draws = {name: checked_draws(draws[name].detach().cpu(), y, keep)[0] for name in table.index}
    y = y.detach().cpu().double()
    # The first of each kind. One is the best of all, so the other's difference is their gap.
    rivals = table.groupby(table.index.isin(baselines)).head(1)
    calibration, legend = _calibration(draws, y, keep)
    ranks = list(_row({name: _ranks(values, y, keep) for name, values in draws.items()}, ""))
    channels, names = _channels_first(y[None], output_names)
    kind = list(_MOST)[min(channels.ndim - 3, 2)]
    shown = {name: _channels_first(draws[name], output_names)[0] for name in rivals.index}
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(number=_number, percent=lambda share: f"{100 * share:.3g}%")
    template = resources.files(__package__).joinpath("report.html").read_text("utf-8")
    # At a level of 99%, a shortfall of one point already doubles the misses.
    far = (table["coverage"] - level).abs() > min(0.05, 1 - level) + 1e-6
    if y[0].numel() == 1:  # these judge the relation between an example's points
        table = table.drop(columns=["variogram_score", "curve_coverage"], errors="ignore")
    return environment.from_string(template).render(
        title=title,
        notes=notes,
        level=level,
        baselines=list(baselines),
        rivals=list(rivals.index),
        rows=table.dropna(axis=1, how="all").to_dict("index"),
        gap=rivals.iloc[-1],
        miscovered=table["coverage"][far].to_dict(),
        examples=len(y),
        calibration=calibration,
        legend=legend,
        ranks=ranks,
        kind=kind,
        most=_MOST[kind],
        outputs=len(names),
        predictions=list(_predictions(kind, shown, channels[0], names, level)),
    )


def _number(value: float) -> str:
    if math.isnan(value):
        return "n/a"
    return f"{value:,.0f}" if 999.95 <= abs(value) < 1e7 else f"{value:.4g}"


def _channels_first(values: Tensor, names: Sequence[str] | None) -> tuple[Tensor, list[str]]:
    """``(draws, examples, channels, *grid)`` with no grid axis of length 1, and their names."""
    points = values.shape[2:]
    values = values.reshape(*values.shape[:2], *(size for size in points if size > 1))
    ends = [axis for axis in (2, values.ndim - 1) if values.ndim > 2]
    fits = [
        axis
        for axis in ends
        if (values.shape[axis] == len(names) if names else values.shape[axis] <= _SHORT)
    ]
    if fits:
        values = values.movedim(min(fits, key=values.size), 2)
    elif names and len(names) > 1:
        raise ValueError(
            f"{len(names)} output_names fit neither end of an example's shape, {tuple(points)}."
        )
    else:
        values = values.unsqueeze(2)
    count = values.shape[2]
    unnamed = [f"output {index}" for index in range(count)] if count > 1 else [""]
    return values, list(names or unnamed)


def _predictions(
    kind: str, draws: Mapping[str, Tensor], y: Tensor, names: Sequence[str], level: float
) -> Iterator[_Image]:
    """Each method's plots of the channels with data. ``y`` is ``(examples, channels, *grid)``."""
    counts = (~y.isnan()).reshape(*y.shape[:2], -1).sum(2)
    channels = counts.any(0).nonzero()[: _MOST[kind], 0].tolist()
    for channel in channels:
        rows = (2 * counts[:, channel] > counts[:, channel].max()).nonzero()[:, 0]
        views: list[tuple[str, tuple[Tensor | int, ...]]]
        plot: Callable[[Tensor, Tensor], Figure]
        if kind == "scalars":
            views, plot = [("", (_spaced(rows, _DOTS), channel))], partial(_scalars, level=level)
        elif kind == "curves":
            chosen = _spaced(rows, math.ceil(_CURVES / len(channels))).tolist()
            views = [(f"example {row}", (row, channel)) for row in chosen]
            plot = partial(_curve, level=level)
        else:
            row = int(rows[0])
            cut = _fullest_slice(y[row, channel])
            where = f", slice [{', '.join(map(str, cut))}, :, :]" if cut else ""
            views, plot = [(f"example {row}{where}", (row, channel, *cut))], _field
        for place, index in views:
            truth = y[index]
            figures = {
                name: plot(values[:, *index].double().where(~truth.isnan(), math.nan), truth)
                for name, values in draws.items()
            }
            yield from _row(figures, ", ".join(filter(None, (names[channel], place))))


def _spaced(rows: Tensor, count: int) -> Tensor:
    return rows[torch.linspace(0, len(rows) - 1, min(count, len(rows))).round().long()]


def _fullest_slice(field: Tensor) -> list[int]:
    """Indices on all but the last two axes: where most is known, then nearest the middle."""
    if field.ndim == 2:
        return []
    counts = (~field.isnan()).flatten(1).sum(1).tolist()
    index = max(range(len(field)), key=lambda at: (counts[at], -abs(at - len(field) // 2)))
    return [index, *_fullest_slice(field[index])]


def _calibration(
    draws: Mapping[str, Tensor], y: Tensor, keep: Tensor
) -> tuple[str, list[tuple[str, str, str]]]:
    """The image, and each line's name, colour and stroke."""
    figure, ax = _panel()
    plots.calibration({str(at): d for at, d in enumerate(draws.values())}, y, mask=keep, ax=ax)
    ax.legend().remove()
    legend = list(zip(draws, cycle(_COLOURS), cycle(_STROKES)))
    diagonal, *lines = ax.lines
    diagonal.set(linestyle="solid", color="0.6")
    for line, (_, colour, stroke) in zip(lines, legend, strict=True):
        line.set(color=colour, linestyle=stroke)
    return _encoded(figure), legend


def _ranks(draws: Tensor, y: Tensor, keep: Tensor) -> "Figure":
    figure, ax = _panel(height=1.9)
    plots.rank_histogram(draws, y, mask=keep, ax=ax)
    return figure


def _scalars(draws: Tensor, truth: Tensor, level: float) -> "Figure":
    figure, ax = _panel()
    prediction = Prediction.from_draws(draws)
    ax.vlines(truth, *prediction.interval(level), alpha=0.3, linewidth=1)
    ax.plot(truth, prediction.mean, ".", markersize=4)
    ends = [float(truth.min()), float(truth.max())]
    ax.plot(ends, ends, color="black", linewidth=0.8, linestyle="--")
    ax.set(xlabel="observed", ylabel="predicted")
    ax.locator_params(axis="x", nbins=4)
    return figure


def _curve(draws: Tensor, truth: Tensor, level: float) -> "Figure":
    figure, ax = _panel()
    plots.band(draws, truth, level=level, ax=ax)
    # Lines and bands show nothing of a point between two missing ones.
    gaps = torch.nn.functional.pad(truth.isnan(), (1, 1), value=True)
    lone = (gaps[:-2] & ~gaps[1:-1] & gaps[2:]).nonzero()[:, 0]
    if len(lone):
        prediction = Prediction.from_draws(draws[:, lone])
        ax.vlines(lone, *prediction.interval(level), alpha=0.3)
        ax.plot(lone, prediction.mean, "C0.", lone, truth[lone], "k.", markersize=3)
    ax.legend(loc="lower right", bbox_to_anchor=(1.03, 1), ncols=3, frameon=False, fontsize=7.5)
    ax.set_xlabel("point")
    return figure


def _field(draws: Tensor, truth: Tensor) -> "Figure":
    from matplotlib.figure import Figure  # slow to import

    figure, known = Figure((4.2, 3.2)), truth[~truth.isnan()]
    margins = {"left": 0.02, "right": 0.88, "bottom": 0.03, "top": 0.92, "wspace": 0.35}
    axes = figure.subplots(2, 2, gridspec_kw=margins).flat
    scale = {"vmin": float(known.min()), "vmax": float(known.max())}
    panels: dict[str, tuple[Tensor, dict]] = {
        "truth": (truth, scale),
        "mean": (draws.mean(0), scale),
        "a draw": (draws[0], scale),
        "standard deviation": (draws.std(0), {"vmin": 0, "cmap": "magma"}),
    }
    for ax, (name, (values, colours)) in zip(axes, panels.items(), strict=True):
        image = ax.imshow(values.numpy(), origin="lower", aspect="auto", **colours)
        bar = figure.colorbar(image, ax=ax).ax
        bar.locator_params(nbins=4)
        bar.tick_params(labelsize=8)
        bar.yaxis.get_offset_text().set(size=8, ha="left")
        ax.set_title(name, fontsize=9)
        ax.set(xticks=[], yticks=[])
    return figure


def _panel(height: float = 2.8) -> tuple["Figure", "Axes"]:
    from matplotlib.figure import Figure  # slow to import

    # Fixed margins take half the time of a layout engine.
    figure = Figure((4.2, height))
    figure.subplots_adjust(left=0.19, right=0.97, bottom=0.5 / height, top=1 - 0.3 / height)
    ax = figure.add_subplot()
    ax.ticklabel_format(scilimits=(-2, 4))
    return figure, ax


def _row(figures: Mapping[str, "Figure"], subject: str) -> Iterator[_Image]:
    """One image for each method, on a shared vertical scale."""
    axes = [figure.axes[0] for figure in figures.values()]
    limits = [limit for ax in axes for limit in ax.get_ylim()]
    for (name, figure), ax in zip(figures.items(), axes, strict=True):
        ax.set_ylim(min(limits), max(limits))
        yield _Image(name, subject, _encoded(figure))


def _encoded(figure: "Figure") -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="webp", dpi=160)  # PNG is several times larger on noisy data
    return f"data:image/webp;base64,{base64.b64encode(buffer.getvalue()).decode()}"
