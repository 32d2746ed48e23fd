import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from test_contract import METHODS
from test_pod_deeponet import DEVICES
from torch import nn

import pyro_genuq as gq

ARCHITECTURES = ["unet", "paper"]


@given(st.lists(st.integers(1, 9), min_size=1, max_size=3), st.sampled_from(ARCHITECTURES))
def test_any_grid_keeps_its_shape(grid, architecture):
    net = gq.nets.ConvNet(len(grid), 2, 3, architecture=architecture, widths=(2, 3, 4))
    assert net(torch.randn(2, 2, *grid)).shape == (2, 3, *grid)


def test_the_papers_setting_has_its_seven_blocks():
    layers = [
        m for m in gq.nets.ConvNet(3, architecture="paper").modules() if not list(m.children())
    ]
    assert [type(m) for m in layers] == [nn.Conv3d, nn.BatchNorm3d, nn.GELU] * 7
    assert [m.out_channels for m in layers[::3]] == [4, 8, 16, 16, 8, 4, 1]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_periodic_network_follows_a_shift(architecture):
    net, u = gq.nets.ConvNet(2, architecture=architecture, periodic=True), torch.randn(2, 8, 12)
    torch.testing.assert_close(net(u.roll(4, 2)), net(u).roll(4, 2), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "bounds", [(0, 1), (-2, 0.5), (0, None), (None, 0.3), (-10, None), (-90, 90)]
)
def test_draws_start_at_the_mean_and_stay_within_the_bounds(bounds):
    u, v = torch.randn(30, 16), 0.2 * torch.rand(30, 16)
    method = gq.GenUQ(gq.nets.ConvNet(1, bounds=bounds))
    method.normalize(u, v)
    low, high = (
        end if end is not None else sign * 1e9 for end, sign in zip(bounds, (-1, 1), strict=True)
    )
    draws = method.sample(100 * u, 20)
    assert low - 1e-6 <= draws.min() and draws.max() <= high + 1e-6
    nn.init.zeros_(method.net.head.linear.weight), nn.init.zeros_(method.net.head.linear.bias)
    start = method.outputs.decode(method.net(u))
    torch.testing.assert_close(start, v.mean().expand_as(start))


def test_the_units_of_the_bounds_only_scale_the_draws():
    u, v, draws, losses = torch.randn(30, 16), torch.rand(30, 16).clamp_min(0.1) - 0.1001, [], []
    for unit in (1, 1e-7):
        torch.manual_seed(0)
        method = gq.Deterministic(gq.nets.ConvNet(1, widths=(4,), bounds=(0, unit)))
        losses.append(gq.fit(method, u, unit * v, epochs=2, seed=0).train)
        draws.append(method.sample(u, 1) / unit)
    torch.testing.assert_close(*draws, atol=0.02, rtol=0)
    assert losses[0] == pytest.approx(losses[1], rel=0.02)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("kind", METHODS)
def test_every_method_fits_a_volume_and_survives_a_file(kind, architecture, device, tmp_path):
    u, v = torch.randn(12, 3, 4, 5), torch.rand(12, 3, 4, 5)
    method = kind(gq.nets.ConvNet(3, architecture=architecture, widths=(4, 4), bounds=(0, 1)))
    assert not gq.fit(method.to(device), u, v, epochs=2, seed=0).diverged
    gq.save(method, tmp_path / "model")
    other = torch.randn(2, 4, 4, 7)
    draws = gq.load(tmp_path / "model").to(device).sample(other, 3, seed=1)
    assert draws.shape == (3, 2, 4, 4, 7)
    torch.testing.assert_close(draws, method.sample(other, 3, seed=1))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (
            lambda: gq.fit(gq.GenUQ(gq.nets.ConvNet(1, bounds=(0, 1))), *torch.randn(2, 9, 8)),
            "beyond",
        ),
        (lambda: gq.nets.ConvNet(4), "1, 2 or 3"),
        (lambda: gq.nets.ConvNet(1, bounds=(1, 0)), "least, greatest"),
        (lambda: gq.nets.ConvNet(2)(torch.zeros(4, 3, 8, 8)), "in_channels"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()
