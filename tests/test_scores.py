import math
from functools import partial

import numpy as np
import pytest
import scoringrules
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from pyro_genuq import scores
from pyro_genuq.distances import energy


@st.composite
def cases(draw):
    """Draws, a target and positive weights, in float64."""
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    shape = draw(st.lists(st.integers(1, 4), min_size=1, max_size=3))
    draws = rng.normal(size=(draw(st.integers(2, 7)), *shape))
    return map(torch.tensor, (draws, rng.normal(size=shape), rng.uniform(0.1, 2, size=shape)))


betas = st.floats(0.1, 1.9)


def by_definition(draws, target, beta=1.0, weights=1.0):
    def norm(v):
        return (weights * v**2).reshape(len(target), -1).sum(1) ** (beta / 2)

    n = len(draws)
    pairs = sum(norm(draws[i] - draws[j]) for i in range(n) for j in range(n) if i != j)
    return sum(norm(x - target) for x in draws) / n - pairs / (2 * n * (n - 1))


@given(cases(), betas)
def test_energy_score_is_its_definition(case, beta):
    draws, target, weights = case
    found = scores.energy_score(draws, target, beta=beta, weights=weights)
    torch.testing.assert_close(found, by_definition(draws, target, beta, weights))


@given(cases(), betas, st.floats(0.01, 100), st.floats(-1e3, 1e3))
def test_energy_score_scales_and_ignores_shifts(case, beta, scale, shift):
    draws, target, _ = case
    moved = scores.energy_score(scale * draws + shift, scale * target + shift, beta=beta)
    torch.testing.assert_close(moved, scale**beta * scores.energy_score(draws, target, beta=beta))


@given(cases())
def test_masked_points_leave_the_norm_and_may_be_nan(case):
    draws, target, weights = case
    keep = weights > 1
    draws.requires_grad_()
    found = scores.energy_score(draws, target.where(keep, torch.nan), mask=keep)
    torch.testing.assert_close(found, by_definition(draws, target, weights=keep))
    assert torch.autograd.grad(found.sum(), draws)[0].isfinite().all()


@given(cases())
def test_crps_is_the_energy_score_of_each_point(case):
    draws, target, _ = case
    expected = by_definition(draws.flatten(1), target.flatten()).reshape(target.shape)
    torch.testing.assert_close(scores.crps(draws, target), expected)


def test_scores_agree_with_scoringrules():
    draws, target = torch.randn(30, 5, 7).double().numpy(), torch.randn(5, 7).double().numpy()
    energy = scoringrules.es_ensemble(target, draws, m_axis=0, v_axis=-1, estimator="fair")
    np.testing.assert_allclose(scores.energy_score(draws, target), energy)
    crps = scoringrules.crps_ensemble(target, draws, m_axis=0, estimator="fair")
    np.testing.assert_allclose(scores.crps(draws, target), crps)


def test_two_draws_are_unbiased_for_the_crps_of_a_normal():
    z = 0.7
    exact = z * (2 * stats.norm.cdf(z) - 1) + 2 * stats.norm.pdf(z) - math.pi**-0.5
    found = scores.crps(torch.randn(2, 400_000), torch.full((400_000,), z)).mean()
    assert found == pytest.approx(exact, abs=0.004)


@pytest.mark.parametrize("beta", [0.5, 1.0, 1.5])
def test_three_draws_are_unbiased_for_the_energy_score_of_a_normal(beta):
    moment = stats.chi(5).expect(lambda r: r**beta)
    found = scores.energy_score(torch.randn(3, 100_000, 5), torch.zeros(100_000, 5), beta=beta)
    assert found.mean() == pytest.approx(moment * (1 - 2 ** (beta / 2) / 2), rel=0.01)


def test_energy_distance_of_two_normals():
    draws, truth = torch.randn(400, 200), torch.randn(300, 200) + 1
    spread = 2 / math.sqrt(math.pi)
    exact = 2 * stats.foldnorm(2**-0.5, scale=2**0.5).mean() - 2 * spread
    assert scores.energy_distance(draws, truth).mean() == pytest.approx(exact, abs=0.02)
    assert scores.relative_energy_distance(draws, truth) == pytest.approx(exact / spread, abs=0.02)
    assert abs(scores.relative_energy_distance(draws + 1, truth)) < 0.002


@pytest.mark.parametrize("beta", [0.3, 1.0, 1.7])
@pytest.mark.parametrize("points", [1, 6])
def test_tied_draws_have_finite_gradients(beta, points):
    target = torch.randn(3, points)
    draws = torch.stack([target, target, target + 1, target + 1]).requires_grad_()
    scores.energy_score(draws, target, beta=beta).sum().backward()
    assert draws.grad.isfinite().all()


def test_gradients_match_finite_differences():
    draws, target = torch.randn(4, 2, 3).double().requires_grad_(), torch.randn(2, 3).double()
    assert torch.autograd.gradcheck(lambda d: scores.energy_score(d, target, beta=0.8), draws)
    assert torch.autograd.gradcheck(lambda d: scores.crps(d, target), draws)


def test_float32_is_accurate_at_a_large_offset():
    draws, target = 0.1 * torch.randn(16, 4, 50) + 1e4, 0.1 * torch.randn(4, 50) + 1e4
    exact = by_definition(draws.double(), target.double())
    torch.testing.assert_close(scores.energy_score(draws, target), exact.float(), rtol=1e-4, atol=0)


@pytest.mark.parametrize("unit", [1e-25, 1.0, 1e25])
@pytest.mark.parametrize("outlier", [1.0, 30.0, 1e4])
def test_float32_is_accurate_in_any_unit_and_with_an_outlier(unit, outlier):
    draws, target = unit * torch.randn(16, 4, 3), unit * torch.randn(4, 3)
    draws[0] *= outlier
    exact = by_definition(draws.double(), target.double())
    torch.testing.assert_close(scores.energy_score(draws, target), exact.float(), rtol=1e-3, atol=0)


@given(cases(), betas)
def test_gradients_for_draws_and_target_are_those_of_the_definition(case, beta):
    draws, target, weights = case
    given = draws.requires_grad_(), target.requires_grad_()
    shares = weights.flatten()[: len(target)]
    found = torch.autograd.grad(scores.energy_score(*given, beta=beta) @ shares, given)
    expected = torch.autograd.grad(by_definition(*given, beta) @ shares, given)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("far", [slice(0, 1), slice(5, 6), slice(0, 8)])
def test_an_outlier_or_a_far_cluster_keeps_the_gradient(far):
    draws, target = torch.randn(16, 4, 50), torch.zeros(4, 50)
    draws[far] += 1000
    exact = draws.double().requires_grad_()
    expected = torch.autograd.grad(by_definition(exact, target).sum(), exact)[0].float()
    ways = [partial(scores.energy_score, target=target)]
    ways += [partial(energy, beta=1.0)] * (far.stop - far.start == 1)  # the unchecked training loss
    for way in ways:
        found = torch.autograd.grad(way(draws.requires_grad_()).sum(), draws)[0]
        assert (found - expected).norm() < 0.01 * expected.norm()


def test_squares_that_overflow_and_conjugates_are_scored():
    for size in (1.35e19, 1.8e19):
        draws = torch.tensor([[[0, 0]], [[size, 0]], [[size, 1e18]]])
        target = torch.tensor([[-1e18, 1e18]])
        expected = by_definition(draws.double(), target.double()).float()
        torch.testing.assert_close(scores.energy_score(draws, target), expected)
    draws, target = torch.randn(5, 2, 3, dtype=torch.cfloat), torch.randn(2, 3, dtype=torch.cfloat)
    expected = by_definition(*map(torch.view_as_real, (draws, target)))
    torch.testing.assert_close(scores.energy_score(draws.conj(), target.conj()), expected)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_second_and_forward_derivatives_match_finite_differences():
    given = [torch.randn(shape).double().requires_grad_() for shape in ((4, 2, 3), (2, 3))]
    assert torch.autograd.gradgradcheck(scores.energy_score, given)
    assert torch.autograd.gradcheck(scores.energy_score, given, check_forward_ad=True)


def test_autocast_does_not_lower_the_precision_of_a_score():
    draws, target = torch.randn(9, 5, 30), torch.randn(5, 30)
    exact = scores.energy_score(draws, target), scores.crps(draws, target)
    with torch.autocast("cpu", torch.bfloat16):
        lowered = scores.energy_score(draws, target), scores.crps(draws, target)
    torch.testing.assert_close(lowered, exact, rtol=0, atol=0)


def test_blocks_do_not_change_the_result(monkeypatch):
    draws, target = torch.randn(9, 5, 3), torch.randn(5, 3)
    whole = scores.energy_score(draws, target), scores.crps(draws, target)
    monkeypatch.setattr(scores, "BLOCK", 20)
    blocked = scores.energy_score(draws, target), scores.crps(draws, target)
    torch.testing.assert_close(blocked, whole)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"draws": torch.zeros(1, 3, 2)}, "at least 2 draws"),
        ({"target": torch.zeros(3, 1)}, "do not match"),
        ({"target": torch.full((3, 2), torch.inf)}, "target has 6 infinite"),
        ({"draws": torch.full((4, 3, 2), torch.inf)}, "draws has 24 infinite"),
        ({"beta": 2}, "between 0 and 2"),
        ({"weights": -torch.ones(2)}, "not negative"),
        ({"weights": torch.ones(5)}, "cannot be broadcast"),
        ({"mask": torch.ones(2)}, "boolean"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        scores.energy_score(**{"draws": torch.zeros(4, 3, 2), "target": torch.zeros(3, 2)} | change)


def test_the_variogram_score_is_what_scoringrules_gives_with_endless_draws():
    target, many = torch.randn(3, 6).double(), torch.randn(60000, 3, 6).double().cumsum(-1)
    expected = torch.tensor(scoringrules.vs_ensemble(target.numpy(), many.numpy(), m_axis=0))
    few = many.reshape(3, -1, 6)  # three draws each of 60,000 copies of the examples
    found = scores.variogram_score(few, target.repeat(20000, 1)).reshape(-1, 3).mean(0)
    torch.testing.assert_close(found, expected, rtol=0.03, atol=0)


def test_a_sample_of_pairs_estimates_the_variogram_score():
    draws, target = torch.randn(10, 4, 200).cumsum(-1), torch.randn(4, 200)
    exact = scores.variogram_score(draws, target, max_pairs=10**6)
    torch.testing.assert_close(scores.variogram_score(draws, target), exact, rtol=0.05, atol=0)


@given(cases())
def test_a_mask_is_a_weight_of_zero(case):
    draws, target, weights = case
    keep = weights > 1
    for score, other in ((scores.variogram_score, target), (scores.energy_distance, draws.cos())):
        found = score(draws, other.where(keep, torch.nan), mask=keep)
        torch.testing.assert_close(found, score(draws, other, weights=keep))
