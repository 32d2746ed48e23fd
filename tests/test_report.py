"""The HTML report: its verdict, its plots and its handling of users' text."""

import base64
import io
import math
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pandas
import pytest
import torch
from matplotlib.image import imread

import pyro_genuq as gq
from pyro_genuq.diagnostics import report
from pyro_genuq.diagnostics.report import html_report


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)
        self.text = " ".join(self.text.split())
        self.images = [attributes for tag, attributes in self.tags if tag == "img"]

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def figures(monkeypatch):
    """The report's figures in order. Most of a report's time goes into rendering them."""
    found = []
    monkeypatch.setattr(report, "_encoded", lambda figure: found.append(figure) or "")
    return found


def scored(*rows):
    table = pandas.DataFrame(rows, columns=["method", "difference", "difference_se", "coverage"])
    return table.assign(energy_score=1 + table["difference"]).set_index("method")


def page(y, table=None, level=0.9, **options):
    table = scored(("net", 0, 0, 0.9)) if table is None else table
    draws = {name: y + torch.randn(20, *y.shape) for name in table.index}
    return Page(html_report(table, draws, y, level=level, **{"title": "Title", **options}))


@pytest.mark.parametrize(
    ("rows", "verdict"),
    [
        ([("net", 0, 0), ("vi", 0.01, 1), ("ridge", 0.21, 0.1)], "A network was worth it. net has"),
        ([("net", 0, 0), ("ridge", 0.19, 0.1), ("climatology", 9, 0.1)], "too close to tell"),
        ([("ridge", 0, 0), ("net", 0.19, 0.1)], "too close to tell"),
        ([("ridge", 0, 0), ("climatology", 0.1, 1), ("net", 0.3, 0.1)], "not worth it. ridge has"),
        ([("ridge", 0, 0), ("net", 0.3, 0.1)], "network, net, scores 1.3 and the best baseline"),
        ([("net", 0, 0), ("ridge", 0, 0)], "too close to tell"),
        ([("net", 0, math.nan), ("ridge", 5, math.nan)], "has no standard error"),
        ([("net", 0, 0), ("vi", 1, 0.1)], "No baseline was scored"),
        ([("ridge", 0, 0)], "ridge is the only method. No network was scored"),
    ],
)
def test_the_verdict_weighs_the_best_network_against_the_best_baseline(rows, verdict, figures):
    assert verdict in page(torch.randn(5), scored(*((*row, 0.9) for row in rows))).text


def test_only_coverage_far_from_the_level_is_flagged(figures):
    table = scored(("a", 0, 0, 0.85), ("b", 1, 1, 0.7), ("c", 2, 1, 0.97))
    text = page(torch.randn(5), table).text
    assert "b covers 70%: its intervals are too narrow" in text and "a covers" not in text
    assert "c covers 97%: its intervals are too wide" in text
    assert "c covers 97%: its intervals are too narrow" in page(torch.randn(5), table, 0.99).text
    assert "far from" not in page(torch.randn(5)).text


def test_a_real_comparison_is_small_self_contained_and_keeps_text_as_text():
    names = ["<script>alert(1)</script>", "_$x^$ 温度", '" onload="{{ 1 }}']
    y = torch.randn(6, 128, 128)
    draws = {name: scale * torch.randn(20, *y.shape) for scale, name in enumerate(names, 1)}
    table = gq.compare(draws, torch.zeros(6), y, level=0.9).assign(fit_seconds=[12345.6, 2, 3])
    options = {"notes": names, "output_names": names[1:2], "baselines": names[1:]}
    html = html_report(table, draws, y, level=0.9, title=names[0], **options)
    found = Page(html)
    assert len(html) < 1e6 and all(name in found.text for name in names)
    assert "Fit seconds" in found.text and "12,346" in found.text and "Log score" not in found.text
    assert sum(tag == "dt" for tag, _ in found.tags) == len(table.columns) - 1
    for tag, attributes in found.tags:
        assert tag != "script" and "onload" not in attributes
        assert all(attributes.get(key, "data:").startswith("data:") for key in ("src", "href"))
    assert len(found.images) == 6 and f"{names[0]}, {names[1]}" in found.images[4]["alt"]
    for image in found.images:
        header, data = image["src"].split(";base64,")
        assert imread(io.BytesIO(base64.b64decode(data)), header.split("/")[1]).std() > 0


@pytest.mark.parametrize(
    ("points", "names", "plot", "count", "last"),
    [
        ((), None, "Predicted against", 1, "net"),
        ((1,), ["load"], "Predicted against", 1, "load"),
        ((2,), None, "Predicted against", 2, "output 1"),
        ((8,), list("abcdefgh"), "Predicted against", 6, "f"),
        ((20,), None, "The predicted mean", 3, "example 4"),
        ((1, 20), ["load"], "The predicted mean", 3, "load, example 4"),
        ((3, 20), None, "The predicted mean", 3, "output 2, example 0"),
        ((20, 2), ["u", "v"], "The predicted mean", 4, "v, example 4"),
        ((8, 9), None, "Maps", 1, "example 0"),
        ((8, 9, 2), None, "Maps", 2, "output 1, example 0"),
        ((7, 8, 9), None, "Maps", 1, "slice [3, :, :]"),
    ],
)
def test_predictions_suit_the_outputs_shape(points, names, plot, count, last, figures):
    alts = [image["alt"] for image in page(torch.randn(5, *points), output_names=names).images[2:]]
    assert len(alts) == count and all(alt.startswith(plot) for alt in alts)
    assert alts[-1].endswith(last)


def test_scalars_have_no_scores_of_whole_curves(figures):
    table = scored(("net", 0, 0, 0.9)).assign(variogram_score=0.0)
    assert "Variogram" in page(torch.randn(5, 2), table).text
    assert "Variogram" not in page(torch.randn(5), table).text


def test_missing_scalars_and_empty_columns_are_left_out(figures):
    y = torch.tensor([[math.nan, 1], [math.nan, math.nan], [math.nan, 3]])
    assert page(y, output_names=["empty", "load"]).images[2]["alt"].endswith("load")
    assert len(figures) == 3 and figures[2].axes[0].lines[0].get_xdata().tolist() == [1, 3]


def test_a_curve_has_gaps_where_it_is_missing_and_dots_for_lone_points(figures):
    y = torch.full((3, 8), math.nan)
    y[1, [0, 1, 2, 5]] = torch.tensor([1.0, 2, 3, 4])
    assert page(y).images[-1]["alt"].endswith("example 1") and len(figures) == 3
    mean, truth, _, lone = figures[2].axes[0].lines
    np.testing.assert_array_equal(truth.get_ydata(), y[1])
    np.testing.assert_array_equal(np.isnan(mean.get_xydata()[:, 1]), y[1].isnan())
    assert lone.get_xydata().tolist() == [[5, 4]]


def test_a_volume_is_cut_where_it_has_data(figures):
    y = torch.full((2, 5, 6, 7), math.nan)
    y[1, 4, :3] = torch.randn(3, 7)
    assert page(y).images[-1]["alt"].endswith("example 1, slice [4, :, :]")
    for ax in figures[-1].axes[:4]:
        np.testing.assert_array_equal(ax.images[0].get_array().mask, y[1, 4].isnan())


def test_mismatched_arguments_are_refused(figures):
    y, table = torch.randn(5, 3), scored(("net", 0, 0, 0.9))
    with pytest.raises(ValueError, match="2 output_names fit neither"):
        page(y, output_names=["u", "v"])
    with pytest.raises(ValueError, match="draws for each method"):
        html_report(table, {"other": torch.randn(9, 5, 3)}, y, level=0.9, title="")
    with pytest.raises(ValueError, match="do not match"):
        html_report(table, {"net": torch.randn(9, 5)}, y, level=0.9, title="")


def test_libraries_load_late_and_pyplot_never():
    code = """
import sys, torch, pyro_genuq as gq
from pyro_genuq.diagnostics.report import html_report
assert not {"jinja2", "matplotlib", "pandas"} & set(sys.modules)
y, draws = torch.randn(5, 9), {"net": torch.randn(20, 5, 9)}
html_report(gq.compare(draws, y, y, level=0.9), draws, y, level=0.9, title="")
assert "matplotlib.pyplot" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
