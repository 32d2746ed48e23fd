import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from networks import Custom

import pyro_genuq as gq
from models import periodic
from pyro_genuq.methods.moments import Moments


@given(st.integers(0, 2**16), st.integers(1, 30), st.floats(-1e8, 1e8))
def test_moments_match_numpy_however_the_data_are_batched(seed, batch, offset):
    values = offset + np.random.default_rng(seed).normal(size=(25, 2, 3))
    moments = Moments("x", torch.tensor(values))
    for part in torch.tensor(values).split(batch):
        moments.add(part)
    mean, std = moments.pooled([1])
    np.testing.assert_allclose(mean, values.mean((0, 2))[:, None], rtol=1e-12, atol=1e-12)
    np.testing.assert_allclose(std, values.std((0, 2))[:, None], rtol=1e-6)


def scales(x):
    method = gq.GenUQ(gq.nets.MLP(x.shape[1:], ()))
    method.normalize(x, torch.randn(len(x)))
    return method.inputs.scale


def test_a_field_has_one_scale_per_channel():
    envelope = torch.sin(periodic.GRID / 2)  # a fixed boundary value
    fields = torch.stack([periodic.inputs(200) * envelope, 100 * periodic.inputs(200)], 1)
    assert scales(fields).shape == (2, 1)
    assert scales(fields.mT).shape == (1, 2)


def test_a_wide_table_has_one_scale_per_column():
    table = torch.randn(200, 20) * torch.logspace(-3, 3, 20)
    torch.testing.assert_close(scales(table), table.std(0, correction=0))


@pytest.mark.parametrize("case", ["zero", "level", "lift"])
def test_a_boundary_condition_built_into_any_network_survives(case):
    x = torch.linspace(0, 1, 20)
    envelope, lift = torch.sin(torch.pi * x), 3 + 2 * x if case == "lift" else 0
    net = Custom(lambda m, u: lift + envelope * m.a(u), a=torch.nn.Linear(3, 20))
    y = lift + 300 * (case == "level") + x * (1 - x) * (5 + torch.randn(50, 1))
    method = gq.GenUQ(net)
    method.normalize(torch.randn(50, 3), y)
    ends = method.sample(torch.randn(4, 3), 5)[..., [0, -1]]
    torch.testing.assert_close(ends, y[0, [0, -1]].expand_as(ends))


@pytest.mark.parametrize(("ratio", "points"), [(10, 1), (1e4, 10)])
def test_an_axis_of_any_length_is_a_grid_unless_its_units_differ(ratio, points):
    method = gq.GenUQ(torch.nn.Conv1d(8, 8, 1))
    rough = torch.randn(200, 8, 10) * ratio ** torch.linspace(0, 1, 10)
    rough *= torch.logspace(0, 3, 8)[:, None]
    method.normalize(rough, rough)
    assert method.inputs.scale.shape == method.outputs.scale.shape == (8, points)
