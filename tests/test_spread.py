import pytest
import torch
from pyro.infer import Predictive
from test_contract import METHODS

import pyro_genuq as gq

NOISY = [kind for kind in METHODS if kind is not gq.Deterministic]


def pairs(count, noise):
    x = torch.randn(count, 2)
    return x, x[:, :1] * torch.tensor([1.0, 2.0]) + noise * torch.randn(count, 1)


def covered(draws, y):
    return gq.diagnostics.coverage(draws, y, 0.9).item()


@pytest.mark.parametrize("kind", NOISY, ids=lambda kind: kind.__name__)
def test_too_narrow_draws_are_widened_for_every_interface(kind, tmp_path):
    method, (x, y) = kind(gq.nets.MLP(2, 2, (32,))), pairs(500, 0.6)
    history = gq.fit(method, *pairs(300, 0.3), validation=pairs(500, 0.6), epochs=25, seed=0)
    gq.save(method, tmp_path / "model")
    method = gq.load(tmp_path / "model")
    through_pyro = Predictive(method.model, guide=method.guide, num_samples=200, parallel=True)
    assert covered(method.sample(x, 200), y) == pytest.approx(0.9, abs=0.05)
    assert covered(through_pyro(x)["y"], y) == pytest.approx(0.9, abs=0.05)
    method.set_spread(history.spread / 2)
    assert covered(method.sample(x, 200), y) < 0.8


def test_widening_keeps_the_mean_and_the_shape_of_each_draw():
    method, at = gq.GenUQ(gq.nets.MLP(2, 2, (16,)), weights="layers.2"), torch.ones(1, 2)
    gq.fit(method, *pairs(600, 0.5), epochs=30, calibrate=False, seed=0)
    before = method.sample(at, 2000, seed=0)[:, 0]
    method.set_spread(3)
    after = method.sample(at, 2000, seed=0)[:, 0]
    torch.testing.assert_close(
        after - after.mean(0), 3 * (before - before.mean(0)), atol=1e-3, rtol=0
    )
    torch.testing.assert_close(after.mean(0), before.mean(0), atol=0.1, rtol=0)
    assert after.T.corrcoef()[0, 1] > 0.85


def test_outcomes_that_no_draw_can_equal_do_not_blow_the_spread_up():
    x = torch.randn(600, 8)
    method = gq.GenUQ(gq.nets.ConvNet(1, widths=(4,), bounds=(0, 1)), num_particles=4)
    y = (x + 0.3 * torch.randn_like(x) > 0).float()
    gq.fit(method, x[:400], y[:400], epochs=20, seed=0)
    draws = method.sample(x[400:], 100, seed=0)
    method.set_spread(1)
    trained = method.sample(x[400:], 100, seed=0)
    assert draws.min() >= 0 and draws.max() <= 1
    assert gq.scores.crps(draws, y[400:]).mean() < 1.05 * gq.scores.crps(trained, y[400:]).mean()


def test_the_density_is_that_of_the_widened_draws():
    method, (x, y) = gq.FullCovariance(gq.nets.MLP(2, (), (4,))), pairs(30, 1)
    gq.fit(method, x, y[:, 0], epochs=1)
    method.set_spread(2.5)
    p = method.predict(x[:3], 20000)
    expected = -torch.distributions.Normal(p.mean, p.std).log_prob(y[:3, 0])
    torch.testing.assert_close(method.log_score(x[:3], y[:3, 0]), expected, atol=0.03, rtol=0)
