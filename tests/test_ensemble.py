import copy

import pytest
import torch
from pyro.infer import SVI, Predictive
from pyro.optim import Adam
from test_contract import METHODS
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pyro_genuq as gq
from pyro_genuq.methods.together import Together


def light(inputs=1, outputs=()):
    return gq.GenUQ(gq.nets.MLP(inputs, outputs, (32, 32)), weights="layers.4", num_particles=4)


def data(count):
    x = 2 * torch.rand(count, 1) - 1
    return x, (3 * x[:, 0]).sin() + 0.2 * torch.randn(count)


def constant(value, noise):
    """A member that draws ``value`` plus or minus ``noise``."""
    member = gq.Climatology()
    y = value + noise * torch.tensor([-1.0, 1.0]).repeat(50)
    gq.fit(member, torch.randn(100, 1), y, validation=0)
    return member


def test_the_variance_splits_as_the_law_of_total_variance_says():
    ensemble = gq.Ensemble([constant(0, 1), constant(4, 2)], weights=[3, 1])
    p = ensemble.predict(torch.zeros(2, 1), 20000, seed=0)
    for found, expected in ((p.mean, 1), (p.epistemic, 3), (p.aleatoric, 1.75)):
        torch.testing.assert_close(found, torch.full((2,), float(expected)), rtol=0.04, atol=0)
    alike = gq.Ensemble([constant(0, 1) for _ in range(10)]).predict(torch.zeros(500, 1), 50)
    assert alike.epistemic.mean() < 0.05  # chance alone would give 0.18
    assert constant(0, 1).predict(torch.zeros(1, 1)).epistemic is None


def test_epistemic_variance_shrinks_with_data_and_grows_away_from_them():
    inside, outside, found = torch.linspace(-0.9, 0.9, 20)[:, None], torch.tensor([[-3.0], [3]]), []
    for count, epochs in ((30, 100), (1000, 20)):
        ensemble = gq.Ensemble(light())
        gq.fit(ensemble, *data(count), epochs=epochs, learning_rate=1e-2, seed=0)
        found.append(ensemble.predict(inside, 4000).epistemic.mean())
    assert found[1] < found[0] / 3 and ensemble.predict(outside).epistemic.min() > 30 * found[1]
    assert ensemble.predict(inside).aleatoric.mean().sqrt().item() == pytest.approx(0.2, abs=0.03)


@pytest.mark.parametrize("kind", [*METHODS, gq.Ridge], ids=lambda kind: kind.__name__)
def test_it_takes_any_method_and_survives_a_file(kind, tmp_path):
    ensemble = gq.Ensemble(kind() if kind is gq.Ridge else kind(gq.nets.MLP(3, 2, (8,))), 3)
    x, y = torch.randn(40, 3), torch.randn(40, 2)
    gq.fit(ensemble, x, y, epochs=2, seed=0)
    draws = ensemble.sample(x, 20, seed=0)
    gq.save(ensemble, tmp_path / "model")
    assert torch.equal(gq.load(tmp_path / "model").sample(x, 20, seed=0), draws)
    assert draws.shape == (20, 40, 2) and (draws.std(0) > 0).all()


@pytest.mark.parametrize("kind", [gq.GenUQ, gq.NoiseInput, gq.Deterministic])
def test_one_pass_gives_each_members_own_loss_and_gradients(kind):
    members = gq.Ensemble(kind(gq.nets.MLP(3, 2, (8, 8), bins=4)), 3).members
    batches, together = [(torch.randn(6, 3), torch.randn(6, 2)) for _ in members], Together(members)
    assert together.stacks(*batches[0])
    torch.manual_seed(1)
    for member, stacked, batch in zip(members, together(batches), batches, strict=True):
        torch.manual_seed(1)
        own, weights = member.loss(member.model, member.guide)(*batch), list(member.parameters())
        torch.testing.assert_close(stacked, own)
        found = torch.autograd.grad(stacked, weights, retain_graph=True)
        torch.testing.assert_close(found, torch.autograd.grad(own, weights), atol=1e-4, rtol=1e-3)


def test_members_that_only_look_alike_are_not_stacked():
    nets = [nn.Sequential(nn.Linear(3, 4), f, nn.Linear(4, 2)) for f in (nn.Tanh(), nn.ReLU())]
    together = Together([gq.Deterministic(net) for net in nets])
    assert not together.stacks(torch.randn(6, 3), torch.randn(6, 2))


@pytest.mark.filterwarnings("ignore::FutureWarning:arviz")
def test_it_is_a_pyro_model():
    ensemble, (x, y) = gq.Ensemble(light(), 2), data(40)
    ensemble.normalize(x, y)
    before = copy.deepcopy(dict(ensemble.named_parameters()))
    svi = SVI(ensemble.model, ensemble.guide, Adam({"lr": 1e-2}), ensemble.loss)
    losses = [svi.step(x, y) for _ in range(30)]
    assert losses[-1] < 0.8 * losses[0]
    assert all(not torch.equal(p, before[name]) for name, p in ensemble.named_parameters())
    ensemble.loss(ensemble.model, ensemble.guide)(x, y).backward()
    assert all(p.grad.any() for p in ensemble.parameters())
    for parallel in (False, True):
        predictive = Predictive(
            ensemble.model, guide=ensemble.guide, num_samples=60, parallel=parallel
        )
        draws = predictive(x)["y"]
        assert gq.scores.relative_energy_distance(draws, ensemble.sample(x, 200)).abs() < 0.03
    assert gq.to_arviz(ensemble, x, y, num_samples=5).posterior["member"].shape == (1, 5)
    assert gq.compare({"it": ensemble}, x, y)["crps"].item() < 0.5


def test_a_users_network_and_a_loader_serve(tmp_path):
    def net():
        return nn.Sequential(nn.Linear(1, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1))

    ensemble, (x, y) = gq.Ensemble(gq.GenUQ(net()), 2), data(60)
    gq.fit(ensemble, DataLoader(TensorDataset(x, y[:, None]), 20, shuffle=True), epochs=5, seed=0)
    gq.save(ensemble, tmp_path / "model")
    loaded = gq.load(tmp_path / "model", net=net())
    assert torch.equal(loaded.sample(x, 9, seed=0), ensemble.sample(x, 9, seed=0))


def test_bad_members_are_named():
    net = gq.nets.MLP(1, 1)
    with pytest.raises(TypeError, match=r"Ensemble\(GenUQ\(net\)\)"):
        gq.Ensemble(net)
    with pytest.raises(ValueError, match="share trainable weights"):
        gq.Ensemble(lambda: gq.GenUQ(net))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_ensembles_conformal_bands_and_the_choice_run_on_a_gpu(tmp_path):
    x, y = (values.cuda() for values in data(300))
    y[0] = torch.nan
    method = gq.auto_fit(x[:200], y[:200], epochs=3, checkpoint=tmp_path / "checkpoint", seed=0)
    lower, upper = gq.Conformal(method, x[200:], y[200:]).interval(x, 0.9)
    assert lower.is_cuda and ((lower <= y) & (y <= upper)).float().mean() > 0.75
