"""Trials of the candidate networks, then a full fit of the best."""

import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from ..arrays import Array, check_whole
from ..methods import Ensemble, GenUQ, Method, Predictor, Ridge
from ..training.checkpoint import Stage
from ..training.data import Data, Validation
from ..training.devices import Device, checked_device, move
from ..training.history import History
from ..training.loop import hidden, train, warn_if_unsure
from ..training.plan import Plan
from ..training.schedules import SCHEDULES
from ..training.setting import Setting, setting, training
from ..training.sources import Source
from ..training.spread import Judge
from ..training.team import Team
from .candidates import Candidate, candidates
from .mixing import held_out_errors, mixture, ridge_errors

# Budgets count work, never the clock, so that a seed gives one result on a slow day too. A unit is
# one activation, forward and back. A CPU core does about 140 million a second.
_STEP_WORK = 6e5  # of a step on no data
_TRIAL_WORK, _ENSEMBLE_WORK, _SINGLE_WORK = 1e9, 7e9, 16e9
_TRIAL_STEPS, _ENSEMBLE_STEPS = 400, 800
_ENSEMBLE_EPOCHS = 50  # with fewer, one network that is trained in full does better
_LEAST, _SMALL = 6, 5000  # examples
_RIDGE_NUMBERS = 2**27
_GLANCE = 2**22  # numbers that the kind of data is judged from


def auto_fit(
    x: Array | Source,
    y: Array | None = None,
    *,
    method: type[Method] = GenUQ,
    ensemble: int | None = None,
    ridge: bool = True,
    mask: Array | None = None,
    validation: Validation | None = None,
    split: str | Array = "auto",
    epochs: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    device: Device | None = None,
    distributed: bool = True,
    seed: int | None = None,
    progress: bool | None = None,
) -> Predictor:
    """Choose a network for the data, train and calibrate it, and return the method.

    Networks that suit the shapes get a short trial. The best one or two are then trained in full,
    as ensembles if the data are small. They and a :class:`Ridge` are mixed in the shares that score
    best on held-out examples. The result's ``notes["choice"]`` says what was chosen.

    Args:
        x: Inputs, examples first, or a ``Dataset``. :func:`join` makes one array of several.
        y: Targets, examples first.
        method: The class of the method, such as :class:`GenUQ`.
        ensemble: Members for each network, or 1 for no ensemble. By default 10, 5 or 1, as the
            size of the data allows.
        ridge: Whether ridge regression may have a share.
        epochs: The most passes over the data in any one fit.
        device: Where to train. By default where the data are.

    The other arguments are those of :func:`fit`.

    Example:
        >>> x = torch.rand(200, 2)
        >>> chosen = auto_fit(x, x.sum(1) + 0.01 * torch.randn(200), epochs=1, seed=0)
        >>> chosen.notes["choice"][-1]
        'Chose 100% Ridge.'
    """
    if not (isinstance(method, type) and issubclass(method, Method)):
        raise TypeError(f"method is a class such as gq.GenUQ, not {method!r}.")
    for name, value in (("ensemble", ensemble), ("epochs", epochs)):
        if value is not None:
            check_whole(value, name)
    wanted, team = None if device is None else checked_device(device), Team.joined(distributed)
    team.agree("settings", (method.__name__, ensemble, ridge, epochs, checkpoint is None))
    read = partial(Data, x, y, mask, validation, split, team=team)
    with setting(team, read, checkpoint, seed, wanted) as here:
        chosen = _Search(here, method, epochs, hidden(progress, distributed)).run(ensemble, ridge)
        team.share(chosen)
    move(chosen, here.home)
    here.data.tell_missing()
    return chosen


def _varies(batches: Iterable[Tensor]) -> bool:
    """Whether any point takes two values. NaN is not one."""
    seen: list[Tensor] = []
    for batch in batches:
        values = torch.cat([*seen, batch.double().cpu()])
        seen = [values.nanmedian(0, keepdim=True).values]
        if (values - seen[0]).nan_to_num().any():
            return True
    return False


@dataclass(frozen=True)
class _Entry:
    """Trained members, and how they did on held-out examples."""

    candidate: Candidate
    members: list[Method]
    history: History
    errors: Tensor


class _Search:
    def __init__(
        self, here: Setting, kind: type[Method], epochs: int | None, hide_progress: bool | None
    ) -> None:
        data = here.data
        if data.split is None and data.given is None:
            raise ValueError(
                "Choosing a network needs held-out examples, so validation cannot be 0."
            )
        self.data, self.kind, self.most_epochs = data, kind, epochs
        self.checkpoint, self.device, self.team = here.checkpoint, here.device, here.team
        self.batch, self.hide_progress = data.batch_size(), hide_progress
        self.x, self.y, self.numbers = data.sample(_GLANCE)
        self.rows = torch.arange(data.count)
        if data.count < _LEAST:
            raise ValueError(
                f"Choosing a network takes {_LEAST} examples or more, not {data.count}. "
                "Give more examples."
            )
        if not _varies(y for _, y in chain([(self.x, self.y)], data.everything())):
            raise ValueError(
                "y is the same in every example, so there is nothing to learn. "
                "Check that it holds the right array."
            )
        self.steps = math.ceil(0.8 * len(self.rows) / self.batch)  # in an epoch, roughly
        self.seed = int(torch.randint(2**31, ()))
        self.scale: Tensor | None = None
        self.lines = [
            f"{len(self.rows)} examples; validation rows were held out {data.describe()}."
        ]

    def run(self, size: int | None, ridge: bool) -> Predictor:
        finalists = self._trials()
        if size is None:
            sizes = (10, 5) if len(self.rows) <= _SMALL else ()
            size = next((each for each in sizes if self._is_enough(finalists[0], each)), 1)
        finalists[1:] = [
            trial for trial in finalists[1:] if size > 1 and self._is_enough(trial, size)
        ]
        folds = self.data.folds(size)
        plan = Plan.of(self.data, size, folds, self.batch)
        warn_if_unsure(plan)
        entries = [
            self._fit("final", t.candidate, plan, self._epochs(t, size) if size > 1 else None)
            for t in finalists
        ]
        for entry in entries:
            for index, member in enumerate(entry.members):
                self.data.record(member, folds[index][1] if folds else None)
        names = [self._name(entry) for entry in entries]
        groups: list[list[Any]] = [entry.members for entry in entries]
        errors = [entry.errors for entry in entries]
        if ridge and self.numbers <= _RIDGE_NUMBERS:
            linear, own = self._ridge(plan)
            names, groups, errors = [*names, "Ridge"], [*groups, [linear]], [*errors, own]
        scores, weights = self.team.first(mixture(errors))
        self._note("Held-out energy scores", names, scores)
        parts = [
            f"{weight:.0%} {name}" for weight, name in zip(weights, names, strict=True) if weight
        ]
        self.lines.append(f"Chose {' + '.join(parts)}.")
        kept = [
            (m, w / len(group))
            for group, w in zip(groups, weights, strict=True)
            if w
            for m in group
        ]
        members, shares = zip(*kept, strict=True)
        chosen: Predictor = Ensemble(members, weights=shares) if len(members) > 1 else members[0]
        chosen.notes["choice"] = self.lines
        return chosen

    def _trials(self) -> list[_Entry]:
        """The best network, and the best of another family if that comes near it."""
        plan, trials = Plan.of(self.data, 1, self.data.folds(1), self.batch), []
        for candidate in candidates(self.x, self.y, len(self.data.hashes)):
            trials.append(self._fit("trial", candidate, plan, None))
        scores = self.team.first([mixture([trial.errors])[0][0] for trial in trials])
        self._note("Energy scores in short trials", [t.candidate.name for t in trials], scores)
        (least, best), *rest = sorted(zip(scores, trials, strict=True), key=lambda pair: pair[0])
        near = [
            t for s, t in rest if s <= 1.15 * least and t.candidate.family != best.candidate.family
        ]
        return [best, *near[:1]]

    def _epochs(self, trial: _Entry, size: int) -> int:
        """For an ensemble: as many as help, or as the budget allows, but never too few."""
        history, wanted = (
            trial.history,
            _ENSEMBLE_STEPS * max(1, len(self.rows) / 1000) / self.steps,
        )
        if history.best_epoch < 0.6 * len(history.train):  # it soon overfits
            wanted = max(2 * history.best_epoch, 100 / self.steps)
        affordable = _ENSEMBLE_WORK / self._epoch_work(trial.members[0], size)
        return math.ceil(min(wanted, max(affordable, _ENSEMBLE_EPOCHS)))

    def _is_enough(self, trial: _Entry, size: int) -> bool:
        """Whether the budget allows an ensemble of that size."""
        work = self._epoch_work(trial.members[0], size)
        return (self._epochs(trial, size) - 1) * work <= _ENSEMBLE_WORK

    def _epoch_work(self, member: Method, size: int) -> float:
        work = self.batch * member.work(self.x[:8].nan_to_num()) + 2 * sum(
            p.numel() for p in member.parameters()
        )
        return self.steps * (_STEP_WORK + size * work)

    def _fit(self, stage: str, candidate: Candidate, plan: Plan, epochs: int | None) -> _Entry:
        """Train as many members as the plan has. Without ``epochs``, a budget sets them."""
        trial, schedule = stage == "trial", SCHEDULES["auto"]
        light = trial or len(plan.train) > 1
        with training(self.seed, self.device):  # the same start, whether or not others were resumed
            members = [candidate.build(self.kind, light).to(self.device) for _ in plan.train]
            if epochs is None:
                members[0].normalize_batches(plan.trained_on)
                affordable = (_TRIAL_WORK if trial else _SINGLE_WORK) / self._epoch_work(
                    members[0], 1
                )
                full = _TRIAL_STEPS / self.steps if trial else schedule.epochs(self.steps)
                epochs = math.ceil(min(full, max(affordable, 1 if trial else 20)))
            history = train(
                members,
                plan,
                schedule,
                min(epochs, self.most_epochs or epochs),
                candidate.learning_rate if light else None,
                Stage(self.checkpoint, f"{stage} of {candidate.name}") if self.checkpoint else None,
                self.hide_progress,
                self.team,
            )
        if self.scale is None:  # one unit for all rivals
            self.scale = members[0].outputs.scale
            self.scale = self.scale if self.scale.any() else torch.ones_like(self.scale)
        return _Entry(candidate, members, history, held_out_errors(members, self._judge(plan)))

    def _judge(self, plan: Plan) -> Judge:
        assert plan.checks is not None and self.scale is not None
        return Judge(plan.checks, self.scale, self.seed)

    def _ridge(self, plan: Plan) -> tuple[Ridge, Tensor]:
        """The fitted ridge, and its errors on the plan's held-out examples."""
        assert plan.checks is not None
        x, y = self.data.whole()
        ridge, folds = Ridge().to(self.device), self.data.cross_validation(x, y)
        self.data.record(ridge, None)
        with training(self.seed, self.device):
            residuals = ridge.solve(x, y, self.rows, folds)
            return ridge, ridge_errors(residuals, plan.checks.rows, self._judge(plan))

    def _name(self, entry: _Entry) -> str:
        count, name = len(entry.members), f"{self.kind.__name__} on {entry.candidate.name}"
        spread = f"spread x {entry.history.spread:.2g}"
        return f"{name} (ensemble of {count}, {spread})" if count > 1 else f"{name} ({spread})"

    def _note(self, title: str, names: list[str], scores: list[float]) -> None:
        ranked = sorted(zip(scores, names, strict=True))
        self.lines.append(f"{title}: {'; '.join(f'{name} {score:.3g}' for score, name in ranked)}.")
