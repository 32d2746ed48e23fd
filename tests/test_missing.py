import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro.infer import SVI
from pyro.optim import Adam
from scipy.stats import multivariate_normal
from test_contract import METHODS

import pyro_genuq as gq
from pyro_genuq.methods.moments import Moments


def holed(values, share=0.3):
    return values.masked_fill(torch.rand(values.shape) < share, torch.nan)


@pytest.mark.parametrize("points", [2, 12])
@pytest.mark.parametrize("kind", METHODS, ids=lambda kind: kind.__name__)
def test_missing_outputs_pull_on_nothing(kind, points):
    x = torch.randn(400, 1)
    y = 5 + 2 * x + 0.3 * torch.randn(400, points)
    y[(x[:, 0] > 0) & (torch.rand(400) < 0.6), 0], y[:5] = torch.nan, torch.nan
    method = kind(gq.nets.MLP(1, points, (16,)))
    options = {"epochs": 20, "learning_rate": 3e-2, "validation": 0}
    assert not gq.fit(method, x, y, seed=0, **options).diverged
    p = method.predict([[1.0]])
    assert p.mean[0, 0].item() == pytest.approx(7, abs=0.25) and p.std[0, 0] < 0.9
    assert np.isfinite(SVI(method.model, method.guide, Adam({}), method.loss).step(x, y))


def test_a_mask_a_masked_array_and_nan_are_the_same():
    x, y, keep = torch.randn(40, 2), torch.randn(40, 3), torch.rand(40, 3) < 0.7
    first, histories = gq.GenUQ(gq.nets.MLP(2, 3, (4,))), []
    for targets, mask in (
        (y.where(keep, 1e9), keep),
        (np.ma.masked_array(y.numpy(), ~keep.numpy()), None),
        (y.where(keep, torch.nan), None),
    ):
        histories.append(
            gq.fit(copy.deepcopy(first), x, targets, mask=mask, epochs=2, seed=0).train
        )
    assert histories[0] == histories[2] == pytest.approx(histories[1], rel=1e-3)


@pytest.mark.parametrize(("kind", "points"), [(gq.FullCovariance, 3), (gq.Flow, 3), (gq.Flow, 12)])
def test_the_density_of_what_is_left_is_the_marginal(kind, points):
    method, x, y = (
        kind(gq.nets.MLP(1, points, (8,))),
        torch.zeros(200, 1),
        3 * torch.randn(50, points),
    )
    method.normalize(torch.randn(50, 1), y)  # untrained, a flow is Gaussian too
    draws = method.sample(x[:1], 40000)[:, 0]
    target = draws[0].clone()
    target[1] = torch.nan
    seen = draws[:, ~target.isnan()].double()
    expected = -multivariate_normal(seen.mean(0), seen.T.cov()).logpdf(seen[0])
    found = method.log_score(x, target.expand(200, -1)).mean().item()
    assert found == pytest.approx(expected, abs=0.15)


def test_missing_inputs_get_training_means_and_the_user_is_told():
    x, y = 100 + torch.randn(60, 3), torch.randn(60)
    x, method = holed(x), gq.GenUQ(gq.nets.MLP(3, (), (4,)))
    with pytest.warns(gq.MissingValueWarning, match=f"{int(x.isnan().sum())} missing"):
        gq.fit(method, x, y, validation=0, epochs=1)
    with pytest.warns(gq.MissingValueWarning):
        draws = method.sample(x, 3, seed=0)
    torch.testing.assert_close(draws, method.sample(x.where(x == x, x.nanmean(0)), 3, seed=0))


@pytest.mark.parametrize("width", [0, 8])
def test_a_site_without_data_follows_the_others(width, tmp_path):
    x = 280 + 5 * torch.randn(60, 20, 1)
    y = x[..., 0] + 2 + 0.5 * torch.randn(60, 20)
    seen = y.index_fill(1, torch.tensor(3), torch.nan)
    method = gq.GenUQ(gq.nets.Channels(gq.nets.SiteNet((20,), width=width), "last"))
    with pytest.warns(gq.MissingValueWarning, match="1 of y's 20 points"):
        gq.fit(method, x, seen, epochs=50, learning_rate=2e-2, seed=0)
    assert (method.predict(x).mean - y)[:, 3].square().mean().sqrt() < 0.8
    assert (method.predict(x).mean - x[..., 0] - 2)[:, 3].mean().abs() < 0.15
    gq.save(method, tmp_path / "sites.safetensors")
    loaded = gq.load(tmp_path / "sites.safetensors")
    assert torch.equal(loaded.sample(x, 2, seed=0), method.sample(x, 2, seed=0))


def test_an_output_column_without_data_is_refused():
    y = torch.randn(30, 2).index_fill(1, torch.tensor(1), torch.nan)
    with pytest.raises(ValueError, match=r"missing in every example at index \[1\]"):
        gq.fit(gq.GenUQ(gq.nets.MLP(1, 2)), torch.randn(30, 1), y)


@given(st.integers(0, 1000), st.integers(1, 20), st.sampled_from([(), (0,), (0, 1)]))
def test_statistics_are_those_of_the_values_that_are_there(seed, size, axes):
    torch.manual_seed(seed)
    values = holed(1e6 + torch.randn(40, 3, 2).double())
    moments = Moments("x", values)
    for batch in values.split(size):
        moments.add(batch)
    over = (0, *(axis + 1 for axis in axes))
    for found, reduce in zip(moments.pooled(axes), (np.nanmean, np.nanstd), strict=True):
        np.testing.assert_allclose(found, reduce(values.numpy(), over, keepdims=True)[0], rtol=1e-8)


def test_scores_leave_missing_targets_out():
    draws, y = torch.randn(50, 6, 4), holed(torch.randn(6, 4))
    y[0], y[1:, 0] = torch.nan, 1
    keep = ~y.isnan()
    assert torch.equal(gq.scores.crps(draws, y).isnan(), ~keep)
    for score in (gq.scores.energy_score, gq.scores.variogram_score):
        expected = [score(draws[:, i, None, k], y[i, None, k]) for i, k in enumerate(keep) if i]
        torch.testing.assert_close(score(draws, y)[1:], torch.cat(expected))
        assert score(draws, y)[0].isnan()
    table = gq.compare({"it": draws}, torch.zeros(6), y)
    assert table["crps"].item() == pytest.approx(gq.scores.crps(draws[:, keep], y[keep]).mean())


@pytest.mark.parametrize("dtype", [np.float64, np.float16, np.int16, np.uint8, np.uint16, bool])
def test_any_real_dtype_is_learned_and_fine_for_a_baseline(dtype):
    x = np.random.default_rng(0).integers(2, size=(200, 2)).astype(dtype)
    for method in (gq.GenUQ(gq.nets.MLP(2, (), (8,), bins=4)), gq.Ridge()):
        gq.fit(method, x, x[:, 0], epochs=15, learning_rate=3e-2, seed=0)
        assert (method.predict(x).mean - torch.tensor(x[:, 0].astype(float))).abs().max() < 0.25
