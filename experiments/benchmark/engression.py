"""The time to reach tuned engression's best validation score, on public regression data.

Both sides train and validate on the same rows, and one referee scores both with its clock stopped.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

import pyro_genuq as gq
from pyro_genuq.seeding import seeded
from pyro_genuq.training.trainer import Trainer

from .. import real_data
from ..runs import Scores
from .findings import Findings, Options, Table, Target, absence
from .meters import Stopwatch, medians

DRAWS = 64  # of the referee's score
LIMIT = 15.0  # seconds that our fit is given


@dataclass(frozen=True)
class Race:
    """Examples, and the rows of them to train and to validate on."""

    x: Tensor
    y: Tensor
    train: Tensor
    held: Tensor

    @cached_property
    def scale(self) -> Tensor:
        """Each output's standard deviation in training, or that of all where it has none."""
        y = self.y[self.train]
        own = (y - y.nanmean(0)).square().nanmean(0).sqrt()
        return own.where(own > 0, y[~y.isnan()].std())

    def score(self, sample: Callable[[Tensor, int], Tensor]) -> float:
        """The held-out energy score in standardised units, under the same noise each time."""
        with seeded(0, self.x.device):
            draws = sample(self.x[self.held], DRAWS) / self.scale
        return gq.scores.energy_score(draws, self.y[self.held] / self.scale).nanmean().item()

    def theirs(self, epochs: int | None = None) -> tuple[float, float]:
        """Engression's best score over its epochs, and the seconds that it took to get there."""
        from engression import Engressor

        def watch(model: Any) -> None:
            with clock.paused() as seconds:
                scores.append((self.score(peer.sampler(model)), seconds))
                model.train_mode()

        scores: list[tuple[float, float]] = []
        peer = real_data.Engression(self.x, self.y)
        with _after(Engressor, "_validate", watch):
            clock = Stopwatch()
            peer.fit(self.train, self.held, epochs)
        return min(scores)

    def ours(self, goal: float, seed: int, limit: float) -> tuple[float, float]:
        """The score of the weights that our fit keeps, and its seconds, when it stops.

        It stops at the goal, at the time limit, or at its own end.
        """

        def judge() -> None:
            with clock.paused() as seconds:
                now.update(score=self.score(method.sample), seconds=seconds)
            if now["score"] <= goal:
                raise _Stop

        def watch(trainer: Trainer) -> None:
            history = trainer.progress.history
            if history.best_epoch == len(history.train):  # the fit would keep these weights
                judge()
            now["seconds"] = clock.seconds()
            if now["seconds"] > limit:
                raise _Stop

        now = {"score": math.inf}
        train, held = ((self.x[rows], self.y[rows]) for rows in (self.train, self.held))
        with _after(Trainer, "_judge", watch), suppress(_Stop):
            clock = Stopwatch()
            method = gq.GenUQ(gq.nets.MLP(self.x.shape[1:], self.y.shape[1:]))
            gq.fit(method, *train, validation=held, seed=seed, progress=False)
            judge()  # calibration has changed the draws
        return now["score"], now["seconds"]


def run(options: Options) -> Findings:
    """A race for each seed on the first split of each set, on the CPU."""
    if options.data is None:
        yield "Skipped engression: give --data, a folder with the regression sets."
        return
    if note := absence("engression"):
        yield note
        return
    warm_up = Race(torch.randn(200, 2), torch.randn(200), *torch.arange(200).split(160))
    warm_up.ours(warm_up.theirs(epochs=1)[0], seed=0, limit=0)
    rows = {}
    for name in real_data.SETS:
        if (path := next(options.data.rglob(f"{name}.npz"), None)) is None:
            yield f"Skipped {name}: there is no {name}.npz in or below {options.data}."
            continue
        x, y, *_ = next(real_data.splits(path, 1))
        runs = [one_seed(x, y, seed) for seed in options.seeds]
        rows[name] = medians(runs)
        missed = [run for run in runs if math.isinf(run["ratio"])]
        rows[name]["seeds reached"] = len(runs) - len(missed)
        rows[name]["seeds cut off"] = sum(run["our s"] > LIMIT for run in missed)
    yield Table(f"To engression's best score: medians of {len(options.seeds)} seeds", rows)
    yield f"Our fit ends at that score, by itself, or is cut off at {LIMIT:g} s. Draws: {DRAWS}."
    for name, row in rows.items():
        yield Target(f"{name}: our time / engression's", row["ratio"], "<=", 0.5)


def one_seed(x: Tensor, y: Tensor, seed: int) -> Scores:
    """Engression sets the goal, and a default GenUQ chases it."""
    torch.manual_seed(seed)
    race = Race(x, y, *real_data.validation_rows(y))
    goal, theirs = race.theirs()
    score, ours = race.ours(goal, seed, LIMIT)
    return {
        "their score": goal,
        "their s": theirs,
        "our score": score,
        "our s": ours,
        "ratio": ours / theirs if score <= goal else math.inf,
    }


class _Stop(Exception):
    pass


@contextmanager
def _after(owner: type, name: str, watch: Callable[[Any], None]) -> Iterator[None]:
    """Show ``watch`` the instance after each call of a method."""
    original = getattr(owner, name)

    def watched(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        watch(self)

    with patch.object(owner, name, watched):
        yield
