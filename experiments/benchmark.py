"""Milliseconds for each interface of each method and solver, and for scores beside scoringrules."""

import argparse
import json
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import pandas
import scoringrules
import torch
from pyro.infer import SVI, Predictive
from pyro.optim import PyroOptim

import pyro_genuq as gq
from models import burgers
from pyro_genuq.solvers import Solver

from .pdes import SOLVERS
from .runs import METHODS, Scores, Wrapper

BATCH, DRAWS = 32, 100


def milliseconds(call: Callable[[], Any], repeats: int) -> float:
    """The median time of a call, after one that warms it up."""

    def finished() -> None:
        call()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()

    finished()
    return 1000 * median(timeit.repeat(finished, number=1, repeat=repeats))


def method_times(wrap: Wrapper, points: int, repeats: int, device: str) -> Scores:
    """One batch of fields through each interface, on the default MOR-Physics network."""
    method, (u, v) = (
        wrap(gq.nets.MORPhysics()).to(device),
        torch.randn(2, BATCH, points, device=device),
    )
    method.normalize(u, v)
    svi = SVI(method.model, method.guide, PyroOptim(torch.optim.Adam, {"lr": 1e-4}), method.loss)
    predictive = Predictive(method.model, guide=method.guide, num_samples=DRAWS, parallel=True)
    calls: dict[str, Callable[[], Any]] = {
        "SVI.step": partial(svi.step, u, v),
        "sample": partial(method.sample, u, DRAWS),
        "Predictive": torch.no_grad()(lambda: predictive(u)),
        "compare": partial(gq.compare, {"it": method}, u, v, num_samples=DRAWS),
        "to_arviz": partial(gq.to_arviz, method, u, v, num_samples=DRAWS),
    }
    return {name: milliseconds(call, repeats) for name, call in calls.items()}


def solver_times(solver: Solver, points: int, repeats: int) -> Scores:
    """A trained solver through each interface."""
    x = solver.problem.domain.interior(points).to(solver.device)
    svi = SVI(solver.model, solver.guide, PyroOptim(torch.optim.Adam, {"lr": 1e-6}), solver.loss)
    predictive = Predictive(solver.model, guide=solver.guide, num_samples=DRAWS, parallel=True)
    calls: dict[str, Callable[[], Any]] = {
        "predict": partial(solver.predict, x, DRAWS),
        "sample": partial(solver.sample, x, DRAWS),
        "Predictive": partial(predictive, x),
        "compare": partial(gq.compare, {"it": solver}, x, x[:, 0], num_samples=DRAWS),
        "to_arviz": partial(gq.to_arviz, solver, x, num_samples=DRAWS),
        "SVI.step": svi.step,
    }
    return {name: milliseconds(call, repeats) for name, call in calls.items()}


def score_times(points: int, repeats: int, device: str) -> dict[str, Scores]:
    """Our scores and those of scoringrules' NumPy back end, on the same draws."""
    draws, y = torch.randn(DRAWS, BATCH, points), torch.randn(BATCH, points)
    arrays, draws, y = (y.numpy(), draws.numpy()), draws.to(device), y.to(device)
    calls = {
        "ours": {
            "energy_score": partial(gq.scores.energy_score, draws, y),
            "crps": partial(gq.scores.crps, draws, y),
        },
        "scoringrules": {
            "energy_score": partial(scoringrules.es_ensemble, *arrays, m_axis=0, estimator="fair"),
            "crps": partial(scoringrules.crps_ensemble, *arrays, m_axis=0, estimator="pwm"),
        },
    }
    return {
        source: {name: milliseconds(call, repeats) for name, call in scores.items()}
        for source, scores in calls.items()
    }


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results/benchmark"), help="output folder")
    parser.add_argument("--points", type=int, nargs="+", default=[128, 1280], help="grid sizes")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args(arguments)
    trained = {name: build(burgers.problem()).to(args.device) for name, build in SOLVERS.items()}
    gq.fit(trained["qep"], seed=0)  # it sets the size; a network costs the same before training
    metrics = {}
    for points in args.points:
        methods = {
            name: method_times(wrap, points, args.repeats, args.device)
            for name, wrap in METHODS.items()
        }
        solvers = {name: solver_times(s, 10 * points, args.repeats) for name, s in trained.items()}
        scores = score_times(points, args.repeats, args.device)
        metrics[points] = methods | solvers | scores
        for table, count in ((methods, points), (solvers, 10 * points), (scores, points)):
            print(f"{count} points\n{pandas.DataFrame(table).T.round(1)}\n", flush=True)
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "metrics.json").write_text(json.dumps(metrics, indent=2) + "\n")


if __name__ == "__main__":
    main()
