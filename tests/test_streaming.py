"""Data that stay in a file or a Dataset, and the device that they are brought to."""

import tracemalloc

import h5py
import numpy as np
import pytest
import torch
from torch.utils.data import Dataset, IterableDataset

import pyro_genuq as gq
from pyro_genuq.cli import main
from pyro_genuq.io import data_files
from pyro_genuq.training import devices, rows
from pyro_genuq.training.data import Data
from pyro_genuq.training.step import Step

X = np.random.default_rng(0).integers(0, 200, (60, 3)).astype("float32")
Y = X[:, :2] + np.random.default_rng(1).normal(size=(60, 2)).astype("float32")
Y[5::9], Y[1, 0] = np.nan, np.nan
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


class Pairs(Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index], self.y[index]


class Stream(IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch, tmp_path):
    monkeypatch.setattr(rows, "BLOCK", 100)
    monkeypatch.chdir(tmp_path)


def mapped(name, values):
    np.save(name, values)
    return np.load(f"{name}.npy", mmap_mode="r")


def small():
    torch.manual_seed(0)
    return gq.GenUQ(gq.nets.MLP(3, 2, (4,)), num_particles=2)


def fitted(*data, **options):
    history = gq.fit(method := small(), *data, epochs=1, seed=0, **options)
    return method.state_dict(), history.train, history.validation


def assert_same(first, second):
    torch.testing.assert_close(first, second, atol=0, rtol=0)


def test_a_file_or_a_dataset_gives_the_fit_of_its_arrays():
    expected, y = fitted(X, Y), mapped("y", Y)
    assert_same(fitted(mapped("columns", X.T.astype(">u2")).T, y), expected)
    assert_same(fitted(Pairs(mapped("x", X), y)), expected)
    with h5py.File("data.h5", "w") as file:
        file["x"], file["y"], file["mask"] = X, Y, Y > 50
        assert_same(
            fitted(file["x"], file["y"], mask=file["mask"], validation=Pairs(X[:20], y[:20])),
            fitted(X, Y, mask=Y > 50, validation=(X[:20], Y[:20])),
        )


def test_a_stream_is_cut_into_batches_and_needs_its_own_validation():
    method = small()
    history = gq.fit(method, Stream(), validation=Stream(), batch_size=25, epochs=1)
    assert len(history.validation) == 1 and method.num_examples == len(X)
    np.testing.assert_allclose(method.outputs.loc, np.nanmean(Y, 0), rtol=1e-5)
    with pytest.raises(ValueError, match="Give validation data, or validation=0"):
        fitted(Stream())


def test_a_mapped_file_is_never_copied_whole(monkeypatch):
    monkeypatch.setattr(rows, "BLOCK", 2**16)
    x = mapped("x", np.random.default_rng(0).random((4000, 500), "float32"))
    method = gq.Deterministic(gq.nets.MLP(500, 1, (2,)))
    gq.fit(method, x[:40], x[:40, :1], epochs=1)  # whatever is imported on first use
    tracemalloc.start()  # it sees NumPy's arrays, through which every row is read
    try:
        gq.fit(method, x, x[:, :1], validation=(x[:99], x[:99, :1]), batch_size=100, epochs=1)
        assert tracemalloc.get_traced_memory()[1] < x.nbytes / 3
    finally:
        tracemalloc.stop()


def test_the_command_streams_a_large_file_to_the_same_model(monkeypatch):
    for name, values in (("a", X[:, :2].T), ("b", X[:, 2].astype("uint8")), ("v", Y.T)):
        np.save(name, values)
    line = "fit a.npy b.npy v.npy --inputs a b --outputs v --example-axis 1 --epochs 1 --ensemble 1"
    assert main(f"{line} --device cpu --out whole".split()) == 0
    monkeypatch.setattr(data_files, "_LARGE", 200)
    monkeypatch.delattr(rows.TensorExamples, "take")
    assert main(f"{line} --device cpu --out streamed".split()) == 0
    assert_same(gq.load("streamed").state_dict(), gq.load("whole").state_dict())


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (lambda: (mapped("x", X[1:]), Y), {}, "Mismatched lengths"),
        (lambda: (mapped("x", X.astype(str)), Y), {}, "array of numbers"),
        (lambda: (mapped("x", X * 1j), Y), {}, "complex"),
        (lambda: (X, mapped("y", np.vstack([Y[1:], [0, np.inf]]))), {}, r"y\[40:60\].*\(19, 1\)"),
        (lambda: (X, mapped("y", Y)), {"mask": Y[:9] > 0}, "mask has 9 rows"),
        (lambda: (Pairs(X[:0], Y[:0]),), {}, "no examples"),
        (lambda: (Pairs([*X[1:], X[0, :2]], Y),), {}, "differ in shape"),
        (lambda: (Pairs(X, Y), Y), {}, "brings its own targets"),
        (lambda: (torch.utils.data.Subset(X, range(9)),), {}, r"\(x, y\) pairs"),
        (lambda: (X, Y), {"device": "tpu9"}, "no device 'tpu9'.*cpu"),
        (lambda: (X, Y), {"device": "cuda:99"}, "no device"),
        (lambda: (X, Y), {"device": "meta"}, "no device"),
    ],
)
def test_a_fault_is_named(data, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fitted(*data(), **options)


def test_batches_arrive_on_the_device_whatever_their_source():
    loader = torch.utils.data.DataLoader(Pairs(X, Y), 8)
    for given in ((X, Y), (mapped("x", X), Y), (loader, None)):
        data = Data(*given, None, None, "random")
        data.place(torch.device("meta"))
        batches = data.examples.training(torch.arange(20), 8)
        assert {values.device.type for batch in batches for values in batch} == {"meta"}


@needs_gpu
@pytest.mark.parametrize("way", ["data", "method", "asked", "mapped", "too large"])
def test_fit_follows_to_the_gpu(way, monkeypatch):
    method, x, y, seen, call = small(), torch.tensor(X), torch.tensor(Y), set(), Step.__call__

    def step(self, batches, rate):
        seen.update(values.device.type for batch in batches for values in batch)
        return call(self, batches, rate)

    monkeypatch.setattr(Step, "__call__", step)
    if way == "too large":
        monkeypatch.setattr(devices, "_ROOM", 0)
    if way == "method":
        method.cuda()
    data = {"data": (x.cuda(), y.cuda()), "mapped": (mapped("x", X), Y)}.get(way, (x, y))
    gq.fit(method, *data, epochs=2, device=None if way in ("data", "method") else "cuda")
    assert seen == {"cuda"} and method.sample(X, 2).is_cuda
    gq.fit(method, *data, epochs=1, device="cpu")
    assert all(values.is_cpu for values in method.state_dict().values())


@needs_gpu
def test_auto_fit_and_solvers_take_a_gpu():
    assert gq.auto_fit(X, Y, epochs=1, ensemble=2, device="cuda").device.type == "cuda"
    walls = gq.pde.Condition(lambda s: s.u)
    solver = gq.QEP(gq.pde.Problem(gq.pde.Box(x=(0, 1)), lambda s: s.u_xx + 2, [walls]))
    gq.fit(solver, device="cuda", seed=0)
    mean = solver.predict([[0.5]]).mean
    assert mean.is_cuda and mean.item() == pytest.approx(0.25, abs=1e-4)
