"""Conformal coverage over many splits, for one GenUQ on shuffled days of electric load."""

from pathlib import Path

import numpy as np
import torch

import pyro_genuq as gq

from .runs import Scores, data_file, options, report

FILE, SPLITS, CALIBRATION, LEVEL = "gefcom_load.npz", 200, 99, 0.9


def coverages(u: torch.Tensor, v: torch.Tensor, epochs: int | None) -> dict[str, Scores]:
    """Train on half of the examples, and divide the rest anew for each split."""
    train, rest = torch.randperm(len(u)).chunk(2)
    method = gq.GenUQ(gq.nets.MLP(u.shape[1:], v.shape[1:]))
    gq.fit(method, u[train], v[train], epochs=epochs)
    found: dict[str, list[float]] = {"interval": [], "band": []}
    for _ in range(SPLITS):
        own, test = rest[torch.randperm(len(rest))].tensor_split([CALIBRATION])
        conformal = gq.Conformal(method, u[own], v[own], num_samples=32)
        for name, shares in found.items():
            lower, upper = getattr(conformal, name)(u[test], LEVEL)
            inside = (lower <= v[test]) & (v[test] <= upper)
            shares.append((inside.all(1) if name == "band" else inside).double().mean().item())
    return {
        name: {"coverage": float(np.mean(shares)), "error": float(np.std(shares)) / SPLITS**0.5}
        for name, shares in found.items()
    }


def main(arguments: list[str] | None = None) -> None:
    parser = options(__doc__, "conformal")
    parser.add_argument("--data", type=Path, required=True, help=f"a folder that holds {FILE}")
    args = parser.parse_args(arguments)
    with np.load(data_file(parser, args.data, FILE)) as file:
        u, v = torch.as_tensor(file["u"]), torch.as_tensor(file["v"])
    args.out.mkdir(parents=True, exist_ok=True)
    runs = {}
    for seed in args.seeds:
        torch.manual_seed(seed)
        runs[seed] = coverages(u, v, args.epochs)
    report(args.out, runs)


if __name__ == "__main__":
    main()
