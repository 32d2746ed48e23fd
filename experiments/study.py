"""Learning a stochastic operator, and scoring it against its true law."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import pyro_genuq as gq
from pyro_genuq.methods import Method

from . import figures
from .runs import Scores, Wrapper, report

type Pairs = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Study:
    """Pairs to learn from, and many true outputs for each of some further inputs."""

    train: Pairs
    validation: Pairs
    test: Pairs
    inputs: Tensor
    truth: Tensor  # (draws, inputs, points)
    draws: int  # to take from each method
    network: Callable[[], nn.Module]
    references: Mapping[str, Callable[[], Tensor]]  # draws from predictors that know the truth
    weights: Tensor  # of the points
    slack: float = 0.0  # widens each end of an interval, as a share of the outputs' size

    def scores(self, draws: Tensor) -> Scores:
        """Score draws for the first of ``inputs``, in the root-mean-square norm."""
        truth, weights = self.truth[:, : draws.shape[1]], self.weights / self.weights.sum()
        distance = gq.scores.energy_distance(draws, truth, weights=weights)
        lower, upper = gq.Prediction.from_draws(draws).interval(0.95)
        slack = self.slack * truth.square().mean().sqrt()
        covered = ((lower - slack <= truth) & (truth <= upper + slack)).float().mean((0, 1))
        counted = weights * truth.any(0).any(0)  # a boundary's zeros are covered for free
        return {
            "red": gq.scores.relative_energy_distance(draws, truth, weights=weights).item(),
            "energy_distance": distance.mean().item(),
            "coverage_95": (covered @ counted / counted.sum()).item(),
            "mean_error": gq.diagnostics.rmse(draws, truth.mean(0), weights=weights).item(),
        }

    def typical_input(self) -> int:
        """The input whose outputs have the median spread."""
        return int(self.truth.std(0).mean(1).argsort()[len(self.inputs) // 2])


def split(u: Tensor, v: Tensor, train: float, validation: float) -> tuple[Pairs, Pairs, Pairs]:
    """The given shares of the pairs, in order, and the rest for testing."""
    cuts = [round(train * len(u)), round((train + validation) * len(u))]
    first, second, third = zip(u.tensor_split(cuts), v.tensor_split(cuts), strict=True)
    return first, second, third


@dataclass
class Result:
    """Methods that were trained on one study."""

    study: Study
    methods: dict[str, Method] = field(default_factory=dict)
    histories: dict[str, gq.History] = field(default_factory=dict)
    draws: dict[str, Tensor] = field(default_factory=dict)
    scores: dict[str, Scores] = field(default_factory=dict)


def run(
    make: Callable[[], Study],
    methods: Mapping[str, Wrapper],
    out: Path,
    seeds: list[int],
    epochs: int | None,
    device: str,
) -> Result:
    """Train and score once for each seed. Save the first seed's draws, and return its result."""
    out.mkdir(parents=True, exist_ok=True)
    first = _one_seed(make, methods, seeds[0], epochs, device)
    arrays = {name: getattr(first.study, name) for name in ("inputs", "truth", "weights")}
    np.savez(out / "draws.npz", allow_pickle=False, **arrays, **first.draws)
    others = {seed: _one_seed(make, methods, seed, epochs, device).scores for seed in seeds[1:]}
    report(out, {seeds[0]: first.scores} | others)
    return first


def compare_on_test(result: Result, out: Path, seed: int) -> None:
    """Print and write the table that a user, who has only pairs, would get."""
    study = result.study
    weights = study.weights / study.weights.mean()
    table = gq.compare(result.methods, *study.test, num_samples=128, weights=weights, seed=seed)
    table.to_csv(out / "comparison.csv")
    print(f"On the test pairs:\n{table.to_string(float_format='{:.4g}'.format)}")


def save_figures(pictures: Mapping[str, Figure], result: Result, out: Path) -> None:
    """Write the pictures, and one of the training."""
    for name, figure in {**pictures, "training": figures.training(result.histories)}.items():
        figure.savefig(out / f"{name}.png")
    print(f"Results are in {out}")


def _one_seed(
    make: Callable[[], Study],
    methods: Mapping[str, Wrapper],
    seed: int,
    epochs: int | None,
    device: str,
) -> Result:
    torch.manual_seed(seed)
    result = Result(study := make())
    start = torch.get_rng_state()
    for name, wrap in methods.items():
        print(f"Training {name}, seed {seed}", flush=True)
        torch.set_rng_state(start)  # every method starts from the same network
        method = result.methods[name] = wrap(study.network()).to(device)
        history = result.histories[name] = gq.fit(
            method,
            *study.train,
            validation=study.validation,
            epochs=epochs,
            seed=seed,
            progress=True,
        )
        result.draws[name] = method.sample(study.inputs, study.draws, seed=seed).cpu()
        result.scores[name] = study.scores(result.draws[name]) | {"fit_seconds": history.seconds}
    for name, reference in study.references.items():
        torch.set_rng_state(start)
        result.scores[name] = study.scores(reference())
    return result
