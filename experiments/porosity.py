"""Predict where a porous bar breaks, on simulated bars or on your own arrays."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import torch
from torch import Tensor

import pyro_genuq as gq
from models import porosity
from pyro_genuq.arrays import as_pairs

from . import failure, figures, study
from .cache import simulated
from .runs import METHODS, Scores, options, report

SHAPE, SAMPLES = porosity.SHAPE, 3000


def main(arguments: list[str] | None = None) -> None:
    parser = options(__doc__, "porosity", ["genuq", "deterministic"], simulates=True)
    parser.add_argument("--architecture", choices=["unet", "paper"], default="unet")
    parser.add_argument("--data", type=Path, help="an .npz file to use in place of the simulation")
    parser.add_argument("--inputs", default="u", help="its porosity, (examples, x, y, z)")
    parser.add_argument("--outputs", default="v", help="its damage, of the same shape")
    args = parser.parse_args(arguments)
    if args.data is None:
        u, v = simulated(partial(porosity.pair, shape=SHAPE), SAMPLES, args.cache, "porosity")
    else:
        try:
            u, v = read(args.data, args.inputs, args.outputs)
        except (OSError, EOFError, BadZipFile, TypeError, ValueError) as error:
            parser.error(f"cannot use {args.data}: {error}")
    args.out.mkdir(parents=True, exist_ok=True)
    report(args.out, {seed: _one_seed(u, v, seed, args) for seed in args.seeds})
    print(f"Results are in {args.out}")


def read(path: Path, inputs: str, outputs: str) -> tuple[Tensor, Tensor]:
    """A user's fields, shuffled, with the bar's axis, which is the longest, last."""
    with path.open("rb") as stream, np.lib.npyio.NpzFile(stream) as file:
        if not {inputs, outputs} <= set(file):
            raise ValueError(f"it holds {list(file)}. Name two with --inputs and --outputs.")
        u, v = as_pairs(file[inputs], file[outputs])
    if u.ndim != 4 or u.shape != v.shape or len(u) < 10:
        raise ValueError(
            f"the arrays have shapes {tuple(u.shape)} and {tuple(v.shape)}. Both must be "
            "(examples, x, y, z), with at least 10 examples."
        )
    if not (v.flatten(1).amax(1) > 0).all():
        raise ValueError("some examples have no damage, and so no place of failure. Drop them.")
    bar = max((3, 2, 1), key=lambda axis: u.shape[axis])
    rows = torch.randperm(len(u), generator=torch.Generator().manual_seed(0))
    return u[rows].movedim(bar, -1).float(), v[rows].movedim(bar, -1).float()


def _one_seed(u: Tensor, v: Tensor, seed: int, args: argparse.Namespace) -> dict[str, Scores]:
    train, validation, test = study.split(u, v, 0.75, 0.1)
    bounds = (0, 1) if train[1].min() >= 0 and train[1].max() <= 1 else None
    samplers: dict[str, Callable[[Tensor, int], Tensor]] = {}
    histories = {}
    for name in args.methods:
        print(f"Training {name}, seed {seed}", flush=True)
        torch.manual_seed(seed)
        net = gq.nets.ConvNet(3, architecture=args.architecture, bounds=bounds)
        method = METHODS[name](net).to(args.device)
        histories[name] = gq.fit(
            method, *train, validation=validation, epochs=args.epochs, seed=seed, progress=True
        )
        samplers[name] = method.sample
    samplers["random_training_output"] = lambda x, count: train[1][
        torch.randint(len(train[1]), (count, len(x)))
    ]
    torch.manual_seed(seed)
    scores = {name: failure.scores(sample, *test) for name, sample in samplers.items()}
    for name, history in histories.items():
        scores[name]["fit_seconds"] = history.seconds
    if seed == args.seeds[0]:
        draws = {name: samplers[name](test[0][:1], 3)[:, 0].cpu() for name in histories}
        failure.figure(test[0][0], test[1][0], draws).savefig(args.out / "figure_7.png")
        figures.training(histories).savefig(args.out / "training.png")
    return scores


if __name__ == "__main__":
    main()
