"""What every experiment shares: its methods, its options and its ``metrics.json``."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from statistics import median

from torch import nn

import pyro_genuq as gq
from pyro_genuq.methods import Method

type Scores = dict[str, float]
type Wrapper = Callable[[nn.Module], Method]
METHODS: dict[str, Wrapper] = {
    "genuq": gq.GenUQ,
    "mean_field": gq.MeanField,
    "full_covariance": gq.FullCovariance,
    "flow": gq.Flow,
    "dropout": gq.Dropout,
    "noise_input": gq.NoiseInput,
    "deterministic": gq.Deterministic,
}


def options(
    description: str | None,
    name: str,
    methods: list[str] | None = None,
    trains: bool = True,
    simulates: bool = False,
) -> argparse.ArgumentParser:
    """A parser with ``--out``, ``--seeds``, and whichever other shared options apply."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--out", type=Path, default=Path("results", name), help="output folder")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], help="one run for each")
    if trains:
        parser.add_argument("--epochs", type=int, help="a shorter or longer fit than the default")
    if methods:
        parser.add_argument("--methods", nargs="+", choices=METHODS, default=methods)
        parser.add_argument("--device", default="cpu", help="where the methods train")
    if simulates:
        default = Path("results/cache")
        parser.add_argument("--cache", type=Path, default=default, help="folder of simulated data")
    return parser


def data_file(parser: argparse.ArgumentParser, folder: Path, name: str) -> Path:
    """The file of that name in or below ``folder``."""
    return next(folder.rglob(name), None) or parser.error(
        f"there is no {name} in or below {folder}"
    )


def report(out: Path, runs: dict[int, dict[str, Scores]]) -> dict[str, Scores]:
    """Print and return each predictor's median scores over the seeds. Write them and the runs."""
    medians = {
        name: {key: median(run[name][key] for run in runs.values()) for key in scores}
        for name, scores in next(iter(runs.values())).items()
    }
    for name, scores in medians.items():
        print(
            name.ljust(max(map(len, medians))),
            "  ".join(f"{key} {value:.4g}" for key, value in scores.items()),
        )
    (out / "metrics.json").write_text(json.dumps(medians | {"seeds": runs}, indent=2) + "\n")
    return medians
