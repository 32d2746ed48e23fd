import pytest
import torch
from torch import nn

import pyro_genuq as gq


def waves(points, dims):
    axes = torch.meshgrid(*[torch.arange(points) * 2 * torch.pi / points] * dims, indexing="ij")
    return sum(torch.sin((k + 1) * axis) for k, axis in enumerate(axes))[None]


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


@pytest.mark.parametrize("points", [32, 33])
def test_mor_physics_can_be_a_derivative(points):
    net = gq.nets.MORPhysics()
    net.h, net.g_real = Function(lambda u: u**2 / 2), Function(torch.zeros_like)
    net.g_imag = Function(lambda k: 8 * k)
    x = torch.arange(points) * 2 * torch.pi / points
    torch.testing.assert_close(net(x.sin()[None])[0], x.sin() * x.cos())


@pytest.mark.parametrize("dims", [1, 2])
def test_mor_physics_agrees_across_resolutions_and_shifts(dims):
    net = gq.nets.MORPhysics(dims, width=8, depth=2)
    coarse, fine = net(0.3 * waves(33, dims)), net(0.3 * waves(66, dims))
    every_other = (..., *[slice(None, None, 2)] * dims)
    torch.testing.assert_close(coarse, fine[every_other], atol=1e-4, rtol=0)
    torch.testing.assert_close(net(0.3 * waves(33, dims).roll(5, -1)), coarse.roll(5, -1))


def test_mor_physics_names_a_wrong_shape():
    with pytest.raises(ValueError, match="in_channels"):
        gq.nets.MORPhysics()(torch.zeros(4, 3, 16))
