"""The q-exponential law against quadrature, Monte Carlo and the normal."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate
from torch.distributions import MultivariateNormal, Normal

from pyro_genuq.qep import MultivariateQExponential, QExponential
from pyro_genuq.qep.distribution import marginal_quantiles
from pyro_genuq.qep.likelihood import Pointwise, joint, joint_weight, pointwise_weights

QS = [0.5, 1.0, 1.5, 2.0, 3.0]
LOC = torch.tensor([1.0, -2, 0.5], dtype=torch.float64)
MATRIX = torch.tensor([[2, 0.6, 0], [0.6, 1, -0.3], [0, -0.3, 0.5]], dtype=torch.float64)


def number(value):
    return torch.tensor(value, dtype=torch.float64)


def integral(function):  # over (0, inf), in the log of the variable, which tames the pole
    return integrate.quad(lambda t: math.exp(t) * function(math.exp(t)), -90, 14, limit=300)[0]


@pytest.mark.parametrize("q", QS)
def test_one_dimension_by_quadrature(q):
    law = QExponential(number(0.0), number(1.7), q)

    def expectation(function):
        return 2 * integral(lambda u: function(u) * law.log_prob(number(u)).exp().item())

    assert expectation(lambda u: 1) == pytest.approx(1, rel=1e-6)
    assert expectation(lambda u: u * u) == pytest.approx(law.variance.item(), rel=1e-6)
    entropy = expectation(lambda u: -law.log_prob(number(u)).item())
    assert entropy == pytest.approx(law.entropy().item(), rel=1e-5)
    inside = (law.sample((100_000,)).abs() < 1).double().mean().item()
    assert inside == pytest.approx(expectation(lambda u: u < 1), abs=0.006)


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("q", QS)
def test_three_dimensions_by_quadrature_and_monte_carlo(q, scaled):
    law = MultivariateQExponential(0 * LOC, MATRIX, q, scaled=scaled)
    root = torch.linalg.cholesky(MATRIX)
    shell = 4 * math.pi * root.det().item()
    mass = integral(lambda r: shell * r * r * law.log_prob(r * root[:, 0]).exp().item())
    assert mass == pytest.approx(1, rel=1e-6)
    law = MultivariateQExponential(LOC, MATRIX, q, scaled=scaled)
    draws, size = law.sample((400_000,)), law.variance.max().item()
    torch.testing.assert_close(draws.mean(0), law.mean, atol=0.01 * size**0.5, rtol=0)
    torch.testing.assert_close(draws.T.cov(), law.covariance_matrix, atol=0.05 * size, rtol=0)
    torch.testing.assert_close(law.variance, law.covariance_matrix.diagonal())
    assert -law.log_prob(draws).mean().item() == pytest.approx(law.entropy().item(), abs=0.04)


def test_q_of_two_is_the_normal_even_at_the_mean():
    points = torch.cat([LOC[None], torch.randn(5, 3).double()])
    pairs = [
        (MultivariateQExponential(LOC, MATRIX, 2.0, scaled=True), MultivariateNormal(LOC, MATRIX)),
        (QExponential(LOC, MATRIX[0, 0], 2.0), Normal(LOC, MATRIX[0, 0])),
    ]
    for ours, normal in pairs:
        torch.testing.assert_close(ours.log_prob(points), normal.log_prob(points))
        torch.testing.assert_close(ours.entropy(), normal.entropy())
        torch.testing.assert_close(ours.variance, normal.variance)


@given(st.floats(0.3, 4), st.booleans())
def test_batches_and_the_three_forms_agree(q, scaled):
    diagonal, value = torch.rand(2, 1, 3).double() + 0.5, torch.randn(5, 2, 2, 3).double()
    forms = [
        {"scale_diag": diagonal},
        {"scale_tril": diagonal.diag_embed()},
        {"scale_matrix": diagonal.square().diag_embed()},
    ]
    one = MultivariateQExponential(LOC, q=q, scale_tril=diagonal[1, 0].diag(), scaled=scaled)
    for form in forms:
        law = MultivariateQExponential(LOC, q=number([1.0, q]), scaled=scaled, **form)
        assert law.expand((4, 2, 2)).rsample((5,)).shape == (5, 4, 2, 2, 3)
        torch.testing.assert_close(law.log_prob(value)[:, 1, 1], one.log_prob(value[:, 1, 1]))
        torch.testing.assert_close(law.entropy()[1, 1], one.entropy())
        torch.testing.assert_close(law.variance[1, 1], one.variance)


def test_draws_carry_gradients():
    scale, q = number(1.5).requires_grad_(), number(1.3).requires_grad_()
    law = QExponential(0.0, scale, q)
    sampled = torch.autograd.grad(law.rsample((1_000_000,)).square().mean(), [scale, q])
    exact = torch.autograd.grad(QExponential(0.0, scale, q).variance, [scale, q])
    torch.testing.assert_close(sampled, exact, rtol=0.03, atol=0)


@pytest.mark.parametrize(("q", "size"), [(0.5, 12), (1.0, 5), (2.0, 40), (1.0, 2000)])
def test_marginal_quantiles_match_draws(q, size):
    law, levels = joint(torch.ones(size).double(), q), (0.025, 0.3, 0.5, 0.99)
    draws = law.sample((2_000_000 // size,)).flatten() / law.variance_factor.sqrt()
    expected = draws.quantile(number(levels)).tolist()
    assert marginal_quantiles(q, size, levels) == pytest.approx(expected, abs=0.03)


@given(st.floats(0.3, 4), st.floats(1e-2, 1e5), st.floats(0.1, 45))
def test_the_joint_weight_is_the_slope_of_the_density(q, squares, spent):
    weight = joint_weight(q, squares, spent, 50)
    total = number(squares + spent / weight).requires_grad_()
    density = joint(torch.ones(50).double(), q).log_prob((total / 50).sqrt().expand(50))
    slope = -2 * torch.autograd.grad(density, total)[0].item()
    assert weight > 0 and weight == pytest.approx(slope, rel=1e-6, abs=1e-9)


@pytest.mark.parametrize("q", QS)
def test_the_pointwise_law_is_normalised_and_has_its_weights(q):
    law, z = Pointwise(number([2.0]), q), number([[0.3], [1.1], [-40]]).requires_grad_()
    assert 2 * integral(lambda u: law.log_prob(number([u])).exp().item()) == pytest.approx(1)
    (slope,) = torch.autograd.grad(-law.log_prob(2 * z).sum(), z)
    torch.testing.assert_close(slope, z * pointwise_weights(q, z))


@pytest.mark.parametrize("q", [0, -1, math.nan, math.inf])
def test_a_bad_exponent_is_named(q):
    for build in (lambda: QExponential(0, 1, q), lambda: MultivariateQExponential(LOC, MATRIX, q)):
        with pytest.raises(ValueError, match="q must be positive"):
            build()
