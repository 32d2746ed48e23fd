"""Public regression data: the command's defaults, a plain GenUQ, ridge and tuned engression.

A dated set trains on its first 80% and is tested on the rest. A UCI set gives the mean over its
standard splits.
"""

import argparse
import json
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
import torch
from torch import Tensor

import pyro_genuq as gq

from .runs import Scores, data_file, options

SETS = ["gefcom_load", "mjo_rmm1", "srft", "uci_concrete", "uci_energy", "uci_yacht"]
DRAWS = 1000
type Sampler = Callable[[Tensor], Tensor]


def auto(x: Tensor, y: Tensor, epochs: int | None, seed: int) -> Sampler:
    """What ``pyro-genuq fit`` does."""
    method = gq.auto_fit(x, y, epochs=epochs, seed=seed)
    print(method.notes["choice"][-1])
    return lambda new: method.sample(new, DRAWS)


def plain(x: Tensor, y: Tensor, epochs: int | None, seed: int) -> Sampler:
    """One GenUQ on an MLP, with no options."""
    method = gq.GenUQ(gq.nets.MLP(x.shape[1:], y.shape[1:]))
    gq.fit(method, x, y, epochs=epochs, seed=seed)
    return lambda new: method.sample(new, DRAWS)


def ridge(x: Tensor, y: Tensor, epochs: int | None, seed: int) -> Sampler:
    """Ridge regression plus its held-out residuals."""
    method = gq.Ridge()
    gq.fit(method, x, y, seed=seed)
    return lambda new: method.sample(new, DRAWS)


def engression(x: Tensor, y: Tensor, epochs: int | None, seed: int) -> Sampler:
    """The peer, tuned."""
    peer = Engression(x, y)
    sample = peer.sampler(peer.fit(*validation_rows(y), epochs))
    return lambda new: torch.cat([sample(new, 100) for _ in range(DRAWS // 100)])


def validation_rows(y: Tensor) -> tuple[Tensor, Tensor]:
    """The first 85% of the rows and the rest. The UCI tables are sorted, so theirs are shuffled."""
    rows, cut = (
        torch.randperm(len(y)) if y.ndim == 1 else torch.arange(len(y)),
        round(0.85 * len(y)),
    )
    return rows[:cut], rows[cut:]


class Engression:
    """Tuned engression on some examples: 3 layers, a rate of 1e-3 and 300 epochs.

    It takes no missing values, so those get their point's mean, or the mean of all.
    """

    def __init__(self, x: Tensor, y: Tensor) -> None:
        self.filler, self.shape = _filler(x), y.shape[1:]
        self.u, self.v = _table(x, self.filler), _table(y, _filler(y))

    def fit(self, train: Tensor, held: Tensor, epochs: int | None) -> Any:
        """A model that trains on some rows and keeps the weights that are best on others."""
        from engression import engression as fit

        settings = {"num_layer": 3, "lr": 1e-3, "num_epochs": epochs or 300, "batch_size": 64}
        u, v = self.u, self.v
        return fit(u[train], v[train], x_val=u[held], y_val=v[held], verbose=False, **settings)

    def sampler(self, model: Any) -> Callable[[Tensor, int], Tensor]:
        """A model's draws, laid out as those of a method's ``sample``."""

        def sample(new: Tensor, count: int) -> Tensor:
            draws = model.sample(_table(new, self.filler), count)
            return draws.movedim(-1, 0).reshape(count, len(new), *self.shape)

        return sample


def _filler(values: Tensor) -> Tensor:
    return values.nanmean(0).nan_to_num(float(values.nanmean()))


def _table(values: Tensor, filler: Tensor) -> Tensor:
    return values.where(~values.isnan(), filler).reshape(len(values), -1).float()


FITS = {fit.__name__: fit for fit in (auto, plain, ridge, engression)}


def splits(path: Path, most: int) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
    """Training inputs and targets, then test inputs and targets."""
    with np.load(path) as file:
        u, v = torch.as_tensor(file["u"]), torch.as_tensor(file["v"])
        rows = np.arange(len(u))
        tests = file["test_rows"][:most] if "test_rows" in file else [rows[int(0.8 * len(u)) :]]
    for test in map(torch.as_tensor, tests):
        train = torch.as_tensor(np.setdiff1d(rows, test))
        yield u[train], v[train], u[test], v[test]


def measure(name: str, path: Path, args: argparse.Namespace) -> Iterator[Scores]:
    """The scores of one fit for each split and seed."""
    for x, y, new, truth in splits(path, args.splits):
        for seed in args.seeds:
            torch.manual_seed(seed)
            start = time.perf_counter()
            sample = FITS[name](x, y, args.epochs, seed)
            seconds, draws = time.perf_counter() - start, sample(new)
            yield {
                "crps": gq.scores.crps(draws, truth).nanmean().item(),
                "energy_score": gq.scores.energy_score(draws, truth).nanmean().item(),
                "coverage_90": gq.diagnostics.coverage(draws, truth, 0.9).item(),
                "fit_seconds": seconds,
            }


def main(arguments: list[str] | None = None) -> None:
    parser = options(__doc__, "real_data")
    parser.add_argument("--data", type=Path, required=True, help="a folder with the .npz files")
    parser.add_argument("--sets", nargs="+", default=SETS, help="their names")
    parser.add_argument("--fits", nargs="+", choices=FITS, default=["auto", "ridge", "engression"])
    parser.add_argument("--splits", type=int, default=20, help="how many of a UCI set's to use")
    args = parser.parse_args(arguments)
    paths = {name: data_file(parser, args.data, f"{name}.npz") for name in args.sets}
    args.out.mkdir(parents=True, exist_ok=True)
    metrics = {}
    for title, name, path in ((f"{s}/{f}", f, p) for s, p in paths.items() for f in args.fits):
        with warnings.catch_warnings(action="ignore", category=gq.MissingValueWarning):
            runs = list(measure(name, path, args))
        means = {key: mean(run[key] for run in runs) for key in runs[0]}
        print(title, *(f"{key} {value:.4g}" for key, value in means.items()), sep="  ", flush=True)
        metrics[title] = means | {"runs": runs}
        (args.out / "metrics.json").write_text(json.dumps(metrics, indent=2) + "\n")


if __name__ == "__main__":
    main()
