"""Forecast a day's electric load from station temperatures (GEFCom2014).

The first 80% of the days train and the last 20% test.
"""

from pathlib import Path

import numpy as np
import torch

import pyro_genuq as gq

from . import figures
from .runs import METHODS, Scores, data_file, options, report

FILE = "gefcom_load.npz"


def main(arguments: list[str] | None = None) -> None:
    parser = options(__doc__, "real_data", ["genuq"])
    parser.add_argument("--data", type=Path, required=True, help=f"a folder that holds {FILE}")
    args = parser.parse_args(arguments)
    with np.load(data_file(parser, args.data, FILE)) as file:
        u, v = (torch.as_tensor(file[key]) for key in ("u", "v"))
    cut = round(0.8 * len(u))
    args.out.mkdir(parents=True, exist_ok=True)
    figure, axes = figures.panels(len(args.methods), 3, sharey=True)
    runs: dict[int, dict[str, Scores]] = {seed: {} for seed in args.seeds}
    for seed, scores in runs.items():
        for name, row in zip(args.methods, axes, strict=True):
            torch.manual_seed(seed)
            method = METHODS[name](gq.nets.MLP(u.shape[1:], v.shape[1:])).to(args.device)
            history = gq.fit(method, u[:cut], v[:cut], epochs=args.epochs, seed=seed, progress=True)
            draws = method.sample(u[cut:], seed=seed)
            scores[name] = {
                "crps": gq.scores.crps(draws, v[cut:]).mean().item(),
                "coverage_90": gq.diagnostics.coverage(draws, v[cut:], 0.9).item(),
                "fit_seconds": history.seconds,
            }
            if seed == args.seeds[0]:
                for day, ax in zip(np.linspace(cut, len(v) - 1, 3, dtype=int), row, strict=True):
                    gq.plots.band(draws[:, day - cut], v[day], level=0.9, ax=ax)
                    ax.set(title=f"{name}, day {day}", xlabel="hour")
    figure.savefig(args.out / "bands.png")
    report(args.out, runs)
    print(f"Results are in {args.out}")


if __name__ == "__main__":
    main()
