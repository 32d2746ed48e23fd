"""The export to ArviZ."""

import matplotlib
import numpy as np
import pytest
import torch
from pyro.infer import MCMC, NUTS
from scipy import stats
from test_contract import METHODS
from torch import nn

import pyro_genuq as gq

# ArviZ divides by a point estimate's spread.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture
def az():
    import arviz
    from matplotlib import pyplot

    matplotlib.use("agg")
    yield arviz
    pyplot.close("all")


@pytest.mark.parametrize("kind", METHODS)
def test_summaries_and_predictive_checks_work(kind, az):
    method, x, y = kind(gq.nets.MLP(2, 3, hidden=(2,))), torch.randn(30, 2), torch.randn(30, 3)
    gq.fit(method, x, y, epochs=2, seed=0)
    labels = {"dims": {"y": ["gauge"]}, "coords": {"gauge": ["a", "b", "c"]}}
    data = gq.to_arviz(method, x.numpy(), y.numpy(), num_samples=60, seed=0, **labels)
    np.testing.assert_array_equal(data.observed_data["y"].sel(gauge="b"), y[:, 1])
    np.testing.assert_array_equal(data.constant_data["x"], x)
    mean, sd = az.summary(data).loc["layers.2.bias[1]", ["mean", "sd"]].astype(float)
    assert mean == pytest.approx(method.net.layers[2].bias[1].item(), abs=0.02 + sd)
    az.plot_ppc_dist(data)


def test_loo_matches_exact_leave_one_out_for_nuts_and_the_guide(az):
    x = torch.randn(40, 1)
    y = 0.7 * x + 0.5 * torch.randn_like(x)
    method = gq.MeanField(nn.Linear(1, 1, bias=False), prior_scale=1, noise=0.5)
    gq.fit(method, x, y, validation=0, epochs=350, batch_size=40, learning_rate=0.05, seed=0)
    mcmc = MCMC(NUTS(method.model), num_samples=300, warmup_steps=40, disable_progbar=True)
    mcmc.run(x, y)
    fits = {"vi": gq.to_arviz(method, x, y), "nuts": gq.to_arviz(method, x, y, posterior=mcmc)}
    u, v, prior = method.encode(x)[:, 0], (y - y.mean())[:, 0], y.var(correction=0)
    precision = ((u**2).sum() - u**2) / 0.25 + 1 / prior
    slope = ((u * v).sum() - u * v) / 0.25 / precision
    exact = stats.norm.logpdf(v, slope * u, (0.25 + u**2 / precision).sqrt()).sum()
    assert set(az.compare(fits).index) == set(fits)
    for data in fits.values():
        assert az.loo(data).elpd == pytest.approx(exact, abs=0.5)


def test_chains_keep_their_places_and_draws_follow_their_weights():
    method, x = gq.MeanField(nn.Linear(1, 1, bias=False), noise=1e-4), torch.randn(5, 1)
    weights = torch.randn(2, 7, 1)
    data = gq.to_arviz(method, x, posterior={"weights": weights})
    np.testing.assert_array_equal(data.posterior["weight"][..., 0], weights)
    np.testing.assert_allclose(data.posterior_predictive["y"][..., 0], weights * x.T, atol=1e-3)


def test_the_held_out_log_score_is_reported():
    method, x, y = gq.Flow(nn.Linear(2, 3)), torch.randn(9, 2), torch.randn(9, 3)
    data = gq.to_arviz(method, x, y, num_samples=4)
    assert data.log_likelihood.attrs["log_score"] == pytest.approx(method.log_score(x, y).mean())


@pytest.mark.parametrize(
    ("options", "message"),
    [({"dims": {"y": ["x"]}}, "taken"), ({"coords": {"hour": [1, 2, 3]}}, "no axis is called")],
)
def test_bad_labels_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        gq.to_arviz(gq.GenUQ(nn.Linear(2, 3)), torch.randn(9, 2), num_samples=4, **options)
