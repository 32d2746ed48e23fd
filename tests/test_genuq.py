import copy

import pyro
import pytest
import torch
from networks import NETWORKS, Custom
from pyro.infer import SVI, Predictive, Trace_ELBO
from pyro.optim import Adam
from torch import nn

import pyro_genuq as gq
from pyro_genuq.methods import capacity


def small(**settings):
    return gq.GenUQ(gq.nets.MLP(3, 2, hidden=(8,)), **settings)


def data(count=16):
    return torch.randn(count, 3), torch.randn(count, 2)


def moved(method, before):
    return [not torch.equal(p, before[name]) for name, p in method.named_parameters()]


def test_two_humps_whose_mix_depends_on_the_input_are_recovered():
    x = torch.rand(4000, 1)
    y = torch.where(torch.rand_like(x) < x, 1.0, -1.0) + 0.1 * torch.randn_like(x)
    method = gq.GenUQ(gq.nets.MLP(1, 1, hidden=(32, 32)))
    gq.fit(method, x, y, epochs=25, seed=0)
    shares = torch.tensor([[0.15], [0.5], [0.85]])
    draws = method.sample(shares, 4000, seed=0)
    torch.testing.assert_close((draws > 0).float().mean(0), shares, atol=0.06, rtol=0)
    assert (draws.abs() < 0.5).float().mean() < 0.15  # a normal would put 30% between the humps


@pytest.mark.parametrize("local", [False, True])
def test_two_methods_and_a_copy_train_side_by_side(local):
    with pyro.settings.context(module_local_params=local):
        methods, (x, y) = [small(), small()], data()
        methods[0].sample(x, 2)
        methods[1].sample(x, 2)
        methods.append(copy.deepcopy(methods[0]))
        optimizer = Adam({"lr": 1e-2})
        for trained in methods * 2:
            states = [copy.deepcopy(method.state_dict()) for method in methods]
            SVI(trained.model, trained.guide, optimizer, trained.loss).step(x, y)
            for method, before in zip(methods, states, strict=True):
                assert set(moved(method, before)) == {method is trained}


def test_an_optimiser_made_before_the_first_call_trains_everything():
    method, (x, y) = small(), data()
    loss = method.loss(method.model, method.guide)
    optimizer = torch.optim.Adam(loss.parameters())
    loss(x, y).backward()
    before = copy.deepcopy(method.state_dict())
    optimizer.step()
    assert all(moved(method, before))


def test_predictive_has_spread_when_draws_equal_examples():
    method, x = small(), torch.zeros(7, 3)
    draws = Predictive(method.model, guide=method.guide, num_samples=7, parallel=True)(x)["y"]
    assert draws.shape == (7, 7, 2)
    assert len(draws[..., 0].unique()) == 49


def test_draws_are_independent_per_input_and_an_operator_is_shared():
    method, x = small(), torch.ones(2, 3)
    draws = method.sample(x, 4000)[..., 0]
    assert abs(torch.corrcoef(draws.T)[0, 1]) < 0.06
    shared = torch.stack([method.sample_operator(seed=seed)(x) for seed in range(300)])[..., 0]
    torch.testing.assert_close(shared[:, 0], shared[:, 1])
    assert shared.std().item() == pytest.approx(draws.std().item(), rel=0.2)


def test_sampling_in_blocks_keeps_each_example_in_its_place(monkeypatch):
    method, x = small(), 10 * torch.randn(11, 3)
    whole = method.predict(x, 600)
    monkeypatch.setattr(capacity, "_BLOCK", 500 * method.footprint(method.prepared(x)))
    for mean in (method.sample(x, 600).mean(0), method.predict(x, 600).mean):
        assert ((mean - whole.mean).abs() < 0.3 * whole.std).all()


def test_predict_summarises_the_draws_of_sample():
    method, (x, _) = small(), data()
    draws, prediction = method.sample(x, 199, seed=0), method.predict(x.numpy(), 199, seed=0)
    torch.testing.assert_close(prediction.mean, draws.mean(0))
    torch.testing.assert_close(prediction.std, draws.std(0))
    ordered = draws.sort(0).values
    torch.testing.assert_close(prediction.interval(0.9), (ordered[9], ordered[189]))


def test_a_seed_fixes_the_draws_and_leaves_the_global_stream_alone():
    method, (x, _) = small(), data()
    state = torch.get_rng_state()
    assert torch.equal(method.sample(x, 3, seed=1), method.sample(x, 3, seed=1))
    assert not torch.equal(method.sample(x, 3, seed=1), method.sample(x, 3, seed=2))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(("fraction", "count"), [(0.004, 65), (1e-9, 1), (1, 16131)])
def test_the_papers_selection_takes_its_share(fraction, count):
    method = gq.GenUQ(gq.nets.MORPhysics(), weights="random", fraction=fraction)
    assert sum(method.generated_weights.values()) == count


def test_heads_are_found_by_structure_not_by_order():
    parts = {"left": nn.Linear(8, 2), "right": nn.Linear(3, 2), "body": nn.Linear(3, 8, bias=False)}
    method = gq.GenUQ(Custom(lambda m, x: m.left(m.body(x).tanh()) * m.right(x), **parts))
    method.sample(torch.randn(2, 3), 2)
    assert {name.split(".")[0] for name in method.generated_weights} == {"left", "right"}


def test_frozen_weights_stay_as_they_are():
    net = NETWORKS["frozen"][0]()
    before = net[0].weight.clone()
    gq.fit(gq.GenUQ(net, weights=["0.weight"]), *data(), epochs=2, validation=0)
    assert torch.equal(net[0].weight, before)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_particles": 1}, "at least 2 particles"),
        ({"weights": ["layers.2.wieght"]}, "Unknown weight name.*layers.2.weight"),
        ({"weights": []}, "empty"),
        ({"fraction": 0.1}, "weights='random'"),
        ({"weights": "random", "fraction": 0}, "share"),
        ({"latent_size": 0}, "latent_size"),
        ({"beta": 2.0}, "beta"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        small(**settings)


def test_an_elbo_is_refused():
    method = small()
    with pytest.raises(ValueError, match="EnergyScore"):
        SVI(method.model, method.guide, Adam({}), Trace_ELBO()).step(*data())
