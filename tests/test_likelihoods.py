"""The methods with a likelihood, against closed forms and quadrature."""

import pytest
import torch
from pyro.infer import MCMC, NUTS, SVI, Trace_ELBO
from pyro.optim import ClippedAdam
from scipy import stats
from torch import nn

import pyro_genuq as gq

NOISE, PRIOR = 0.5, 0.3


def linear_problem(count=48):
    """Correlated inputs, and the exact posterior's mean and precision."""
    x = torch.randn(count, 2) @ torch.tensor([[1.0, 0.8], [0.0, 0.6]])
    y = x @ torch.tensor([[0.7], [-0.4]]) + NOISE * torch.randn(count, 1)
    return x, y


def conjugate(x, y, noise=NOISE):
    precision = x.T @ x / noise**2 + torch.eye(2) / PRIOR**2
    return torch.linalg.solve(precision, x.T @ y / noise**2)[:, 0], precision


def linear_method(**settings):
    return gq.MeanField(nn.Linear(2, 1, bias=False), prior_scale=PRIOR, noise=NOISE, **settings)


def assert_mean_field_optimum(method, mean, precision):
    draws, std = method.sample_weights(20000)["weight"][:, 0], precision.diagonal().rsqrt()
    assert ((draws.mean(0) - mean).abs() < 0.3 * std).all()
    torch.testing.assert_close(draws.std(0), std, rtol=0.1, atol=0)


def test_fit_on_minibatches_finds_the_mean_field_optimum():
    (x, y), method = linear_problem(), linear_method()
    options = {"batch_size": 24, "epochs": 400, "learning_rate": 0.02}
    gq.fit(method, x, y, validation=linear_problem(), seed=0, **options)
    scale = y.std(correction=0)
    x, y = (x - x.mean(0)) / x.std(0, correction=0), (y - y.mean()) / scale
    assert_mean_field_optimum(method, *conjugate(x, y, NOISE / scale))


def test_pyros_own_elbo_on_minibatches_finds_it_too():
    (x, y), method = linear_problem(), linear_method(num_examples=48)
    optimizer = ClippedAdam({"lr": 0.05, "lrd": 0.994, "clip_norm": 1e6})
    svi = SVI(method.model, method.guide, optimizer, Trace_ELBO(32, 1, vectorize_particles=True))
    for step in range(700):
        svi.step(x[step % 4 :: 4], y[step % 4 :: 4])
    assert_mean_field_optimum(method, *conjugate(x, y))


def test_an_epochs_losses_add_up_to_the_loss_of_all_the_data():
    method, (x, y) = gq.MeanField(gq.nets.MLP(2, 1, hidden=(4,))), linear_problem()
    method.normalize(x, y)
    method.sample(x, 1)

    def loss(rows):
        torch.manual_seed(1)
        return method.loss.loss(method.model, method.guide, x[rows], y[rows])

    parts = sum(loss(rows) for rows in torch.arange(48).split([5, 13, 30]))
    assert parts == pytest.approx(loss(torch.arange(48)), rel=1e-4)


def test_nuts_finds_the_exact_posterior_of_the_data_it_is_given():
    (x, y), method = linear_problem(), linear_method(num_examples=1000)
    kernel = NUTS(method.model, step_size=0.1, adapt_mass_matrix=False)
    mcmc = MCMC(kernel, num_samples=400, warmup_steps=60, disable_progbar=True)
    mcmc.run(x, y)
    draws, (mean, precision) = mcmc.get_samples()["weights"], conjugate(x, y)
    torch.testing.assert_close(draws.mean(0), mean, atol=0.03, rtol=0)
    torch.testing.assert_close(draws.T.cov(), precision.inverse(), rtol=0.3, atol=0)


def test_the_log_likelihood_is_in_the_users_units():
    (x, y), method = linear_problem(), linear_method()
    method.normalize(x, 3 * y + 1)
    posterior = method.sample_posterior(x, 3)
    mean = method.outputs.decode(posterior["weights"] @ method.encode(x).T)
    expected = torch.tensor(stats.norm.logpdf(y[:, 0], mean, NOISE)).float()
    torch.testing.assert_close(
        method.log_likelihood(x, y, posterior), expected, atol=1e-3, rtol=1e-4
    )


@pytest.mark.parametrize(
    ("kind", "settings"), [(gq.FullCovariance, {}), (gq.Flow, {}), (gq.Flow, {"rank": 1})]
)
def test_the_density_integrates_to_one_and_is_that_of_the_draws(kind, settings):
    x, z = torch.randn(300, 1), torch.randn(300, 2)
    y = torch.stack([5 + 3 * z[:, 0].abs(), 0.1 * (z[:, 0] + z[:, 1])], 1)
    method = kind(gq.nets.MLP(1, 2, hidden=(8,)), **settings)
    gq.fit(method, x, y, epochs=15, seed=0)
    grid = torch.cartesian_prod(torch.linspace(-10, 25, 201), torch.linspace(-1, 1, 201))
    mass = (-method.log_score(torch.ones(len(grid), 1), grid)).exp() * (35 / 200 * 2 / 200)
    draws = method.sample(torch.ones(1, 1), 40000, seed=0)[:, 0]
    assert mass.sum().item() == pytest.approx(1, abs=0.02)
    for region in (lambda v: v[:, 0] < 7.05, lambda v: (v[:, 0] > 7.05) & (v[:, 1] > 0.055)):
        expected = region(draws).float().mean().item()
        assert mass[region(grid)].sum().item() == pytest.approx(expected, abs=0.02)


def test_a_covariance_that_depends_on_the_input_is_recovered():
    x, z = 2 * torch.rand(4000, 1) - 1, torch.randn(4000, 2)
    y = torch.cat([z[:, :1], 0.9 * x * z[:, :1] + 0.4 * z[:, 1:]], 1)
    method = gq.FullCovariance(gq.nets.MLP(1, 2, hidden=(16,)))
    gq.fit(method, x, y, epochs=40, batch_size=256, learning_rate=2e-2, seed=0)
    for value in (-0.7, 0.7):
        expected = torch.tensor([[1, 0.9 * value], [0.9 * value, 0.81 * value**2 + 0.16]])
        found = method.sample([[value]], 20000, seed=0)[:, 0].T.cov()
        torch.testing.assert_close(found, expected, atol=0.12, rtol=0)


def test_the_flow_learns_a_skewed_law():
    x = torch.rand(4000, 1)
    y = x + torch.empty_like(x).exponential_()
    method = gq.Flow(gq.nets.MLP(1, 1, hidden=(16,)))
    gq.fit(method, x, y, epochs=12, batch_size=256, learning_rate=1e-2, seed=0)
    # The law's entropy is 1, and the best normal scores 1.42.
    assert method.log_score(x, x + torch.empty_like(x).exponential_()).mean() < 1.1
