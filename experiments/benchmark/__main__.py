"""Measure speed and memory beside peers, print each figure by its target, and write them all."""

import argparse
import json
import os
import platform
import warnings
from importlib import import_module
from pathlib import Path
from typing import Any

import pyro
import torch

import pyro_genuq as gq

from .findings import Options, Table, Target
from .meters import Stopwatch

# Each is a file here with a function run(options), imported only if it is asked for.
PARTS = [
    "steps",
    "scores",
    "interfaces",
    "scaling",
    "memory",
    "command",
    "engression",
    "pinn",
    "processes",
]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m experiments.benchmark", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results/benchmark"), help="output folder")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--data", type=Path, help="a folder with the regression sets' .npz files")
    parser.add_argument("--device", default="cpu", help="for all but engression and processes")
    parser.add_argument("--repeats", type=int, default=3, help="scales the rounds of each timing")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="for whole fits")
    args = parser.parse_args(arguments)
    options = Options(torch.device(args.device), args.repeats, args.seeds, args.data)
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    if options.device.type == "cuda":
        if not torch.cuda.is_available():
            parser.error("torch finds no GPU")
        torch.cuda.set_device(options.device.index or 0)
    args.out.mkdir(parents=True, exist_ok=True)
    metrics: dict[str, Any] = {"machine": _machine(options.device)}
    print(*(f"{key} {value}" for key, value in metrics["machine"].items()), sep=", ")
    targets = []
    for name in args.parts:
        print(f"\n== {name}", flush=True)
        watch, found = Stopwatch(), _run(name, options)
        print(f"{name} took {watch.seconds():.0f} s.")
        targets += [each for each in found if isinstance(each, Target)]
        metrics[name] = {
            "tables": {each.title: each.record() for each in found if isinstance(each, Table)},
            "targets": {each.title: each.record() for each in found if isinstance(each, Target)},
            "notes": [each for each in found if isinstance(each, str)],
            "seconds": watch.seconds(),
        }
        (args.out / "metrics.json").write_text(json.dumps(metrics, indent=2) + "\n")
    print("\n== targets", *targets, sep="\n")


def _run(part: str, options: Options) -> list[Table | Target | str]:
    """Print a part's findings as they come."""
    torch.manual_seed(options.seeds[0])
    found = []
    with warnings.catch_warnings(), pyro.get_param_store().scope():
        # Short fits earn these, and they do not bear on speed.
        for category in (gq.CalibrationWarning, gq.MissingValueWarning, gq.UnresolvedWarning):
            warnings.simplefilter("ignore", category)
        for finding in import_module(f".{part}", __package__).run(options):
            print(finding, flush=True)
            found.append(finding)
    return found


def _machine(device: torch.device) -> dict[str, Any]:
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else str(device),
        "architecture": platform.machine(),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "python": platform.python_version(),
        "torch": torch.__version__,
        "pyro": pyro.__version__,
    }


if __name__ == "__main__":
    main()
