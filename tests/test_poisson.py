"""The stochastic Poisson simulator, its cache and its experiment."""

import json

import numpy as np
import pytest
import skfem
from hypothesis import given
from hypothesis import strategies as st
from skfem.helpers import dot, grad

from experiments import cache, poisson_solver
from experiments import poisson as experiment
from models import poisson

seeds = st.integers(0, 2**16).map(np.random.default_rng)


def manufactured(x):
    return 0.03 * (1 - x[0] ** 2 - x[1] ** 2) * np.cos(2 * x[0] + x[1])


def manufactured_forcing(disk, flux):
    """The L2 projection of div a(grad v). That jumps at the flux's kinks, so it is taken weakly."""

    @skfem.LinearForm
    def form(test, w):
        steps = 1e-20j * np.eye(2)[..., None, None]
        p = np.stack([manufactured(w.x + step).imag / 1e-20 for step in steps])
        return -dot(flux(p.reshape(2, -1)).reshape(p.shape), grad(test))

    basis = skfem.Basis(disk.mesh, skfem.ElementTriP1(), intorder=8)
    return skfem.solve(disk.mass, form.assemble(basis))


def test_the_error_falls_with_the_square_of_the_spacing():
    flux, errors = poisson.Flux(np.array([[1.0, 0.5], [-0.4, 1.2]]), np.full((2, 1), 0.01)), []
    for disk in map(poisson.disk, (0.1, 0.05, 0.025)):
        v = disk.solve(manufactured_forcing(disk, flux), flux)
        errors.append(np.sqrt(disk.weights @ (v - manufactured(disk.points.T)) ** 2))
    assert np.log2(np.divide(errors[:-1], errors[1:])) == pytest.approx([2, 2], abs=0.2)


def test_a_flux_in_its_linear_range_gives_the_closed_form():
    disk, flux = poisson.disk(0.05), poisson.Flux(np.eye(2), np.zeros((2, 1)))
    v = disk.solve(np.full(len(disk.points), 0.01), flux)
    expected = 0.01 * (np.square(disk.points).sum(1) - 1) / (4 * (poisson.CONDUCTIVITY + 1))
    np.testing.assert_allclose(v, expected, atol=3e-6)


@given(seeds)
def test_every_solve_meets_the_weak_form_that_scikit_fem_assembles(rng):
    disk = poisson.disk(0.1)
    u, flux = disk.forcing(rng), poisson.Flux.draw(rng)
    v = disk.solve(u, flux)
    assert np.linalg.norm(poisson_solver.residual(disk, u, v, flux)) < 1.01 * poisson.TOLERANCE
    assert not v[disk.mesh.boundary_nodes()].any()


@given(seeds)
def test_the_flux_is_strongly_monotone(rng):
    flux, (p, q) = poisson.Flux.draw(rng), 0.05 * rng.standard_normal((2, 2, 50))
    gain = ((flux(p) - flux(q)) * (p - q)).sum(0) / ((p - q) ** 2).sum(0)
    assert gain.min() > poisson.CONDUCTIVITY - 1e-12


def test_most_draws_are_far_from_linear():
    disk, rng, gaps = poisson.disk(0.1), np.random.default_rng(0), []
    for _ in range(100):
        u, flux = disk.forcing(rng), poisson.Flux.draw(rng)
        v, linear = disk.solve(u, flux), 1e4 * disk.solve(1e-4 * u, flux)
        gaps.append(np.linalg.norm(v - linear) / np.linalg.norm(v))
    assert np.quantile(gaps, 0.2) > 0.1


def test_the_mesh_and_the_forcing_are_as_stated():
    mesh = poisson.disk(poisson.SPACING).mesh
    assert np.hypot(*np.diff(mesh.p[:, mesh.facets], axis=1)).mean() == pytest.approx(0.025, 0.03)
    disk, rng = poisson.disk(0.25), np.random.default_rng(0)
    u = np.stack([disk.forcing(rng) for _ in range(10_000)])
    gaps = np.square(disk.points[:, None] - disk.points).sum(-1)
    np.testing.assert_allclose(u.T @ u / len(u), 0.04 * np.exp(-6.25 * gaps), atol=0.002)


def test_the_cache_resumes_and_never_serves_another_simulator(tmp_path):
    calls = []

    def simulator(index, gain=1):
        calls.append(index)
        return np.full(3, gain * (index + 1.0)), np.zeros((2, 2))

    cache.simulated(simulator, 50, tmp_path, "it")
    calls.clear()
    u, v = cache.simulated(simulator, 60, tmp_path, "it")
    assert calls == [0, *range(50, 60)] and v.shape == (60, 2, 2)
    assert u[:, 0].tolist() == list(range(1, 61))
    assert cache.simulated(lambda index: simulator(index, 2), 50, tmp_path, "it")[0][-1, 0] == 100


def test_the_experiments_write_their_results(tmp_path, monkeypatch):
    sizes = {"SPACING": 0.08, "PAIRS": 60, "INPUTS": 2, "DRAWS": 64, "TRUE_DRAWS": 24}
    for name, value in sizes.items():
        monkeypatch.setattr(experiment, name, value)
    experiment.main(["--out", str(tmp_path), "--cache", str(tmp_path), "--epochs", "1"])
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert metrics["genuq"]["red"] > metrics["independent_gaussians"]["red"]
    boundary = poisson.disk(0.08).mesh.boundary_nodes()
    with np.load(tmp_path / "draws.npz") as draws:
        for name in ("truth", "genuq", "mean_field"):
            assert draws[name].any() and not draws[name][..., boundary].any()
    assert len(list(tmp_path.glob("figure_*.png"))) == 3
    monkeypatch.setattr(poisson, "SPACING", 0.2)
    poisson_solver.main(["--out", str(tmp_path)])
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert max(metrics[name]["worst_residual"] for name in ("ours", "newton")) < 1.01e-8
