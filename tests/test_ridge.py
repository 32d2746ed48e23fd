import pytest
import torch
from pyro.infer import Predictive
from scipy.linalg import solve

import pyro_genuq as gq
from pyro_genuq.methods.ridge import _Path


def test_each_output_is_the_ridge_solution_on_its_own_rows():
    x, y = torch.randn(60, 4).double(), torch.randn(60, 3).double()
    y[torch.rand(60, 3) < torch.tensor([0, 0.2, 0.9])] = torch.nan
    found = _Path(x, torch.arange(60)).solution(y, 0.05)
    penalty = 0.05 * (x - x.mean(0)).square().sum() * torch.diag(torch.tensor([0.0, 1, 1, 1, 1]))
    for column, values in zip(found.T, y.T, strict=True):
        seen = ~values.isnan()
        design = torch.nn.functional.pad(x[seen], (1, 0), value=1)
        expected = solve(design.T @ design + penalty, design.T @ values[seen])
        assert column.tolist() == pytest.approx(expected, abs=1e-5)


def test_it_learns_a_parabola_and_keeps_whole_residuals():
    x, noise = torch.randn(600, 2), torch.randn(600, 1)
    method = gq.Ridge()
    gq.fit(method, x, 1e4 + x[:, :1] ** 2 + torch.tensor([0.5, -1]) * noise, seed=0)
    at = torch.tensor([[2.0, 0]])
    draws = Predictive(method.model, num_samples=2000, parallel=True)(at)["y"][:, 0]
    assert (draws.mean(0) - 1e4).tolist() == pytest.approx([4, 4], abs=0.3)
    assert method.predict(at).std[0].tolist() == pytest.approx([0.5, 1], rel=0.1)
    assert draws.T.corrcoef()[0, 1] < -0.99


def test_more_inputs_than_examples_do_not_make_it_overconfident():
    x = torch.randn(1100, 300)
    y, method = x.mean(1) * 17 + 0.1 * torch.randn(1100), gq.Ridge()
    gq.fit(method, x[:100], y[:100], validation=0, seed=0)
    assert gq.diagnostics.coverage(method.sample(x[100:]), y[100:], 0.9) > 0.82


def test_whole_numbers_keep_their_digits():
    time, method = 1_700_000_000 + torch.randperm(100), gq.Ridge()
    gq.fit(method, time, time + 5)
    assert (method.predict(time).mean - time - 5).abs().max() < 1e-3


def test_climatology_ignores_the_input():
    x, method = torch.randn(500, 1), gq.Climatology()
    gq.fit(method, x, 3 * x[:, 0], seed=0)
    p = method.predict([[-5.0], [5.0]], 5000)
    assert p.mean.abs().max() < 0.4 and p.std.tolist() == pytest.approx([3, 3], rel=0.1)
