import pytest
import torch

import pyro_genuq as gq
from pyro_genuq.auto.candidates import candidates
from pyro_genuq.auto.mixing import mixture


@pytest.mark.parametrize(
    ("inputs", "outputs", "on_a_grid"),
    [
        ((), (), False),
        ((5,), (3, 40), False),
        ((16,), (16,), True),
        ((24, 9), (24,), True),
        ((3, 8, 9), (8, 9, 2), True),
        ((8, 8, 8), (2, 8, 8, 8), True),
    ],
)
def test_every_candidate_fits_the_shapes_and_survives_a_file(inputs, outputs, on_a_grid, tmp_path):
    x, y = torch.randn(4, *inputs), torch.randn(4, *outputs)
    found = candidates(torch.randn(100, *inputs), torch.randn(100, *outputs))
    assert any(candidate.name == "ConvNet" for candidate in found) == on_a_grid
    for candidate in found:
        method = candidate.build(gq.GenUQ, light=True)
        method.normalize(x, y)
        draws = method.sample(x, 2, seed=0)
        gq.save(method, tmp_path / "model")
        assert draws.shape == (2, *y.shape)
        assert torch.equal(gq.load(tmp_path / "model").sample(x, 2, seed=0), draws)


def test_a_table_in_mixed_units_is_no_grid():
    x = torch.randn(100, 8)
    for unit in (1e5, 1e-5):
        y = x.index_copy(1, torch.tensor([3]), unit * x[:, :1])
        assert {candidate.family for candidate in candidates(x, y)} == {"dense"}


def test_a_corrected_forecast_follows_a_level_that_it_never_saw():
    x = 280 + 3 * torch.randn(40, 1, 1) + torch.randn(40, 12, 2) * torch.tensor([1, 4])
    y = x.mean(2) + torch.randn(12) + 0.3 * torch.randn(40, 12)
    method = next(c for c in candidates(x, y) if c.name == "SiteNet").build(gq.GenUQ, light=True)
    gq.fit(method, x, y, epochs=5, seed=0)
    shift = method.sample(x + 50, 9, seed=0) - method.sample(x, 9, seed=0)
    torch.testing.assert_close(shift, torch.full_like(shift, 50), atol=0.01, rtol=0)


def test_the_mixture_recovers_the_true_shares():
    y = torch.where(torch.rand(3000, 1) < 0.3, -2.0, 2.0) + 0.5 * torch.randn(3000, 1)
    rivals = [centre + 0.5 * torch.randn(32, 3000, 1) for centre in (-2, 2, 9)]
    scores, weights = mixture([draws - y for draws in rivals])
    assert weights == [0.3, 0.7, 0]
    assert scores == pytest.approx(
        [gq.scores.energy_score(d, y).mean().item() for d in rivals], rel=0.01
    )


def test_a_network_wins_where_ridge_cannot_and_is_calibrated():
    x = torch.randn(1400, 2)
    y = x.prod(1) + 0.2 * torch.randn(1400)
    method = gq.auto_fit(x[:400], y[:400], epochs=25, seed=0)
    assert method.notes["choice"][-1].startswith("Chose 100% GenUQ") and len(method.members) == 10
    draws = method.sample(x[400:], 300)
    assert gq.scores.crps(draws, y[400:]).mean() < 1.3 * 0.2 / torch.pi**0.5
    assert 0.85 < gq.diagnostics.coverage(draws, y[400:], 0.9) < 0.95


def test_given_validation_data_choose_too():
    x = torch.randn(100, 2)
    method = gq.auto_fit(x[:70], x[:70].sum(1), validation=(x[70:], x[70:].sum(1)), epochs=1)
    assert isinstance(method, gq.Ridge) and (method.predict(x).mean - x.sum(1)).abs().max() < 1e-3


def test_join_makes_channels_of_fields_and_scalars():
    field, last, scalar = torch.randn(5, 16), torch.randn(5, 16, 3), torch.arange(5) + 2**30
    joined = gq.join(last, scalar, field)
    assert joined.shape == (5, 5, 16) and torch.equal(joined[:, :3], last.mT.double())
    assert (joined[:, 3] == scalar[:, None]).all() and torch.equal(joined[:, 4], field.double())
    assert gq.join(torch.randn(5, 16, 9), scalar, grid=(16,)).shape == (5, 10, 16)
    assert gq.join(field, torch.randn(5, 9), scalar > 0).shape == (5, 26)
    with pytest.raises(ValueError, match=r"\[5, 4\] examples"):
        gq.join(field, scalar[1:])
