"""Draws must not reach each other through batch statistics."""

import copy

import pytest
import torch
from pyro import poutine
from torch import nn

import pyro_genuq as gq
from pyro_genuq.infer.batch_norm import noiseless_statistics


def network(**options):
    norm = nn.BatchNorm1d(8, **options)
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 8), norm, nn.Linear(8, 2))


def test_without_noise_it_is_batch_norm_in_values_gradients_and_running_statistics():
    plain, x = network(), torch.randn(6, 3)
    twin = copy.deepcopy(plain)
    with noiseless_statistics(twin, x):
        found = twin(x)
    expected = plain(x)
    (found.sin().sum() + expected.sin().sum()).backward()
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(twin.state_dict(), plain.state_dict())
    torch.testing.assert_close(*([p.grad for p in net.parameters()] for net in (twin, plain)))


@pytest.mark.parametrize("tracked", [True, False], ids=["training", "sampling"])
@pytest.mark.parametrize(
    ("wrap", "site"),
    [
        (lambda net: gq.GenUQ(net, weights="2"), "weight_offsets"),
        (lambda net: gq.GenUQ(net, weights="*"), "weight_offsets"),
        (gq.NoiseInput, "noise.0"),
        (gq.Dropout, "mask.2"),
    ],
)
def test_the_noise_of_one_example_changes_no_other(wrap, site, tracked):
    method, x = wrap(network(track_running_stats=tracked)), torch.randn(6, 3)
    y = torch.randn(6, 2) if tracked else None
    sites = poutine.trace(method.model).get_trace(x, y).nodes
    noise = {
        name: s["value"] for name, s in sites.items() if name not in ("y", "data") and "fn" in s
    }
    changed = noise[site].detach().clone()
    changed[0] += 3
    outputs, states = [], []
    for given in (noise, noise | {site: changed}):
        twin = copy.deepcopy(method)
        trace = poutine.trace(poutine.condition(twin.model, given)).get_trace(x, y)
        outputs.append(trace.nodes["y"]["fn"].v)
        states.append(twin.state_dict())
    torch.testing.assert_close(outputs[0][1:], outputs[1][1:])
    torch.testing.assert_close(*states)
    assert not torch.allclose(outputs[0][0], outputs[1][0])
