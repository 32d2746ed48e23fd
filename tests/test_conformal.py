import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pyro_genuq as gq
from pyro_genuq.diagnostics.conformal import _bound


def data(count):
    x = torch.randn(count, 2)
    return x, x[:, :1] + torch.randn(count, 4).exp() * x[:, 1:].abs()


@given(st.integers(20, 60), st.floats(0.05, 0.94))
def test_leaving_one_out_in_turn_meets_the_guarantee_exactly(count, level):
    scores = torch.randperm(count).double()
    others = torch.stack([scores.roll(-i)[1:] for i in range(count)], 1)
    share = (scores <= _bound(others, level)).double().mean()
    assert level - 1e-9 <= share <= level + 1 / count


@pytest.mark.parametrize("kind", [gq.GenUQ, gq.Deterministic])
def test_the_guarantee_holds_over_200_splits_of_one_poor_model(kind):
    method, (x, y), found = kind(gq.nets.MLP(2, 4, (8,))), data(400), []
    gq.fit(method, *data(100), epochs=2, seed=0)
    for _ in range(200):
        rows = torch.randperm(400)
        conformal = gq.Conformal(method, x[rows[:39]], y[rows[:39]], num_samples=16)
        new, truth = x[rows[39:139]], y[rows[39:139]]
        inside = [
            (a <= truth) & (truth <= b)
            for a, b in (conformal.interval(new, 0.9), conformal.band(new, 0.9))
        ]
        found.append([*inside[0].float().mean(0), inside[1].all(1).float().mean()])
    assert torch.tensor(found).mean(0).tolist() == pytest.approx([0.9] * 5, abs=0.013)


def test_a_point_that_is_mostly_missing_has_no_finite_interval():
    method, (x, y) = gq.GenUQ(gq.nets.MLP(2, 4)), data(50)
    y[5:, 0] = torch.nan
    lower, upper = gq.Conformal(method, x, y).interval(x[:1], 0.9)
    assert (upper - lower).isfinite().tolist() == [[False, True, True, True]]


def test_a_band_rests_on_complete_examples():
    method, (x, y) = gq.GenUQ(gq.nets.MLP(2, 4)), data(4000)
    conformal = gq.Conformal(
        method, x[:2000], y[:2000], mask=torch.rand(2000, 4) < 0.7, num_samples=16
    )
    lower, upper = conformal.band(x[2000:], 0.8)
    assert ((lower <= y[2000:]) & (y[2000:] <= upper)).all(1).float().mean() > 0.76


def test_what_would_void_the_guarantee_is_refused(tmp_path):
    method, (x, y) = gq.GenUQ(gq.nets.MLP(2, 4)), data(300)
    gq.fit(method, x[:100], y[:100], validation=(x[100:200], y[100:200]), epochs=1)
    gq.save(gq.Ensemble([gq.GenUQ(gq.nets.MLP(2, 4)), method]), tmp_path / "model")
    method = gq.load(tmp_path / "model")
    for rows in (slice(0, 100), slice(100, 200), slice(150, 300)):
        with pytest.raises(ValueError, match="were given to fit"):
            gq.Conformal(method, x[rows].double().numpy(), y[rows])
    with pytest.raises(ValueError, match="at least 19 calibration examples"):
        gq.Conformal(method, x[200:218], y[200:218]).band(x, 0.95)


def test_discrete_data_may_repeat_the_training_examples():
    method, x, y = gq.Ridge(), torch.randint(3, (300, 1)), torch.randint(2, (300,))
    gq.fit(method, x[:150], y[:150])
    lower, upper = gq.Conformal(method, x[150:], y[150:]).interval(x, 0.9)
    assert ((lower <= y) & (y <= upper)).float().mean() >= 0.85


def test_probabilities_and_quantities_match_counts_of_the_draws():
    method, x = gq.GenUQ(gq.nets.MLP(2, 4)), torch.randn(3, 2)
    draws = method.sample(x, 500, seed=0)
    limit = draws.amax(2).median()
    found = method.probability(x, lambda v: v.amax(1) > limit, 500, seed=0)
    torch.testing.assert_close(found, (draws.amax(2) > limit).float().mean(0))
    area = method.predict(x, 500, quantity=torch.trapezoid, seed=0)
    torch.testing.assert_close(area.std, torch.trapezoid(draws).std(0))
    with pytest.raises(TypeError, match="booleans"):
        method.probability(x, lambda v: v.amax(1))
    with pytest.raises(ValueError, match="Keep the first axis"):
        method.sample(x, quantity=torch.max)
