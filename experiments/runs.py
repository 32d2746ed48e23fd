"""What every experiment shares: its options and its ``metrics.json``."""

import argparse
import json
from pathlib import Path
from statistics import median
from typing import Any

Scores = dict[str, float]


def options(description: str | None, name: str) -> argparse.ArgumentParser:
    """A parser with ``--out``, ``--seeds`` and ``--epochs``."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--out", type=Path, default=Path("results", name), help="output folder")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], help="one run for each")
    parser.add_argument("--epochs", type=int, help="a shorter or longer fit than the default")
    return parser


def report(out: Path, runs: dict[int, dict[str, Scores]]) -> None:
    """Print each predictor's median scores over the seeds, and write them and the runs."""
    medians = {
        name: {key: median(run[name][key] for run in runs.values()) for key in scores}
        for name, scores in next(iter(runs.values())).items()
    }
    for name, scores in medians.items():
        print(f"{name:16}", "  ".join(f"{key} {value:.4g}" for key, value in scores.items()))
    write_metrics(out, medians | {"seeds": runs})


def write_metrics(out: Path, metrics: dict[str, Any]) -> None:
    """Write ``metrics.json`` and say where the results are."""
    out.mkdir(parents=True, exist_ok=True)
    (out / "metrics.json").write_text(json.dumps(metrics, indent=2) + "\n")
    print(f"Results are in {out}")
