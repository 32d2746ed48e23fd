"""GenUQ's contract with any ``nn.Module``."""

import copy

import pytest
import torch
from networks import NETWORKS
from pyro import poutine
from pyro.infer import Predictive

import pyro_genuq as gq

pytestmark = pytest.mark.parametrize("name", NETWORKS)
SELECTIONS = [{}, {"weights": "random", "fraction": 0.1}, {"weights": "*"}]


def problem(name, count=6):
    build, shape = NETWORKS[name]
    x = torch.randn(count, *shape)
    return build(), x, torch.randn_like(build()(x.clone()))


def with_offsets(net, positions, offsets):
    """A copy of the network with the offsets written into its parameters."""
    net = copy.deepcopy(net).eval().requires_grad_(False)
    parts = [torch.view_as_real(p) if p.is_complex() else p for p in net.parameters()]
    flat = torch.zeros(sum(p.numel() for p in parts)).index_put((positions,), offsets)
    for part, change in zip(parts, flat.split([p.numel() for p in parts]), strict=True):
        part += change.reshape(part.shape)
    return net


@pytest.mark.parametrize("selection", SELECTIONS)
def test_each_draw_is_the_network_under_its_own_weights(name, selection):
    net, x, _ = problem(name, count=3)
    method = gq.GenUQ(net, **selection)
    with torch.no_grad():
        sites = Predictive(method.model, num_samples=2, parallel=True)(x)
    for draws, offsets in zip(sites["y"], sites["weight_offsets"], strict=True):
        for i in range(3):
            expected = with_offsets(net, method.positions, offsets[i])(x.clone())[i]
            torch.testing.assert_close(draws[i], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("selection", SELECTIONS)
def test_every_trainable_parameter_gets_a_gradient(name, selection):
    net, x, y = problem(name)
    method, original = gq.GenUQ(net, **selection), x.clone()
    method.loss(method.model, method.guide)(x, y).backward()
    assert torch.equal(x, original)
    for parameter in method.parameters():
        assert (parameter.grad is not None) == parameter.requires_grad
        assert parameter.grad is None or parameter.grad.isfinite().all()


def test_an_operator_is_the_network_under_one_draw(name):
    net, x, _ = problem(name)
    method = gq.GenUQ(net)
    draws = method.sample(x[:1], 1, seed=1)
    torch.testing.assert_close(method.sample_operator(seed=1)(x[:1]), draws[0])


def test_draws_do_not_leak_into_each_other_in_training(name):
    net, x, y = problem(name)
    method = gq.GenUQ(net, num_particles=2)
    method.guide(x)
    offsets = 0.1 * torch.randn(2, 6, len(method.positions))
    outputs = []
    for second in (1, 30):
        torch.manual_seed(1)
        given = {"weight_offsets": offsets * torch.tensor([1, second])[:, None, None]}
        trace = poutine.trace(poutine.condition(method.model, given)).get_trace(x, y)
        outputs.append(trace.nodes["y"]["fn"].v[0])
    torch.testing.assert_close(*outputs)


def test_an_unbounded_network_gets_centred_targets(name):
    net, x, y = problem(name)
    method = gq.GenUQ(net)
    method.normalize(x, y + 5)
    assert method.outputs.encode(y + 5).mean().abs() < 1e-5
