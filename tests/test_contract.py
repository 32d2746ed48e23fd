"""What every method promises."""

import copy
from functools import partial

import pyro
import pytest
import torch
from networks import NETWORKS
from pyro.infer import SVI, Predictive
from pyro.infer.inspect import get_model_relations
from pyro.optim import Adam

import pyro_genuq as gq
from pyro_genuq.methods import Method

METHODS = [k for name, k in Method.kinds.items() if name in gq.__all__ and issubclass(k, Method)]
pytestmark = pytest.mark.parametrize("kind", METHODS, ids=lambda kind: kind.__name__)
LATENT_SITES = {
    gq.GenUQ: {"weight_offsets"},
    gq.MeanField: {"weights"},
    gq.Dropout: {"mask.layers.2"},
    gq.NoiseInput: {"noise.layers.0"},
}
WITHOUT_LAYERS = {"complex"}  # nothing in it for a mask or an input noise to act on


def small(kind, outputs=(2, 5)):
    return kind(gq.nets.MLP(3, outputs, hidden=(16,)))


def data(count=12, outputs=(2, 5)):
    return torch.randn(count, 3), 10 + 2 * torch.randn(count, *outputs)


def has_spread(draws, kind):
    return bool((draws != draws[0]).any(0).all()) != (kind is gq.Deterministic)


@pytest.mark.parametrize("outputs", [(), (2,), (2, 5)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_shapes_and_precision(kind, outputs, dtype):
    method, (x, y) = small(kind, outputs).to(dtype), (v.to(dtype) for v in data(outputs=outputs))
    gq.fit(method, x, y, epochs=2, seed=0)
    draws, prediction = method.sample(x, 200), method.predict(x.numpy(), 7)
    assert (draws.shape, draws.dtype) == ((200, *y.shape), dtype) and has_spread(draws, kind)
    assert prediction.mean.shape == prediction.std.shape == y.shape
    assert method.sample(x[:1], 1).shape == (1, 1, *outputs)


@pytest.mark.parametrize("outputs", [(), (2, 5)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_every_parameter_gets_a_gradient_even_if_listed_before_any_data(kind, outputs, dtype):
    method, (x, y) = small(kind, outputs).to(dtype), (v.to(dtype) for v in data(outputs=outputs))
    loss = method.loss(method.model, method.guide)
    listed = set(loss.parameters())
    loss(x, y - 10).backward()
    assert listed == set(method.parameters())
    assert all(p.dtype == dtype and p.grad.isfinite().all() and p.grad.any() for p in listed)


@pytest.mark.parametrize("local", [False, True])
def test_svi_trains_a_copy_and_leaves_the_original_alone(kind, local):
    with pyro.settings.context(module_local_params=local):
        method, (x, y) = small(kind), data()
        method.normalize(x, y)
        SVI(method.model, method.guide, Adam({"lr": 1e-3}), method.loss).step(x, y)
        before, twin = copy.deepcopy(method.state_dict()), copy.deepcopy(method)
        svi = SVI(twin.model, twin.guide, Adam({"lr": 1e-2}), twin.loss)
        losses = [svi.step(x, y) for _ in range(30)]
    assert sum(losses[-5:]) < sum(losses[:5])
    torch.testing.assert_close(method.state_dict(), before)
    assert all(not torch.equal(p, before[name]) for name, p in twin.named_parameters())


def test_predictive_draws_from_the_law_of_sample(kind):
    method, (x, y) = small(kind), data(200)
    gq.fit(method, x, y, epochs=2, seed=0)
    predictive = partial(Predictive, method.model, guide=method.guide)
    assert predictive(num_samples=2)(x[:1])["y"].shape == (2, 1, 2, 5)
    for parallel, count, examples in ((False, 80, 4), (True, 200, 1), (True, 200, 4)):
        draws = predictive(num_samples=count, parallel=parallel)(x[:examples])["y"]
        own = method.sample(x[:examples], 400)
        assert draws.shape == (count, examples, 2, 5) and has_spread(draws, kind)
        if kind is gq.Deterministic:
            torch.testing.assert_close(draws[0], own[0])
        else:
            assert gq.scores.relative_energy_distance(draws, own).abs() < 0.03


def test_predictive_has_spread_when_draws_equal_examples(kind):
    method, x = small(kind), torch.ones(20, 3)
    draws = Predictive(method.model, guide=method.guide, num_samples=20, parallel=True)(x)["y"]
    assert draws.shape == (20, 20, 2, 5) and has_spread(draws, kind)


def test_seeds_reproduce(kind):
    first, (x, y) = small(kind), data()
    second, state = copy.deepcopy(first), torch.get_rng_state()
    for method in (first, second):
        gq.fit(method, x, y, epochs=2, seed=3)
    assert torch.equal(first.sample(x, 3, seed=1), second.sample(x, 3, seed=1))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("outputs", [(), (2, 5)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_file_gives_the_same_draws_and_trains_on(kind, outputs, dtype, tmp_path):
    method, (x, y) = small(kind, outputs).to(dtype), data(outputs=outputs)
    gq.fit(method, x, y, epochs=2, seed=0)
    gq.save(method, tmp_path / "model")
    loaded = gq.load(tmp_path / "model")
    assert torch.equal(loaded.sample(x, 3, seed=1), method.sample(x, 3, seed=1))
    assert (
        gq.fit(loaded, x, y, epochs=2, seed=1).train == gq.fit(method, x, y, epochs=2, seed=1).train
    )


def test_pyro_sees_the_structure_of_the_model(kind):
    method = small(kind)
    relations = get_model_relations(method.model, data())
    assert "y" in relations["observed"] and "y" in relations["plate_sample"]["data"]
    assert set(relations["sample_sample"]["y"]) == LATENT_SITES.get(kind, set())


def test_a_constant_column_stays_constant(kind):
    method, (x, y) = small(kind, (3,)), data(outputs=(3,))
    y[:, 1] = 7
    gq.fit(method, x, y, epochs=2, seed=0)
    draws = method.sample(x, 50)
    assert (draws[..., 1] == 7).all() and has_spread(draws[..., ::2], kind)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda y: y[:, :1], "never broadcast"),
        (lambda y: y[1:], "Mismatched"),
        (lambda y: y / 0, "infinite"),
    ],
)
def test_bad_targets_are_named_under_svi(kind, spoil, message):
    method, (x, y) = small(kind), data()
    with pytest.raises(ValueError, match=message):
        SVI(method.model, method.guide, Adam({}), method.loss).step(x, spoil(y - 10))


@pytest.mark.filterwarnings("ignore::FutureWarning:arviz")
def test_the_export_has_a_likelihood_only_if_the_method_has(kind):
    method, (x, y) = small(kind), data()
    exported = gq.to_arviz(method, x, y, num_samples=20)
    assert exported.posterior_predictive["y"].shape == (1, 20, *y.shape)
    assert exported.posterior["layers.2.bias"].shape == (1, 20, 10)
    assert (exported.posterior.attrs["bayesian"] == "yes") == (kind is gq.MeanField)
    assert hasattr(exported, "log_likelihood") == (
        kind in (gq.MeanField, gq.FullCovariance, gq.Flow)
    )


def test_a_field_can_be_sampled_at_another_resolution(kind):
    method, u = kind(gq.nets.MORPhysics(width=8, depth=2)), torch.randn(12, 16)
    gq.fit(method, u, u.roll(1, 1), epochs=1, seed=0)
    assert method.sample(torch.randn(2, 33), 3).shape == (3, 2, 33)


@pytest.mark.parametrize("name", NETWORKS)
def test_any_network_fits_samples_and_survives_a_file(kind, name, tmp_path):
    build, shape = NETWORKS[name]
    x = torch.randn(20, *shape)
    method, y, original = kind(build()), torch.randn_like(build()(x.clone())), x.clone()
    if name in WITHOUT_LAYERS and kind in (gq.Dropout, gq.NoiseInput):
        with pytest.raises(ValueError, match="nowhere to put its noise"):
            gq.fit(method, x, y)
        return
    gq.fit(method, x, y, epochs=5, seed=0)
    SVI(method.model, method.guide, Adam({"lr": 1e-3}), method.loss).step(x, y)
    state = copy.deepcopy(method.state_dict())
    draws = method.sample(x[:4], 9, seed=1)
    assert draws.shape == (9, *y[:4].shape)
    assert (draws != draws[0]).any() != (kind is gq.Deterministic)
    assert method.sample(x[:1], 1).shape == (1, *y[:1].shape)
    assert Predictive(method.model, guide=method.guide, num_samples=2)(x)["y"].shape[1:] == y.shape
    assert torch.equal(x, original) and all(m.training for m in method.modules())
    torch.testing.assert_close(method.state_dict(), state)
    gq.save(method, tmp_path / "model")
    assert torch.equal(gq.load(tmp_path / "model", net=build()).sample(x[:4], 9, seed=1), draws)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_it_runs_on_a_gpu(kind, tmp_path):
    method, (x, y) = small(kind).cuda(), (v.cuda() for v in data())
    gq.fit(method, x, y, epochs=2, seed=0)
    draws = method.sample(x, 50, seed=0)
    assert draws.is_cuda and gq.diagnostics.coverage(draws, y).is_cuda
    assert gq.compare({"only": method}, x, y).notna()["energy_score"].all()
    assert gq.to_arviz(method, x, y, num_samples=5).observed_data["y"].shape == y.shape
    gq.save(method, tmp_path / "model")
    assert torch.equal(gq.load(tmp_path / "model").cuda().sample(x, 50, seed=0), draws)


def test_a_first_call_in_inference_mode_does_no_harm(kind):
    method, (x, y) = small(kind), data()
    with torch.inference_mode():
        assert has_spread(method.sample(x, 200), kind)
    assert not gq.fit(method, x, y, epochs=1).diverged


@pytest.mark.parametrize("unit", [1e-22, 1e20])
def test_extreme_units_only_scale_the_results(kind, unit):
    tables, method, (x, y) = [], small(kind), data()
    for scale, each in ((1, method), (unit, copy.deepcopy(method))):
        gq.fit(each, x, scale * y, validation=0, epochs=1, learning_rate=1e-6, seed=0)
        row = gq.compare({"it": each}, x, scale * y, num_samples=40, seed=0).loc["it"]
        std = each.predict(x, 40, seed=0).std.mean().item()
        tables.append([value / scale for value in (row.energy_score, row.rmse, std)])
    assert tables[0] == pytest.approx(tables[1], rel=0.01)
