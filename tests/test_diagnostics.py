import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal, stats

from pyro_genuq import diagnostics

MEASURES = [
    diagnostics.rmse,
    diagnostics.coverage,
    diagnostics.curve_coverage,
    diagnostics.spread_and_error,
    lambda draws, target, **options: diagnostics.interval_width(draws, **options),
]


@pytest.mark.parametrize("spread", [0.5, 1.0, 2.0])
def test_normal_draws_give_the_closed_forms(spread):
    draws, y = spread * torch.randn(399, 2000, 5), torch.randn(2000, 5)
    z = stats.norm.ppf(0.95) * spread
    assert diagnostics.coverage(draws, y, 0.9) == pytest.approx(
        2 * stats.norm.cdf(z) - 1, abs=0.015
    )
    assert diagnostics.interval_width(draws, 0.9) == pytest.approx(2 * z, rel=0.01)
    assert diagnostics.rmse(draws, y) == pytest.approx(1, abs=0.03)
    found, error = diagnostics.spread_and_error(draws, y)
    assert (found / error).item() == pytest.approx(spread, rel=0.03)
    shares = np.diff(stats.norm.cdf(spread * stats.norm.ppf(np.linspace(0, 1, 6))))
    np.testing.assert_allclose(diagnostics.rank_histogram(draws, y, 5), shares, atol=0.015)


def test_whole_curves_expose_draws_that_are_right_only_point_by_point():
    y, rigid = torch.randn(2000, 20), torch.randn(199, 2000, 1).expand(-1, -1, 20)
    assert diagnostics.coverage(rigid, y, 0.9) == pytest.approx(0.9, abs=0.01)
    assert diagnostics.curve_coverage(rigid, y, 0.9) == pytest.approx(0.9**20, abs=0.04)
    right = torch.randn(199, 2000, 20)
    assert diagnostics.curve_coverage(right, y, 0.9) == pytest.approx(0.9, abs=0.02)


def test_spread_follows_error_bin_by_bin():
    sizes = torch.tensor([1.0, 3.0, 9.0])
    found = diagnostics.spread_and_error(
        sizes * torch.randn(200, 3000, 3), sizes * torch.randn(3000, 3), 3
    )
    torch.testing.assert_close(found, (sizes, sizes), rtol=0.05, atol=0)


def test_ties_leave_the_rank_histogram_flat():
    draws, y = torch.randint(2, (6, 20000)), torch.randint(2, (20000,))
    np.testing.assert_allclose(diagnostics.rank_histogram(draws, y, 4), 0.25, atol=0.015)


@pytest.mark.parametrize("measure", MEASURES)
@given(st.lists(st.integers(0, 3), min_size=2, max_size=5).filter(any), st.integers(0, 99))
def test_weights_repeat_points_and_a_mask_removes_them(measure, counts, seed):
    torch.manual_seed(seed)
    counts = torch.tensor(counts)
    draws, y = torch.randn(40, 9, len(counts)).double(), 2 * torch.randn(9, len(counts)).double()
    expected = measure(draws.repeat_interleave(counts, -1), y.repeat_interleave(counts, -1))
    keep = counts > 0
    torch.testing.assert_close(measure(draws, y, weights=counts), expected)
    spoiled = (values.where(keep, torch.nan) for values in (draws, y))
    torch.testing.assert_close(measure(*spoiled, weights=counts + 5 * ~keep, mask=keep), expected)


@pytest.mark.filterwarnings("ignore::FutureWarning:arviz")
@given(st.integers(2, 4), st.integers(40, 301), st.floats(-0.6, 0.97), st.integers(0, 99))
def test_chain_summaries_equal_arvizs(count, length, memory, seed):
    import arviz
    import xarray

    rng = np.random.default_rng(seed)
    chains = signal.lfilter([1], [1, -memory], rng.normal(size=(count, length, 3)), axis=1)
    chains[..., 1] = np.exp(chains[..., 1] / 3) + rng.normal(size=(count, 1))  # skewed, unmixed
    chains[..., 2] = chains[..., 2].round(1)  # tied
    data = xarray.Dataset({"v": (("chain", "draw", "point"), chains)})
    np.testing.assert_allclose(diagnostics.rhat(chains), arviz.rhat(data)["v"], rtol=1e-6)
    np.testing.assert_allclose(diagnostics.ess(chains), arviz.ess(data)["v"], rtol=0.01)
    ends = torch.stack(diagnostics.hdi(chains.reshape(-1, 3), 0.9), -1)
    np.testing.assert_allclose(ends, arviz.hdi(data, 0.9)["v"])


def test_bad_input_is_named():
    draws = torch.randn(5, 4)
    with pytest.raises(ValueError, match="No point is left"):
        diagnostics.coverage(draws, draws[0], mask=False)
    with pytest.raises(ValueError, match="probability"):
        diagnostics.coverage(draws, draws[0], 95)
    with pytest.warns(UserWarning, match="covers only 67%"):
        diagnostics.coverage(draws, draws[0])
    with pytest.raises(ValueError, match="at least 2 chain"):
        diagnostics.rhat(draws[:1])
