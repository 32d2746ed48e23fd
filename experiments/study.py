"""Learning a stochastic operator on the periodic grid, and scoring against its true law."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import pyro_genuq as gq
from models import periodic

from . import figures
from .runs import Scores, report

Operator = Callable[[Tensor], Tensor]
PAIRS = 2048
INPUTS, DRAWS = 64, 1024  # of the measure; fewer leave it a noise of 0.001


@dataclass(frozen=True)
class Study:
    """Pairs split 60/20/20, and many true outputs for each of some further inputs."""

    train: tuple[Tensor, Tensor]
    validation: tuple[Tensor, Tensor]
    test: tuple[Tensor, Tensor]
    inputs: Tensor
    truth: Tensor  # (DRAWS, INPUTS, points)

    @classmethod
    def draw(cls, operator: Operator) -> "Study":
        """Make the data from torch's global generator."""
        u, inputs = periodic.inputs(PAIRS), periodic.inputs(INPUTS)
        cuts = [round(0.6 * PAIRS), round(0.8 * PAIRS)]
        parts = zip(u.tensor_split(cuts), operator(u).tensor_split(cuts), strict=True)
        train, validation, test = parts
        return cls(train, validation, test, inputs, operator(inputs.expand(DRAWS, -1, -1)))

    def scores(self, draws: Tensor) -> Scores:
        """Score draws for ``inputs``, in the root-mean-square norm."""
        distance = gq.scores.energy_distance(draws, self.truth, weights=1 / periodic.POINTS)
        lower, upper = gq.Prediction.from_draws(draws).interval(0.95)
        # Where the truth has no spread, no interval of the right width could hold it.
        slack = 0.01 * self.truth.square().mean().sqrt()
        covered = (lower - slack <= self.truth) & (self.truth <= upper + slack)
        mean = self.truth.mean(0)
        return {
            "red": gq.scores.relative_energy_distance(draws, self.truth).item(),
            "energy_distance": distance.mean().item(),
            "coverage_95": covered.float().mean().item(),
            "mean_error": ((draws.mean(0) - mean).norm() / mean.norm()).item(),
        }


def best_gaussian(operator: Operator, inputs: Tensor, count: int = 4096) -> Tensor:
    """Draws with each input's true mean and covariance, as random sums of true deviations."""
    draws = []
    for u in inputs:
        true = operator(u.expand(count, -1))
        draws.append(true.mean(0) + torch.randn(DRAWS, count) @ (true - true.mean(0)) / count**0.5)
    return torch.stack(draws, 1)


def run(operator: Operator, out: Path, seeds: list[int], epochs: int | None) -> None:
    """Train and score once for each seed. The draws and figures are the first seed's."""
    out.mkdir(parents=True, exist_ok=True)
    runs = {}
    for seed in seeds:
        torch.manual_seed(seed)
        study = Study.draw(operator)
        method = gq.GenUQ(gq.nets.MORPhysics())
        history = gq.fit(
            method,
            *study.train,
            validation=study.validation,
            epochs=epochs,
            seed=seed,
            progress=True,
        )
        draws = method.sample(study.inputs, DRAWS, seed=seed)
        runs[seed] = {
            "genuq": study.scores(draws) | {"fit_seconds": history.seconds},
            "best_gaussian": study.scores(best_gaussian(operator, study.inputs)),
        }
        if seed == seeds[0]:
            np.savez(out / "draws.npz", inputs=study.inputs, truth=study.truth, genuq=draws)
            figures.bands(periodic.GRID, study.truth, draws).savefig(out / "bands.png")
    report(out, runs)
