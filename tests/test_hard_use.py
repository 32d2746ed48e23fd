"""Awkward data, full disks and killed writers."""

import os
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from kept_files import FOLDER, X, Y, fitted_through, genuq, mlp, opened

import pyro_genuq as gq
from pyro_genuq import writing
from pyro_genuq.contest import set_aside
from pyro_genuq.io.draws_file import write_draws
from pyro_genuq.training.data import Data


def draws(x, y, kind=lambda: genuq(mlp())):
    torch.manual_seed(0)
    gq.fit(method := kind(), x, y, epochs=2, seed=0)
    return method.sample(x, 20, seed=0)


@pytest.mark.parametrize("scale", [2.0**-27, 2.0**27])
def test_tiny_and_huge_units_give_the_same_draws(scale):
    torch.testing.assert_close(draws(scale * X, scale * Y) / scale, draws(X, Y), atol=1e-2, rtol=0)


def test_strided_and_read_only_arrays_give_the_same_draws():
    x, y = X.flip(0).numpy()[::-1], np.asfortranarray(Y)
    x.flags.writeable = y.flags.writeable = False
    assert torch.equal(draws(x, y), draws(X, Y))


def test_another_fit_leaves_a_method_as_it_was():
    gq.fit(first := genuq(mlp()), X, Y, epochs=2, seed=0)
    before = first.sample(X, 20, seed=0)
    draws(X, -Y)
    assert torch.equal(first.sample(X, 20, seed=0), before)


@pytest.mark.parametrize("kind", [lambda: genuq(mlp()), gq.Ridge], ids=["genuq", "ridge"])
def test_constant_outputs_are_repeated_and_heavy_tails_stay_finite(kind):
    assert (draws(X, torch.full_like(Y, 3.7), kind) == 3.7).all()
    assert draws(X, torch.empty_like(Y).cauchy_() ** 3, kind).isfinite().all()


def test_one_example_and_none_are_named():
    method = genuq(mlp())
    for call in (gq.auto_fit, lambda *data: gq.fit(method, *data)):
        with pytest.raises(ValueError, match=r"One example.*Give more"):
            call(X[:1], Y[:1])
        with pytest.raises(ValueError, match="no examples"):
            call(X[:0], Y[:0])
    with pytest.warns(gq.CalibrationWarning, match="One example"):
        gq.fit(method, X[:1], Y[:1], validation=0, epochs=1)
    for call in (method.sample, method.predict, lambda x: gq.compare({"m": method}, x, x)):
        with pytest.raises(ValueError, match="no examples"):
            call(X[:0])


def test_scattered_copies_are_held_out_together():
    source = torch.randperm(400) % 100
    x, y = torch.randn(100, 3)[source], torch.randn(100)[source]
    data = Data(x, y, None, None, "auto")
    for train, held in data.folds(1) + data.folds(5):
        assert not torch.isin(source[held], source[train]).any()
    (_, train), (_, test), _, how = set_aside(x, y, 0.2, "auto", seed=0)
    assert "copies" in how and not torch.isin(test, train).any()
    assert Data(x, y, None, None, "random").describe() == "at random"


def test_discrete_rows_that_repeat_by_chance_are_not_copies():
    x, y = torch.randint(4, (400, 2)).float(), torch.randint(3, (400,)).float()
    assert Data(x, y, None, None, "auto").describe() == "at random"


@contextmanager
def full_disk(room):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def write_ones(path):
    write_draws(path, {"draws": np.ones((100, 10, 3))})


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("model", lambda path: gq.save(opened("genuq"), path)),
        ("checkpoint", fitted_through),
        ("draws.npz", write_ones),
        ("draws.nc", write_ones),
        ("solution.vtu", lambda path: gq.to_vtk(opened("qep"), path, resolution=500)),
    ],
)
def test_a_full_disk_is_named_and_keeps_the_earlier_file(name, write, tmp_path):
    earlier, path = (FOLDER / "checkpoint.safetensors").read_bytes(), tmp_path / name
    write(path)  # imports what it needs while there is room
    size = path.stat().st_size
    path.write_bytes(earlier)
    for room in (0, size // 2, size - 100):
        with pytest.raises(OSError, match=f"{name} could not be.*Free some"), full_disk(room):
            write(path)
        assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == earlier


def test_the_next_write_removes_what_a_killed_writer_left(tmp_path):
    code = """
import os, sys
from pyro_genuq.writing import replacing
with replacing(sys.argv[1]):
    os._exit(9)
"""
    with writing.replacing(tmp_path / "slow") as live:
        subprocess.run([sys.executable, "-c", code, tmp_path / "killed"], check=False)
        assert len(list(tmp_path.iterdir())) == 2
        writing.write_atomically(tmp_path / "next", b"")
        assert set(tmp_path.iterdir()) == {live, tmp_path / "next"}
    elsewhere = tmp_path / live.name.replace(writing._host(), "0", 1)
    elsewhere.touch()
    writing.write_atomically(tmp_path / "next", b"")
    os.utime(elsewhere, (0, 0))  # raises if it was removed while it was new
    writing.write_atomically(tmp_path / "next", b"")
    assert not elsewhere.exists()
