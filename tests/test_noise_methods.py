"""Dropout, noise input and the deterministic baseline."""

import pytest
import torch
from networks import Custom
from pyro import poutine
from torch import nn

import pyro_genuq as gq


@pytest.mark.parametrize("own", [False, True])
def test_dropout_has_the_variance_of_its_masks(own):
    first, last, x = nn.Linear(3, 8), nn.Linear(8, 2), torch.randn(4, 3)
    if own:
        method = gq.Dropout(nn.Sequential(first, nn.Dropout(0.3), last))
    else:
        method = gq.Dropout(nn.Sequential(first, last), rate=0.3)
    prediction = method.predict(x, 20000)
    torch.testing.assert_close(prediction.mean, last(first(x)), atol=0.01, rtol=0)
    variance = first(x).square() @ last.weight.square().T * 0.3 / 0.7
    torch.testing.assert_close(prediction.std**2, variance, rtol=0.06, atol=0)


@pytest.mark.parametrize("noise", ["vector", "point"])
def test_noise_input_is_the_network_with_noise_in_further_channels(noise):
    net = nn.Sequential(nn.Conv1d(2, 4, 1), nn.Tanh(), nn.Conv1d(4, 1, 3))
    method, x = gq.NoiseInput(net, noise=noise, noise_size=3), torch.randn(5, 2, 7)
    sites = poutine.trace(method.model).get_trace(x).nodes
    z = sites["noise.0"]["value"].mT
    assert z.shape == (5, 3, 7 if noise == "point" else 1)
    weight = torch.cat([net[0].weight, method.noise_weights[..., None]], 1)
    hidden = nn.functional.conv1d(torch.cat([x, z.expand(-1, -1, 7)], 1), weight, net[0].bias)
    torch.testing.assert_close(sites["y"]["value"], net[1:](hidden))


def test_the_deterministic_loss_is_the_squared_error():
    net, x, y = nn.Linear(3, 2), torch.randn(5, 3), torch.randn(5, 2)
    method = gq.Deterministic(net)
    expected = (net(x) - y).square().mean(1).sum()
    torch.testing.assert_close(method.loss(method.model, method.guide)(x, y), expected)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (gq.Dropout, {"rate": 1}),
        (gq.NoiseInput, {"noise": "field"}),
        (gq.MeanField, {"prior_scale": 0}),
        (gq.FullCovariance, {"rank": 0}),
        (gq.Flow, {"transforms": 0}),
    ],
)
def test_bad_settings_are_named(kind, settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        kind(nn.Linear(3, 2), **settings)


@pytest.mark.parametrize("kind", [gq.Dropout, gq.NoiseInput])
@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.body(x.reshape(-1, 1)).reshape(-1, 6),
        lambda m, x: m.body(x.T.reshape(-1, 1)).reshape(6, -1).T,
    ],
)
def test_an_examples_points_share_its_noise_however_the_batch_is_folded(kind, forward):
    method = kind(Custom(forward, body=gq.nets.MLP(1, 1, hidden=(32,))))
    method.sample(torch.randn(8, 6), 1)
    draws = method.sample(torch.ones(4, 6), 50)
    torch.testing.assert_close(draws, draws[..., :1].expand_as(draws))
    assert draws.std(1).mean() > 0.5 * draws.std()


def test_dropout_in_a_trunk_does_not_stand_in_for_masks():
    trunk = nn.Sequential(nn.Linear(1, 8), nn.Dropout(0.5))
    parts = {"branch": gq.nets.MLP(3, 8), "trunk": trunk}
    net, x = (
        Custom(lambda m, x: m.branch(x) @ m.trunk(torch.ones(2, 1)).T, **parts),
        torch.randn(4, 3),
    )
    draws = gq.Dropout(net).sample(x, 50)
    assert (draws.std(0) > 0).all()
    torch.testing.assert_close(draws[..., 0], draws[..., 1])
