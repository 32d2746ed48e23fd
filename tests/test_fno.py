"""A network from another package, with complex weights."""

import json

import pytest
import torch
from neuralop.models import FNO

import pyro_genuq as gq
from experiments import fno


def network():
    return FNO(n_modes=(6, 6), in_channels=1, out_channels=1, hidden_channels=8, n_layers=2)


def pairs(count, size):
    """A wave under a random gain, held at zero on two sides as the public Darcy data are."""
    x = torch.arange(size) / size
    u = torch.randn(count, 1, 1, 1) * torch.cos(2 * torch.pi * x + 0.2).expand(size, size)
    return u, torch.rand(count, 1, 1, 1) * u * (x > 0) * (x > 0)[:, None] + 3 * (x > 0)


@pytest.mark.parametrize("weights", ["auto", "fno_blocks.convs.1"])
def test_it_trains_on_a_coarse_grid_and_samples_on_a_fine_one(weights, tmp_path):
    method, fine = gq.GenUQ(network(), weights=weights, num_particles=4), pairs(3, 32)[0]
    spectral = next(p for p in method.net.parameters() if p.is_complex())
    before = spectral.detach().clone()
    history = gq.fit(method, *pairs(40, 16), epochs=3, seed=0)
    assert history.validation[-1] < history.validation[0] and not torch.equal(spectral, before)
    draws = method.sample(fine, 5, seed=1)
    assert draws.shape == (5, 3, 1, 32, 32) and (draws.std(0) > 0).all()
    gq.save(method, tmp_path / "model")
    assert torch.equal(gq.load(tmp_path / "model", net=network()).sample(fine, 5, seed=1), draws)


def test_the_experiment_scores_both_resolutions(tmp_path):
    for name, size in (("train_16", 16), ("test_16", 16), ("test_32", 32)):
        u, v = pairs(8, size)
        torch.save({"x": u[:, 0] > 0, "y": v[:, 0]}, tmp_path / f"darcy_{name}.pt")
    fno.main(
        ["--out", str(tmp_path), "--data", str(tmp_path), "--epochs", "1", "--methods", "genuq"]
    )
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert metrics["genuq/32"]["error"] == pytest.approx(metrics["genuq/16"]["error"], rel=0.5)
