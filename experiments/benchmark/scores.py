"""The energy score and the CRPS beside other libraries', each on the layout that suits it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyro
import torch
from pyro.infer import EnergyDistance
from pyro.ops.stats import crps_empirical, energy_score_empirical
from torch import Tensor

import pyro_genuq as gq

from .findings import Findings, Options, Table, Target, absence
from .meters import Call, measured

SHAPES = {(32, 16, 6000): 2.0, (8, 32, 128): 1.0}  # draws, examples, points: the lead to have
SECONDS = 0.5  # for each repeat


@dataclass(frozen=True)
class Scorer:
    """A function of draws and targets."""

    score: Callable[[Any, Any], Any]
    draws_axis: int = 0  # where it keeps the draws
    differs: str = ""  # from the unbiased score of each example over all pairs of draws
    all_pairs: bool = True

    def forward(self, draws: Tensor, y: Tensor) -> Call:
        """The score of ``(draws, examples, points)``, laid out beforehand."""
        return partial(self.score, self._laid_out(draws), y)

    def both_ways(self, draws: Tensor, y: Tensor) -> Call:
        """The gradient of the summed score."""
        leaf = self._laid_out(draws).requires_grad_()
        return lambda: torch.autograd.grad(self.score(leaf, y).sum(), leaf)

    def _laid_out(self, draws: Tensor) -> Tensor:
        return draws.detach().movedim(0, self.draws_axis).contiguous()


def energy_scorers() -> dict[str, Scorer]:
    """Ours, and every installed peer."""
    found = {
        "ours": Scorer(gq.scores.energy_score),
        "pyro energy_score_empirical": Scorer(
            energy_score_empirical, 1, "divides the pairs' sum by n², which is biased"
        ),
        "pyro EnergyDistance": Scorer(_energy_distance, 0, "takes one norm over all examples"),
    }
    if not absence("scoringrules"):
        found["scoringrules fair"] = Scorer(_scoringrules("es_ensemble", "fair", m_axis=1), 1)
        found["scoringrules akr"] = Scorer(
            _scoringrules("es_ensemble", "akr", m_axis=1),
            1,
            "takes only n of the pairs, so it is unbiased but noisier",
            all_pairs=False,
        )
    if not absence("engression"):
        from engression.loss_func import energy_loss

        found["engression"] = Scorer(lambda x, y: energy_loss(y, list(x), verbose=False))
    return found


def crps_scorers(device: torch.device) -> dict[str, Scorer]:
    """Ours, and every installed peer."""
    found = {"ours": Scorer(gq.scores.crps), "pyro crps_empirical": Scorer(crps_empirical)}
    if not absence("scoringrules"):
        found["scoringrules pwm"] = Scorer(pwm := _scoringrules("crps_ensemble", "pwm"), -1)
        if device.type == "cpu":
            found["scoringrules pwm, NumPy"] = Scorer(lambda x, y: pwm(x.numpy(), y.numpy()), -1)
    return found


def run(options: Options) -> Findings:
    """Each score at each shape, and our lead over the fastest peer."""
    yield from filter(None, map(absence, ("scoringrules", "engression")))
    energy, crps = energy_scorers(), crps_scorers(options.device)
    yield from (f"{name} {scorer.differs}." for name, scorer in energy.items() if scorer.differs)
    yield "pyro crps_empirical has the same bias as its energy score."
    timed = partial(
        measured, device=options.device, rounds=options.repeats, seconds=SECONDS * options.repeats
    )
    for shape, lead in SHAPES.items():
        draws, y = (torch.randn(s, device=options.device) for s in (shape, shape[1:]))
        size = " × ".join(map(str, shape))
        for title, scorers in (("Energy score", energy), ("CRPS", crps)):
            calls = {name: scorer.forward(draws, y) for name, scorer in scorers.items()}
            yield Table(f"{title}, forward, {size}", timed(calls))
        rows = timed({name: scorer.both_ways(draws, y) for name, scorer in energy.items()})
        yield Table(f"Energy score, forward and backward, {size}", rows)
        peers = sorted(set(rows) - {"ours"}, key=lambda name: rows[name]["ms"])
        complete = next(name for name in peers if energy[name].all_pairs)
        for name, kind in ({complete: "fastest over all pairs"} | {peers[0]: "fastest"}).items():
            ratio = rows[name]["ms"] / rows["ours"]["ms"]
            yield Target(f"energy score, {size}: {name} ({kind}) / ours", ratio, ">=", lead)


def _scoringrules(name: str, estimator: str, **options: int) -> Callable[[Any, Any], Any]:
    import scoringrules

    score = getattr(scoringrules, name)
    return lambda draws, y: score(y, draws, estimator=estimator, **options)


def _energy_distance(draws: Tensor, y: Tensor) -> Tensor:
    def model() -> None:
        with pyro.plate("data", len(y)):
            pyro.sample("y", pyro.distributions.Delta(draws, event_dim=1), obs=y)

    return EnergyDistance(num_particles=len(draws), max_plate_nesting=2)(model, lambda: None)
