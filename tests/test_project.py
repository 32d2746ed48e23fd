"""The docs' code, the experiments and the import, as a user meets them."""

import json
import re
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import matplotlib
import numpy as np
import pytest
import torch
from matplotlib import pyplot
from scipy.io import savemat

import pyro_genuq as gq
from experiments import (
    collocation,
    conformal,
    elu,
    hard_pdes,
    operators,
    outliers,
    overview,
    pdes,
    periodic_study,
    q_sweep,
    real_data,
    sensitivity,
    viscosity,
)
from experiments.runs import METHODS
from models import advection, burgers, periodic
from models import elu as elu_model

ROOT = Path(__file__).parents[1]
PAGES = [
    p
    for p in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in p.read_text("utf-8")
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_in_the_docs_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    names = {}
    exec("".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)), names)
    pyplot.close("all")
    assert "gq" in names


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\(docs/([\w-]+\.md)", (ROOT / "README.md").read_text("utf-8")))
    assert listed >= {page.name for page in ROOT.glob("docs/*.md")}


def test_importing_changes_no_global_state_and_leaves_slow_libraries_out():
    code = """
import importlib, os, pkgutil, random, sys, numpy, pyro, torch
def state():
    seeds = torch.get_rng_state().tolist(), repr(numpy.random.get_state()), random.getstate()
    modes = torch.get_default_dtype(), torch.get_num_threads(), torch.is_grad_enabled()
    stored = list(pyro.get_param_store().keys())
    return seeds, modes, pyro.settings.get(), stored, os.environ.get("MPLBACKEND")
before = state()
from pyro_genuq import *
print(state() == before, {"arviz", "matplotlib", "pandas", "zuko"} & set(sys.modules))
import matplotlib, pyro_genuq
matplotlib.use("svg")
style = dict(matplotlib.rcParams)
for module in pkgutil.walk_packages(pyro_genuq.__path__, "pyro_genuq."):
    importlib.import_module(module.name)
print(state() == before, dict(matplotlib.rcParams) == style)
"""
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert result.stdout.splitlines() == ["True set()", "True True"]


def test_the_inputs_have_the_stated_covariance():
    u = periodic.inputs(20000)
    expected = torch.exp(4 * (torch.cos(periodic.GRID) - 1))
    torch.testing.assert_close((u[:, :1] * u).mean(0), expected, atol=0.03, rtol=0)


def test_the_operators_match_closed_forms():
    x = periodic.GRID
    v = elu_model.operator((x.sin() - 3).expand(5000, -1))  # below the kink: exp(u + a) u'
    expected = (np.e - 1) * (x.sin() - 3).exp() * x.cos()
    torch.testing.assert_close(v.mean(0), expected, atol=2e-3, rtol=0)
    distances = -advection.operator(x.sin().expand(5000, -1))[:, 0].asin()
    assert (distances < 0).float().mean().item() == pytest.approx(0.35, abs=0.02)
    assert distances.abs().mean().item() == pytest.approx(0.4, abs=0.01)


@pytest.fixture
def briefly(tmp_path, monkeypatch):
    for name, value in {"PAIRS": 40, "INPUTS": 2, "DRAWS": 16}.items():
        monkeypatch.setattr(periodic_study, name, value)
    return ["--out", str(tmp_path), "--epochs", "1"]


def test_the_elu_experiment_writes_every_method(briefly, tmp_path):
    elu.main(briefly)
    metrics, draws = (
        json.loads((tmp_path / "metrics.json").read_text()),
        np.load(tmp_path / "draws.npz"),
    )
    with draws:
        assert all(draws[name].shape == draws["truth"].shape == (16, 2, 128) for name in METHODS)
    assert all(metrics[name]["red"] > metrics["best_gaussian"]["red"] for name in METHODS)
    assert len(list(tmp_path.glob("figure_*.png"))) == 3


def test_the_readmes_figure_is_drawn(briefly, tmp_path, monkeypatch):
    monkeypatch.setattr(gq, "QEP", partial(gq.QEP, inducing_points=50))
    with pytest.warns(gq.UnresolvedWarning):
        overview.main(briefly)
    assert (tmp_path / "overview.png").exists()


def test_the_other_experiments_write_their_metrics(briefly, tmp_path, monkeypatch):
    def metrics(folder=""):
        return json.loads((tmp_path / folder / "metrics.json").read_text())

    operators.main(briefly)
    assert metrics("advection")["genuq"]["red"] > 0 < metrics("diffusion")["genuq"]["red"]
    np.savez(tmp_path / "tiny.npz", u=torch.rand(30, 4, 3), v=torch.rand(30, 4))
    real_data.main([*briefly, "--data", str(tmp_path), "--sets", "tiny", "--fits", *real_data.FITS])
    assert all(0 < metrics()[f"tiny/{name}"]["crps"] < 1 for name in real_data.FITS)
    np.savez(tmp_path / conformal.FILE, u=torch.rand(300, 2), v=torch.rand(300, 4))
    monkeypatch.setattr(conformal, "SPLITS", 5)
    conformal.main([*briefly, "--data", str(tmp_path)])
    assert 0.8 < metrics()["band"]["coverage"] < 0.97
    monkeypatch.setattr(sensitivity, "WEIGHT_SHARES", (0.001,))
    monkeypatch.setattr(sensitivity, "DRAWS", 16)
    sensitivity.main(briefly)
    assert len(metrics()["seeds"]["0"]) == 4


@pytest.fixture
def metrics(tmp_path):
    def run(experiment, *arguments):
        experiment.main(["--out", str(tmp_path), "--seeds", "0", *arguments])
        return json.loads((tmp_path / "metrics.json").read_text())

    matplotlib.use("agg")
    return run


@pytest.mark.filterwarnings("ignore::pyro_genuq.UnresolvedWarning")
def test_the_pde_experiments_write_their_metrics(metrics, tmp_path, monkeypatch):
    found = metrics(pdes, "--problems", "elliptic", "--solvers", "qep", "pinn", "--epochs", "2")
    assert found["elliptic/qep"]["error"] < 1e-6 < found["elliptic/pinn"]["error"]
    assert (tmp_path / "elliptic.csv").read_text().splitlines()[1].startswith("qep,")
    monkeypatch.setattr(q_sweep, "QS", (1.0,))
    monkeypatch.setattr(q_sweep, "COUNTS", (200,))
    found = metrics(q_sweep, "--problems", "burgers")
    assert found["burgers/joint/q=1.0"]["error"] < 0.027 and (tmp_path / "convergence.png").exists()


@pytest.mark.filterwarnings("ignore::pyro_genuq.UnresolvedWarning")
def test_the_studies_of_data_and_size_write_their_metrics(metrics, monkeypatch):
    monkeypatch.setitem(outliers.SOLVERS, "q=2", partial(outliers.SOLVERS["q=2"], budget=2000))
    found = metrics(outliers, "--problems", "elliptic")
    assert 5 * found["elliptic/5%/pointwise"]["error"] < found["elliptic/5%/q=2"]["error"]
    assert 0.09 < metrics(viscosity)["viscosity"]["lower"] < 0.11
    found = metrics(collocation, "--inducing-points", "200", "--points", "3000")
    assert found["3000"]["error"] < 0.03 < found["3000"]["peak_gb"]


def test_the_hard_problems_are_scored_on_published_solutions(metrics, tmp_path, monkeypatch):
    monkeypatch.setitem(hard_pdes.CASES, "shock", replace(hard_pdes.CASES["shock"], resolution=50))
    x, t = torch.linspace(-1, 1, 40).double(), torch.linspace(0, 1, 7).double()
    u = burgers.truth(torch.cartesian_prod(x, t), 0.01 / torch.pi).view(40, 7)
    savemat(tmp_path / "burgers_shock.mat", {"x": x[:, None], "t": t[:, None], "usol": u})
    found = metrics(hard_pdes, "--problems", "shock", "--budgets", "500", "--data", str(tmp_path))
    assert found["shock/burgers_shock.mat"]["error"] < 2.4e-4 < found["shock/budget=500"]["error"]
