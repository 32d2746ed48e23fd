import pytest
import torch
from matplotlib.figure import Figure
from pandas.testing import assert_frame_equal
from scipy import stats

import pyro_genuq as gq
from pyro_genuq.diagnostics import comparison


@pytest.fixture
def rivals():
    return {"narrow": 0.3 * torch.randn(40, 60, 4), "right": torch.randn(50, 60, 4)}


@pytest.mark.parametrize("block", [2**23, 1500])
def test_the_table_holds_the_scores_and_paired_errors(rivals, block, monkeypatch):
    monkeypatch.setattr(comparison, "_BLOCK", block)
    mask = (torch.rand(60, 4) < 0.8) | (torch.arange(4) == 0)
    y, options = torch.randn(60, 4).where(mask, torch.nan), {"weights": torch.rand(4), "mask": mask}
    table = gq.compare(rivals, torch.zeros(60), y, level=0.8, **options)
    assert list(table.index) == ["right", "narrow"]
    draws, checks = rivals["narrow"], gq.diagnostics
    own, best = (gq.scores.energy_score(d, y, **options) for d in rivals.values())
    mass = options["weights"] * mask
    spread, error = checks.spread_and_error(draws, y, **options)
    expected = {
        "energy_score": own.mean(),
        "difference": (own - best).mean(),
        "difference_se": stats.sem((own - best).numpy()),
        "crps": (mass * gq.scores.crps(draws, y, mask=mask)).sum() / mass.sum(),
        "variogram_score": gq.scores.variogram_score(draws, y, **options).mean(),
        "rmse": checks.rmse(draws, y, **options),
        "coverage": checks.coverage(draws, y, 0.8, **options),
        "curve_coverage": checks.curve_coverage(draws, y, 0.8, **options),
        "interval_width": checks.interval_width(draws, 0.8, **options),
        "spread_to_error": spread / error,
    }
    assert table.loc["narrow"].dropna().to_dict() == pytest.approx(
        {name: float(value) for name, value in expected.items()}, rel=1e-4
    )


def test_methods_are_sampled_and_only_likelihoods_get_a_log_score():
    x = torch.randn(900, 1)
    y = 10 * (x + 0.5 * torch.randn_like(x))
    kinds = {"plain": gq.Deterministic, "normal": gq.FullCovariance}
    methods = {name: kind(gq.nets.MLP(1, 1, hidden=(16,))) for name, kind in kinds.items()}
    for method in methods.values():
        gq.fit(method, x[:600], y[:600], epochs=60, seed=0)
    table = gq.compare(methods, x[600:], y[600:], seed=0)
    assert_frame_equal(table, gq.compare(methods, x[600:].numpy(), y[600:].numpy(), seed=0))
    assert table["log_score"].dropna().to_dict() == pytest.approx(
        {"normal": stats.norm(0, 5).entropy()}, abs=0.15
    )
    assert table.loc["plain", "difference"] > 3 * table.loc["plain", "difference_se"]


def test_bad_input_is_named(rivals):
    with pytest.raises(TypeError, match="by name"):
        gq.compare(list(rivals.values()), torch.zeros(60), torch.zeros(60, 4))
    with pytest.raises(ValueError, match="Mismatched lengths"):
        gq.compare(rivals, torch.zeros(59), torch.zeros(60, 4))
    with pytest.raises(ValueError, match="draws of 'narrow'"):
        gq.compare(rivals, torch.zeros(60), torch.zeros(60, 3))


def test_plots_draw_the_numbers_on_the_given_axes(rivals):
    draws, y, axes = rivals["right"], torch.randn(60, 4), Figure().subplots(7)
    history = gq.History(train=[3, 2, 1], validation=[3, 1, 2], best_epoch=2)
    returned = [
        gq.plots.band(draws[:, 0], y[0], grid=[0, 2, 4, 6], ax=axes[0]),
        gq.plots.curves(draws[:, 0], y, count=3, ax=axes[1]),
        gq.plots.marginal({name: d[:, 0, 0] for name, d in rivals.items()}, bins=5, ax=axes[2]),
        gq.plots.pair({name: d[:, 0] for name, d in rivals.items()}, 0, 2, ax=axes[3]),
        gq.plots.calibration(rivals, y, ax=axes[4]),
        gq.plots.rank_histogram(draws, y, ax=axes[5]),
        gq.plots.training(history, ax=axes[6]),
    ]
    assert returned == list(axes)
    assert axes[0].lines[0].get_ydata() == pytest.approx(draws[:, 0].mean(0), abs=1e-6)
    assert (len(axes[1].lines), len(axes[2].patches)) == (6, 10)
    assert (axes[3].collections[1].get_offsets() == draws[:, 0, [0, 2]].numpy()).all()
    assert axes[4].lines[2].get_ydata()[9] == pytest.approx(gq.diagnostics.coverage(draws, y, 0.5))
    assert list(axes[6].lines[1].get_ydata()) == history.validation
    with pytest.raises(ValueError, match="Pick one example"):
        gq.plots.band(draws)
