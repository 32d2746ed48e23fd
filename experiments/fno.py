"""Wrap neuraloperator's FNO, train it on Darcy flow at 16 × 16, and sample it at 32 × 32."""

from pathlib import Path

import torch
from neuralop.models import FNO
from torch import Tensor

import pyro_genuq as gq

from .runs import METHODS, Scores, data_file, options, report


def main(arguments: list[str] | None = None) -> None:
    parser = options(__doc__, "fno", ["genuq", "deterministic"])
    parser.add_argument("--data", type=Path, required=True, help="a folder with the darcy_*.pt")
    args = parser.parse_args(arguments)
    train, *tests = (
        _pairs(data_file(parser, args.data, f"darcy_{name}.pt"))
        for name in ("train_16", "test_16", "test_32")
    )
    args.out.mkdir(parents=True, exist_ok=True)
    runs: dict[int, dict[str, Scores]] = {seed: {} for seed in args.seeds}
    for seed, scores in runs.items():
        for name in args.methods:
            torch.manual_seed(seed)
            net = FNO(n_modes=(12, 12), in_channels=1, out_channels=1, hidden_channels=16)
            method = METHODS[name](net).to(args.device)
            history = gq.fit(method, *train, epochs=args.epochs, seed=seed, progress=True)
            for u, v in tests:
                draws = method.sample(u, 256, seed=seed).cpu()
                errors = (draws.mean(0) - v).flatten(1).norm(dim=1) / v.flatten(1).norm(dim=1)
                scores[f"{name}/{u.shape[-1]}"] = {
                    "error": errors.mean().item(),
                    "crps": gq.scores.crps(draws, v).mean().item(),
                    "coverage_90": gq.diagnostics.coverage(draws, v, 0.9).item(),
                    "fit_seconds": history.seconds,
                }
    report(args.out, runs)


def _pairs(path: Path) -> tuple[Tensor, Tensor]:
    file = torch.load(path, weights_only=True)
    return file["x"][:, None], file["y"][:, None]


if __name__ == "__main__":
    main()
