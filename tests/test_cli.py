import subprocess
import sys
import time

import numpy as np
import pandas
import pytest
import torch
import xarray

import pyro_genuq as gq
from pyro_genuq.cli import main

QUICK = "--epochs 2 --ensemble 2"
COMMAND = [sys.executable, "-c", "import sys; from pyro_genuq.cli import main; sys.exit(main())"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    a, b, noise = np.random.default_rng(0).normal(size=(3, 120))
    table = pandas.DataFrame({"a": a, "b": 100 * b, "y": a - 2 * b + 0.1 * noise, "z": 1000 * a})
    table.assign(site=list("pqrstu") * 20).to_csv("train.csv", sep=";", decimal=",", index=False)
    np.savez("train.npz", u=np.stack([a, b], 1), v=a * b, w=np.stack([a, b]), one=a**0)
    return table


def run(line):
    return main(line.split())


def test_columns_go_in_by_name_and_draws_come_out_in_their_units(files, capsys):
    assert run(f"fit train.csv --inputs a b --outputs y,z --groups site --out m {QUICK}") == 0
    assert "held out by group" in capsys.readouterr().out
    files[["b", "a"]].head(7).to_csv("new.csv", index=False)
    assert run("sample m new.csv -n 50 --seed 1 --out d.npz") == 0
    assert run("sample m new.csv --inputs B A -n 50 --seed 1 --out d.nc") == 0
    with np.load("d.npz") as first, xarray.open_dataset("d.nc") as second:
        np.testing.assert_array_equal(first["draws"], second["draws"])
        np.testing.assert_allclose(
            first["draws"].mean(0), files[["y", "z"]].head(7), atol=0.4, rtol=0.02
        )
    assert run("inspect m") == run("inspect train.npz") == 0
    said = capsys.readouterr().out
    assert "inputs: a, b" in said and "Chose" in said and "(2, 120)" in said


def test_the_command_is_one_call_in_python():
    assert run(f"fit train.npz --inputs w --example-axis 1 --outputs v --out m {QUICK}") == 0
    with np.load("train.npz") as file:
        own = gq.auto_fit(file["u"], file["v"], epochs=2, ensemble=2, device="cpu", seed=0)
    if not torch.cuda.is_available():
        torch.testing.assert_close(gq.load("m").state_dict(), own.state_dict())


def test_compare_ranks_the_baselines_too(tmp_path):
    assert run(f"compare train.csv --inputs a b --outputs y --out report {QUICK}") == 0
    assert list(pandas.read_csv("report/scores.csv")["method"]) == ["ridge", "genuq", "climatology"]
    assert "96 training examples" in (tmp_path / "report/report.html").read_text("utf-8")
    assert run("compare train.csv --inputs a b --outputs y --out report") == 1


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit train.npz --inputs x --outputs v --out m", "holds 'u', 'v', 'w'"),
        ("fit train.npz --inputs w --outputs v --out m", "example axis"),
        ("fit train.npz --inputs v --outputs v --out m", "both an input and an output"),
        ("fit train.csv --inputs site --outputs y --out m", "'site'"),
        ("fit empty.npz --inputs u --outputs v --out m", "is empty"),
        ("fit cut.npz --inputs u --outputs v --out m", "truncated"),
        ("fit train.npz --inputs u --outputs v --out train.csv", "--overwrite"),
        ("fit train.npz --inputs u --outputs v --out train.csv/m", "cannot be written"),
        ("fit train.npz --inputs u --outputs v --out m --device tpu9", "no device"),
        ("fit train.npz --inputs u --outputs v --out m --method best", "genuq"),
        ("fit train.npz --inputs u --out m", "--outputs"),
        ("sample train.npz train.npz --out d.npz", "not a safetensors file"),
        ("sample model train.npz --inputs u --out d.npz", "takes (examples, 3)"),
        ("sample model train.npz --inputs u --out d.txt", ".npz or .nc"),
        ("fit train.npz --inputs u --outputs v --out train.npz --overwrite", "files to read"),
        ("fit train.npz --inputs u --outputs one --out m", "same in every example"),
        ("inspect nothing.npz", "no file"),
    ],
)
def test_a_fault_is_one_line_before_any_training(line, message, tmp_path, capsys, monkeypatch):
    monkeypatch.delattr("pyro_genuq.training.trainer.Trainer.train")
    (tmp_path / "empty.npz").touch()
    (tmp_path / "cut.npz").write_bytes((tmp_path / "train.npz").read_bytes()[:900])
    gq.save(gq.GenUQ(gq.nets.MLP(3, 1)), "model")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert run(line) != 0
    (said,) = capsys.readouterr().err.splitlines()
    assert message in said and {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_killed_fit_resumes_to_the_same_weights(tmp_path):
    line = "fit train.npz --inputs u --outputs v --epochs 8 --ensemble 2 --device cpu --out"
    with subprocess.Popen([*COMMAND, *line.split(), "killed"]) as process:
        while process.poll() is None and not (tmp_path / "killed.checkpoint").exists():
            time.sleep(0.01)
        process.kill()
    assert run(f"{line} killed") == 1
    assert run(f"{line} killed --resume") == run(f"{line} whole") == 0
    first, second = (gq.load(name).state_dict() for name in ("killed", "whole"))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert not list(tmp_path.glob("*.checkpoint"))


def test_help_loads_no_numerical_library():
    code = "import sys, pyro_genuq.cli as c; c.main(['fit', '--help']); print(*sys.modules)"
    said = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "--resume" in said.stdout and not {"torch", "numpy"} & set(said.stdout.split())
