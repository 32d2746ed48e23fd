"""Requests that cannot fit, on a machine that is said to have little memory."""

import sys
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from kept_files import FOLDER, POINTS, X, boundary_layer, opened

import pyro_genuq as gq
from pyro_genuq import memory
from pyro_genuq.cli import main

CPU = torch.device("cpu")


@pytest.fixture
def megabyte(monkeypatch):
    monkeypatch.setattr(memory, "_SMALL", 0)
    monkeypatch.setattr(memory, "available", lambda device: 10**6)


REQUESTS = {
    "sample": lambda m: m.sample(X, 1000),
    "few draws": lambda m: m.sample(X.repeat(500, 1), 2),
    "quantity": lambda m: m.sample(X[:1], 10**5, quantity=lambda v: v.amax(1)),
    "predict draws": lambda m: m.predict(X[:1], 10**5),
    "predict inputs": lambda m: m.predict(X.repeat(20, 1)),
    "probability": lambda m: m.probability(X[:1], lambda v: v > 0, 10**5),
    "compare": lambda m: gq.compare({"m": m}, X, X, num_samples=10**4),
    "to_arviz": lambda m: gq.to_arviz(m, X, X),
}


@pytest.mark.parametrize("name", ["genuq", "mean_field", "ensemble", "ridge"])
@pytest.mark.parametrize("request_", REQUESTS)
def test_a_method_refuses_before_it_draws_a_block(name, request_, megabyte, monkeypatch):
    method = opened(name)
    blocks = method.blocks

    def probe_only(x, count):
        assert len(x) == 1 and count <= 2
        return blocks(x, count)

    monkeypatch.setattr(method, "blocks", probe_only)
    with pytest.raises(ValueError, match=r"GB of memory.*Lower num_samples"):
        REQUESTS[request_](method)


def test_blocks_are_not_joined_into_more_than_fits(megabyte, monkeypatch):
    monkeypatch.setattr("pyro_genuq.methods.ridge._BLOCK", 1000)
    with pytest.raises(ValueError, match=r"result of shape \(100, 48, 80\)"):
        opened("ridge").sample(X, 100, quantity=lambda v: v.repeat(1, 10))


@pytest.mark.parametrize("name", ["genuq", "mean_field", "ensemble"])
def test_too_many_draws_of_the_weights_are_refused(name, megabyte):
    with pytest.raises(ValueError, match="Lower num_samples"):
        opened(name).sample_weights(10**6)


def test_the_weights_count_towards_an_export(megabyte):
    method = opened("mean_field")
    assert len(method.sample(X[:1], 4000)) == 4000
    with pytest.raises(ValueError, match="with their weights"):
        gq.to_arviz(method, X[:1], num_samples=4000)


def test_a_request_that_fits_draws_what_it_would_draw_unchecked(monkeypatch):
    def draws():
        torch.manual_seed(0)
        return method.sample(X, 1000)

    method = opened("genuq")
    checked = draws()
    monkeypatch.setattr("pyro_genuq.methods.predictor._PROBED", sys.maxsize)
    assert torch.equal(draws(), checked)


@pytest.mark.parametrize("name", ["qep", "bayesian_pinn"])
def test_a_solver_refuses_draws_and_weights(name, megabyte):
    solver = opened(name)
    requests = [
        lambda: solver.sample(POINTS.repeat(100, 1)),
        lambda: solver.predict(POINTS.repeat(1000, 1), 2),
        lambda: solver.sample_latents(10**5),
        lambda: gq.to_arviz(solver, POINTS, num_samples=10**5),
    ]
    for request in requests:
        with pytest.raises(ValueError, match="Lower num_samples"):
            request()


def test_an_oversized_solver_is_not_built(megabyte):
    with pytest.raises(ValueError, match=r"GB of memory.*Lower inducing_points"):
        gq.QEP(boundary_layer(0.2), inducing_points=300)


def test_the_command_names_its_own_option(megabyte, tmp_path, capsys):
    np.savez(data := tmp_path / "new.npz", u=X)
    model, out = FOLDER / "genuq.safetensors", tmp_path / "draws.npz"
    assert main(["sample", str(model), str(data), "--inputs", "u", "--out", str(out)]) == 1
    assert "Lower --num-samples" in capsys.readouterr().err and not out.exists()


def test_the_tightest_limit_of_the_machine_and_the_control_groups_holds(tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1000))
    monkeypatch.setattr(memory, "_OWN_GROUP", tmp_path / "own")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    assert memory.available(CPU) == 1000
    (tmp_path / "own").write_text("0::/job/step\n")
    for group, limit in (("job", 500), ("job/step", "max")):
        (tmp_path / group).mkdir()
        (tmp_path / group / "memory.max").write_text(f"{limit}\n")
        (tmp_path / group / "memory.stat").write_text("anon 100\nfile 350\nshmem 20\n")
    assert memory.available(CPU) == 380


def test_a_gpu_counts_its_free_and_its_cached_memory(monkeypatch):
    for name, value in {
        "mem_get_info": (50, 999),
        "memory_reserved": 30,
        "memory_allocated": 10,
    }.items():
        monkeypatch.setattr(torch.cuda, name, lambda device, value=value: value)
    assert memory.available(torch.device("cuda")) == 70
