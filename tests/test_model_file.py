import json
import os
import shutil
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from kept_files import EXPECTED, FOLDER, METHODS, SOLVERS, fitted_through, opened, queries
from torch import nn

import pyro_genuq as gq
from pyro_genuq.cli import main
from pyro_genuq.io.model_file import read
from pyro_genuq.methods import Predictor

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


@given(st.floats(0, 1, exclude_max=True), st.integers(0, 7))
def test_a_flipped_bit_is_named_unless_it_changes_nothing(saved, share, bit):
    content, path = bytearray(saved[1].read_bytes()), saved[1].with_name("flipped")
    content[int(share * len(content))] ^= 1 << bit
    path.write_bytes(content)
    try:
        method = gq.load(path)
    except ValueError as error:
        assert str(path) in str(error)
    else:
        torch.testing.assert_close(method.state_dict(), saved[0].state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "change",
    [
        {"method": "eval"},
        {"method": ["GenUQ"]},
        {"net": "__import__"},
        {"net_settings": {"net": 3}},
        {"members": "ab"},
        {"settings": None},
        {"notes": 3},
        {"format_version": float("inf")},
    ],
    ids=str,
)
def test_a_header_that_save_did_not_write_is_named(saved, change, tmp_path):
    (header, state), path = read(saved[1]), tmp_path / "odd.safetensors"
    safetensors.torch.save_file(state, path, {"pyro_genuq": json.dumps(header | change)})
    with pytest.raises(ValueError, match=r"odd\.safetensors"):
        gq.load(path)
    assert main(["inspect", str(path)]) in (0, 1)


def test_a_pickle_is_never_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save(Trap(), path := tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="not a safetensors file"):
        gq.load(path)
    with pytest.raises(ValueError, match="not a safetensors file"):
        fitted_through(path)
    assert list(tmp_path.iterdir()) == [path]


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
    method = gq.load(FOLDER / "version_1.safetensors")
    draws = method.sample(torch.zeros(1, 1), 3, seed=0).flatten().tolist()
    assert draws == pytest.approx([-2.4471, -0.5092, -0.7763], abs=1e-3)


def assert_predicts_as_it_did(method, name, rounding=1e-4):
    """Within six standard errors, so that any random stream and any blocks will do."""
    found, kept = method.predict(queries(name), 10_000), json.loads(EXPECTED.read_text())[name]
    mean, std = (found.mean.new_tensor(kept[key]) for key in ("mean", "std"))
    assert ((found.mean - mean).abs() <= 0.07 * std + rounding).all()
    assert ((found.std - std).abs() <= 0.1 * std + rounding / 100).all()


@pytest.mark.parametrize("name", [*METHODS, *SOLVERS])
def test_a_kept_file_predicts_what_it_predicted(name):
    assert_predicts_as_it_did(opened(name), name)


def test_a_kept_checkpoint_resumes_to_the_end_of_the_unbroken_fit(tmp_path):
    torch.manual_seed(1)  # other starting weights, which only the checkpoint can replace
    method = fitted_through(shutil.copy(FOLDER / "checkpoint.safetensors", tmp_path))
    assert_predicts_as_it_did(method, "checkpoint", rounding=5e-3)


def test_a_file_of_every_kind_is_kept():
    headers = [read(FOLDER / f"{name}.safetensors")[0] for name in (*METHODS, *SOLVERS)]
    kept = {header.get(key) for header in headers for key in ("method", "net")}
    public = {name for name in gq.__all__ if name in Predictor.kinds | gq.QEP.kinds}
    assert kept >= public | set(gq.nets.__all__)
    assert opened("qep_patches").patchwork is not None and opened("qep").patchwork is None
