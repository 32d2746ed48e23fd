"""Learning a stochastic operator on the periodic grid, and scoring against its true law."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import pyro_genuq as gq
from models import periodic
from pyro_genuq.methods import Method

from .runs import Scores, Wrapper, report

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
    truth: Tensor  # (draws, inputs, points)

    @classmethod
    def draw(cls, operator: Operator) -> "Study":
        """Make the data from torch's global generator."""
        u, inputs = periodic.inputs(PAIRS), periodic.inputs(INPUTS)
        cuts = [round(0.6 * PAIRS), round(0.8 * PAIRS)]
        parts = zip(u.tensor_split(cuts), operator(u).tensor_split(cuts), strict=True)
        train, validation, test = parts
        return cls(train, validation, test, inputs, operator(inputs.expand(DRAWS, -1, -1)))

    def scores(self, draws: Tensor) -> Scores:
        """Score draws for the first of ``inputs``, in the root-mean-square norm."""
        truth = self.truth[:, : draws.shape[1]]
        distance = gq.scores.energy_distance(draws, truth, weights=1 / periodic.POINTS)
        lower, upper = gq.Prediction.from_draws(draws).interval(0.95)
        # Where the truth has no spread, no interval of the right width could hold it.
        slack = 0.01 * truth.square().mean().sqrt()
        covered = (lower - slack <= truth) & (truth <= upper + slack)
        return {
            "red": gq.scores.relative_energy_distance(draws, truth).item(),
            "energy_distance": distance.mean().item(),
            "coverage_95": covered.float().mean().item(),
            "mean_error": gq.diagnostics.rmse(draws, truth.mean(0)).item(),
        }


@dataclass
class Result:
    """Methods that were trained on one study."""

    study: Study
    methods: dict[str, Method] = field(default_factory=dict)
    histories: dict[str, gq.History] = field(default_factory=dict)
    draws: dict[str, Tensor] = field(default_factory=dict)
    scores: dict[str, Scores] = field(default_factory=dict)


def best_gaussian(operator: Operator, inputs: Tensor, count: int = 4096) -> Tensor:
    """Draws with each input's true mean and covariance, as random sums of true deviations."""
    draws = []
    for u in inputs:
        true = operator(u.expand(count, -1))
        draws.append(true.mean(0) + torch.randn(DRAWS, count) @ (true - true.mean(0)) / count**0.5)
    return torch.stack(draws, 1)


def run(
    operator: Operator,
    methods: Mapping[str, Wrapper],
    out: Path,
    seeds: list[int],
    epochs: int | None,
) -> Result:
    """Train and score once for each seed. Save the first seed's draws, and return its result."""
    out.mkdir(parents=True, exist_ok=True)
    results = {seed: _one_seed(operator, methods, seed, epochs) for seed in seeds}
    first = results[seeds[0]]
    arrays = {"inputs": first.study.inputs, "truth": first.study.truth} | first.draws
    np.savez(out / "draws.npz", allow_pickle=False, **arrays)
    report(out, {seed: result.scores for seed, result in results.items()})
    return first


def _one_seed(
    operator: Operator, methods: Mapping[str, Wrapper], seed: int, epochs: int | None
) -> Result:
    torch.manual_seed(seed)
    result = Result(study := Study.draw(operator))
    start = torch.get_rng_state()
    for name, wrap in methods.items():
        print(f"Training {name}, seed {seed}", flush=True)
        torch.set_rng_state(start)  # every method starts from the same network
        method = result.methods[name] = wrap(gq.nets.MORPhysics())
        history = result.histories[name] = gq.fit(
            method,
            *study.train,
            validation=study.validation,
            epochs=epochs,
            seed=seed,
            progress=True,
        )
        result.draws[name] = method.sample(study.inputs, DRAWS, seed=seed)
        result.scores[name] = study.scores(result.draws[name]) | {"fit_seconds": history.seconds}
    torch.set_rng_state(start)
    result.scores["best_gaussian"] = study.scores(best_gaussian(operator, study.inputs))
    return result
