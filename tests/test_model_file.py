import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import pyro_genuq as gq

X = torch.linspace(-1, 1, 36).reshape(4, 9)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    method = gq.GenUQ(gq.nets.MORPhysics(width=4, depth=1), weights="random", fraction=0.2)
    gq.fit(method, X, X.cos(), epochs=2, seed=0)
    path = tmp_path_factory.mktemp("saved") / "model.safetensors"
    gq.save(method, path)
    return method, path


def test_a_new_process_gives_the_same_draws(saved):
    method, path = saved
    draws = f"gq.load(r'{path}').sample({X.tolist()}, 3, seed=5)"
    code = f"import pyro_genuq as gq; print({draws}.tolist())"
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout
    assert json.loads(output) == method.sample(X.tolist(), 3, seed=5).tolist()


@given(st.floats(0, 1, exclude_max=True))
def test_a_file_cut_anywhere_is_named(saved, share):
    content, path = saved[1].read_bytes(), saved[1].with_name("cut")
    path.write_bytes(content[: int(share * len(content))])
    with pytest.raises(ValueError, match="truncated"):
        gq.load(path)


def test_foreign_and_newer_files_are_named(tmp_path):
    path = tmp_path / "model"
    torch.save({"a": X}, path)
    with pytest.raises(ValueError, match="not a safetensors file"):
        gq.load(path)
    safetensors.torch.save_file({"a": X}, path)
    with pytest.raises(ValueError, match=r"not a model file"):
        gq.load(path)
    safetensors.torch.save_file({"a": X}, path, {"pyro_genuq": '{"format_version": 999}'})
    with pytest.raises(ValueError, match="Upgrade"):
        gq.load(path)


def test_a_users_network_must_be_given_and_must_match(tmp_path):
    gq.save(gq.GenUQ(nn.Linear(9, 2)), tmp_path / "model")
    with pytest.raises(ValueError, match=r"net=Linear"):
        gq.load(tmp_path / "model")
    with pytest.raises(ValueError, match="not the network that was saved"):
        gq.load(tmp_path / "model", net=nn.Linear(9, 3))


def test_a_failed_write_keeps_the_earlier_file(saved, tmp_path, monkeypatch):
    path = tmp_path / "model"
    path.write_text("earlier")

    def full(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        gq.save(saved[0], path)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "earlier"


def test_a_file_of_version_1_gives_the_draws_that_it_gave():
    method = gq.load(Path(__file__).parent / "files/version_1.safetensors")
    draws = method.sample(torch.zeros(1, 1), 3, seed=0).flatten().tolist()
    assert draws == pytest.approx([-2.4471, -0.5092, -0.7763], abs=1e-3)
