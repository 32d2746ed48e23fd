import copy

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI, Predictive, Trace_ELBO, TraceMeanField_ELBO
from pyro.infer.autoguide import AutoDelta, AutoGuideList
from pyro.optim import ClippedAdam

import pyro_genuq as gq

TIMES = torch.linspace(0.2, 1, 5)


def simulate(start, rate):
    """Ricker's model of growth."""
    states = [start + 0 * rate]
    for _ in TIMES:
        states.append(states[-1] * torch.exp(0.2 * rate * (1 - states[-1])))
    return torch.stack(states[1:], -1)


def growth(start, y=None):
    with pyro.plate("data", len(start)):
        rate = pyro.sample("rate", dist.LogNormal(0.0, 1.0))
        pyro.sample("y", dist.Delta(simulate(start, rate), event_dim=1), obs=y)


def growth_data(count=500):
    start = 0.1 + 0.2 * torch.rand(count)
    return start, simulate(start, 1 + 2 * torch.rand(count))


def train(model, guide, *data, steps=300, vectorize=True):
    loss = gq.EnergyScore(8 if vectorize else 3, vectorize_particles=vectorize)
    optimizer = ClippedAdam({"lr": 0.01, "lrd": 0.02 ** (1 / steps)})
    svi = SVI(model, guide, optimizer, loss)
    for _ in range(steps):
        svi.step(*data)


@pytest.mark.parametrize("vectorize", [False, True])
def test_the_law_of_a_simulators_parameter_is_recovered(vectorize):
    guide = gq.HyperGuide(growth)
    train(growth, guide, *growth_data(), steps=700, vectorize=vectorize)
    rates = guide(torch.ones(5000))["rate"]
    levels = torch.tensor([0.1, 0.3, 0.5, 0.7, 0.9])
    torch.testing.assert_close(rates.quantile(levels), 1 + 2 * levels, atol=0.12, rtol=0)


def test_it_composes_in_an_auto_guide_list():
    def model(y):
        gain = pyro.sample("gain", dist.Normal(0.0, 1.0))
        with pyro.plate("data", len(y)):
            level = pyro.sample("level", dist.Normal(0.0, 1.0))
            pyro.sample("y", dist.Delta(torch.stack([level, gain * level], -1), event_dim=1), obs=y)

    guide = AutoGuideList(model)
    guide.append(gq.HyperGuide(poutine.block(model, expose=["level"])))
    guide.append(AutoDelta(poutine.block(model, expose=["gain"])))
    y = (1 + 0.3 * torch.randn(500, 1)) * torch.tensor([1.0, 0.6])
    train(model, guide, y, steps=500)
    drawn = guide(y)
    assert drawn["gain"].item() == pytest.approx(0.6, abs=0.03)
    assert drawn["level"].std().item() == pytest.approx(0.3, abs=0.05)


def varied(x, y=None):
    """Constrained, global, grouped, discrete and conditional sites, under subsampling."""
    mix = pyro.sample("mix", dist.Dirichlet(torch.ones(3)))
    with pyro.plate("groups", 4, dim=-1):
        effect = pyro.sample("effect", dist.Uniform(2.0, 3.0))
    with pyro.plate("data", len(x), subsample_size=5, dim=-1) as rows:
        sign = pyro.sample("sign", dist.Bernoulli(0.5))
        noisy = pyro.sample("noisy", dist.Normal(x[rows], 0.1))
        size = pyro.sample("size", dist.HalfNormal(1.0))
        value = mix[..., 0] + effect[..., rows % 4] + sign * size + noisy
        pyro.sample("y", dist.Delta(value), obs=None if y is None else y[rows])


@pytest.mark.parametrize("vectorize", [False, True])
def test_sites_keep_their_supports_and_every_parameter_gets_a_gradient(vectorize):
    data = torch.randn(20), torch.randn(20)
    guide = gq.HyperGuide(varied)
    drawn = guide(*data)
    assert {k: v.shape for k, v in drawn.items()} == {"mix": (3,), "effect": (4,), "size": (5,)}
    assert drawn["mix"].sum().item() == pytest.approx(1)
    assert ((drawn["effect"] - 2.5).abs() < 0.5).all() and (drawn["size"] > 0).all()
    loss = gq.EnergyScore(vectorize_particles=vectorize)(varied, guide)
    loss(*data).backward()
    assert all(p.grad.abs().sum() > 0 for p in loss.parameters())


@pytest.mark.parametrize("parallel", [False, True])
def test_predictive_has_spread_when_draws_equal_examples(parallel):
    start, y = growth_data(6)
    guide = gq.HyperGuide(growth)
    guide(start, y)
    draws = Predictive(growth, guide=guide, num_samples=6, parallel=parallel)(start)["y"]
    assert draws.shape == (6, 6, 5) and (draws.std(0) > 0).all()


@pytest.mark.parametrize("local", [False, True])
def test_a_copy_trains_and_leaves_the_original_alone(local):
    data = growth_data(20)
    with pyro.settings.context(module_local_params=local):
        guide = gq.HyperGuide(growth)
        train(growth, guide, *data, steps=2)
        before, twin = copy.deepcopy(guide.state_dict()), copy.deepcopy(guide)
        loss = gq.EnergyScore()(growth, twin)
        optimizer = torch.optim.SGD(loss.parameters(), lr=0.01)
        loss(*data).backward()
        optimizer.step()
        train(growth, twin, *data, steps=2)
    torch.testing.assert_close(guide.state_dict(), before)
    assert all(not torch.equal(p, before[name]) for name, p in twin.named_parameters())


def test_a_state_dict_fills_a_new_guide():
    data = growth_data(20)
    guide, new = gq.HyperGuide(growth), gq.HyperGuide(growth)
    train(growth, guide, *data, steps=2)
    new.load_state_dict(guide.state_dict())
    draws = []
    for each in (guide, new):
        torch.manual_seed(1)
        draws.append(each(*data))
    torch.testing.assert_close(*draws)


@pytest.mark.parametrize("elbo", [Trace_ELBO, TraceMeanField_ELBO])
def test_an_elbo_is_refused(elbo):
    with pytest.raises(ValueError, match="EnergyScore"):
        elbo().loss(growth, gq.HyperGuide(growth), *growth_data(5))


def test_the_first_call_needs_observations():
    with pytest.raises(ValueError, match="first call with the observations"):
        gq.HyperGuide(growth)(torch.ones(3))
