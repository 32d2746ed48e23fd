"""Forecast a day's electric load from station temperatures (GEFCom2014).

The first 80% of the days train and the last 20% test.
"""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import pyro_genuq as gq

from . import figures
from .runs import Scores, options, report

FILE = "gefcom_load.npz"


def scores(draws: Tensor, v: Tensor) -> Scores:
    """CRPS in the data's units, and the share of outcomes inside the 90% intervals."""
    lower, upper = gq.Prediction.from_draws(draws).interval(0.9)
    return {
        "crps": gq.scores.crps(draws, v).mean().item(),
        "coverage_90": ((lower <= v) & (v <= upper)).float().mean().item(),
    }


def main(arguments: list[str] | None = None) -> None:
    parser = options(__doc__, "real_data")
    parser.add_argument("--data", type=Path, required=True, help=f"a folder that holds {FILE}")
    args = parser.parse_args(arguments)
    path = next(args.data.rglob(FILE), None)
    if path is None:
        parser.error(f"there is no {FILE} in or below {args.data}")
    with np.load(path) as file:
        u, v = (torch.as_tensor(file[key]) for key in ("u", "v"))
    cut = round(0.8 * len(u))
    args.out.mkdir(parents=True, exist_ok=True)
    runs = {}
    for seed in args.seeds:
        torch.manual_seed(seed)
        method = gq.GenUQ(gq.nets.MLP(u.shape[1:], v.shape[1:]))
        history = gq.fit(method, u[:cut], v[:cut], epochs=args.epochs, seed=seed, progress=True)
        draws = method.sample(u[cut:], seed=seed)
        runs[seed] = {"genuq": scores(draws, v[cut:]) | {"fit_seconds": history.seconds}}
        if seed == args.seeds[0]:
            hours = torch.arange(v.shape[1])
            figures.bands(hours, v[None, cut:], draws).savefig(args.out / "bands.png")
    report(args.out, runs)


if __name__ == "__main__":
    main()
