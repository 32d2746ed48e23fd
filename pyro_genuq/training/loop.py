"""The training loop."""

import math
import time
import warnings
from collections.abc import Iterable
from contextlib import nullcontext
from statistics import median
from typing import Any, Literal

import pyro
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from tqdm.auto import tqdm

from ..arrays import Array, check_whole
from ..infer.probing import depends_on_mode, evaluating
from ..methods import Method
from ..nets.mesh_net import MeshNet
from ..seeding import seeded
from ..solvers import Solver
from .batches import Batch, Validation, split
from .history import DivergenceWarning, History
from .schedules import SCHEDULES, Schedule
from .solving import solve
from .weights import Average, Snapshot

_BLOW_UP = 30  # times the starting loss
_BATCH_POINTS = 2**17


def fit(
    method: Method | Solver,
    x: Array | DataLoader[Any] | None = None,
    y: Array | None = None,
    *,
    validation: Validation | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    schedule: Literal["auto", "paper"] = "auto",
    seed: int | None = None,
    progress: bool | None = None,
) -> History:
    """Train ``method`` in place, and leave it with the weights that scored best on validation.

    It minimises ``method.loss`` over ``method.model`` and ``method.guide``, as ``SVI`` would. The
    first fit also normalises the method on the training examples; later fits keep those units. If
    training diverges or is interrupted, the best weights so far are kept. Under the default
    schedule, the last weights are kept if their score is too near the best to tell them apart.

    A PDE solver takes no data, since its problem holds them. :class:`QEP` is solved from the start
    by Gauss-Newton steps. For a neural solver, an epoch is one step on all its points.

    Args:
        method: For example a :class:`GenUQ` or a :class:`QEP`.
        x: Inputs, examples first, or a ``DataLoader`` of ``(x, y)`` batches.
        y: Targets, examples first.
        validation: A pair ``(x, y)``, a ``DataLoader``, or the share of the examples to hold out
            at random, by default 0.15. With 0, the last weights are kept.
        epochs: The most passes over the data. By default, about 3,600 steps' worth, and
            more for large data.
        batch_size: By default 64, and less for small data or for large fields.
        learning_rate: The peak rate. By default the schedule's own.
        schedule: ``"auto"`` is SOAP with a linear decay, weight averaging and early stopping.
            ``"paper"`` is Adam at 1e-3, 1e-4, 1e-5 and 1e-6 for 400 epochs each.
        seed: Fixes the split, the batches and the noise. A network's starting weights come from
            torch's global seed when it is built.
        progress: Show a progress bar. By default, only in a terminal.

    Example:
        >>> import pyro_genuq as gq
        >>> x = torch.rand(100, 1)
        >>> history = fit(gq.GenUQ(gq.nets.MLP(1, 1)), x, x * torch.rand(100, 1), epochs=3)
        >>> len(history.validation)
        3
    """
    if not isinstance(method, Method | Solver):
        raise TypeError(
            f"fit trains a method such as GenUQ(net), or a solver, not a {type(method).__name__}."
        )
    if schedule not in SCHEDULES:
        raise ValueError(f"Unknown schedule {schedule!r}. Choose from {list(SCHEDULES)}.")
    for name, value in (("epochs", epochs), ("batch_size", batch_size)):
        if value is not None:
            check_whole(value, name)
    if learning_rate is not None and not learning_rate > 0:
        raise ValueError(f"learning_rate must be positive, but is {learning_rate}.")
    hide_progress = None if progress is None else not progress
    recipe, start = SCHEDULES[schedule], time.perf_counter()
    with seeded(seed, method.device), pyro.poutine.block(), pyro.validation_enabled(False):
        if isinstance(method, Solver):
            if schedule != "auto" or any(v is not None for v in (x, y, validation, batch_size)):
                raise TypeError(
                    "A solver takes no data, batches or schedule here. Give data to its problem, "
                    "as pde.Observations."
                )
            history = solve(method, epochs, learning_rate, hide_progress)
            history.seconds = time.perf_counter() - start
            return history
        if x is None:
            raise TypeError("fit needs data: give arrays x and y, or a DataLoader of (x, y) pairs.")
        # On a mesh, a step's cost hardly grows with its batch.
        points = None if isinstance(method.net, MeshNet) else _BATCH_POINTS
        train, held = split(x, y, 0.15 if validation is None else validation, batch_size, points)
        if not method.outputs.fitted:
            method.normalize_batches(train)
        trainer = _Trainer(method, train, held, recipe, hide_progress)
        planned = epochs or recipe.epochs(trainer.steps_per_epoch)
        trainer.train(planned, learning_rate or recipe.learning_rate, capped=epochs is not None)
    trainer.history.seconds = time.perf_counter() - start
    if trainer.history.diverged:
        warnings.warn(
            f"Training diverged in epoch {len(trainer.history.train)}. The weights of epoch "
            f"{trainer.history.best_epoch} were kept. Fit again with a lower learning_rate.",
            DivergenceWarning,
            stacklevel=2,
        )
    return trainer.history


class _Trainer:
    def __init__(
        self,
        method: Method,
        train: Iterable[Batch],
        held: Iterable[Batch] | None,
        schedule: Schedule,
        hide_progress: bool | None,
    ) -> None:
        self.method, self.batches, self.held, self.schedule = method, train, held, schedule
        self.hide_progress = hide_progress
        self.loss: nn.Module = method.loss(method.model, method.guide)
        self.history = History()
        self.validation_seed = int(torch.randint(2**31, ()))
        self.steps_per_epoch = examples = 0
        for batch in train:  # bad data are found before any weight changes
            method.outputs.check_constants(batch[1])
            self.steps_per_epoch, examples = self.steps_per_epoch + 1, examples + len(batch[1])
        if not self.steps_per_epoch:
            raise ValueError("There are no training batches. Check the DataLoader's drop_last.")
        method.num_examples.fill_(examples)
        self.example, self.points = batch[0], batch[1][0].numel()
        first = self._score([batch])  # also builds parameters that wait for data
        if not math.isfinite(first):
            raise ValueError(
                "The network's output is NaN or infinite before any training. It is given "
                "normalised inputs, which can be negative: check it on those."
            )
        self.best_score = self.first_score = math.inf if held is None else self._score(held)
        self.limit = _BLOW_UP * max(1, abs(first))
        self.best = Snapshot(method)

    def train(self, epochs: int, learning_rate: float, capped: bool) -> None:
        net = self.method.net
        settle = self.schedule.adaptive and depends_on_mode(net, self.method.encode(self.example))
        reserved = epochs // 5 if settle else 0
        start = Snapshot(self.method)
        self._run(epochs - reserved, learning_rate)
        left, again = epochs - reserved - len(self.history.train), self.history.best_epoch * 5 // 4
        if left and again and not self.history.diverged and (again <= left or not capped):
            # The best weights date from a high rate. A run that ends about then lets them settle.
            start.restore()
            self._run(again, learning_rate)
        if reserved and not self.history.diverged:
            # The spread has grown to cover the noise of dropout and of batch statistics, which
            # predictions do not have. Finish on the network as it will be sampled.
            with torch.enable_grad(), evaluating(net):
                self._run(min(reserved, len(self.history.train)), learning_rate / 3)

    def _run(self, epochs: int, learning_rate: float) -> None:
        history, first = self.history, len(self.history.train)
        optimizers = self.schedule.optimizers(
            [p for p in self.loss.parameters() if p.requires_grad]
        )
        average = Average(self.method) if self.schedule.adaptive else None
        total = epochs * self.steps_per_epoch
        bar = tqdm(total=epochs, unit="epoch", disable=self.hide_progress)
        try:
            for epoch in range(epochs):
                steps = range(epoch * self.steps_per_epoch, (epoch + 1) * self.steps_per_epoch)
                rates = [learning_rate * self.schedule.rate(step, total) for step in steps]
                history.train.append(self._epoch(optimizers, rates, average))
                history.learning_rate.append(rates[-1])
                with average.applied() if average else nullcontext():
                    self._judge(last=epoch == epochs - 1)
                bar.set_postfix(
                    loss=f"{(history.validation or history.train)[-1]:.4f}", refresh=False
                )
                bar.update()
                if history.diverged or self._overfits(first):
                    break
        finally:
            bar.close()
            self.best.restore()
            self.method.zero_grad()

    @torch.enable_grad()
    def _epoch(
        self, optimizers: list[torch.optim.Optimizer], rates: list[float], average: Average | None
    ) -> float:
        total: Tensor | float = 0.0
        count = 0
        for step, (x, y) in enumerate(self.batches):
            for optimizer in optimizers:
                optimizer.param_groups[0]["lr"] = rates[min(step, len(rates) - 1)]
                optimizer.zero_grad()
            loss = self.loss(x, y)
            (loss / len(x)).backward()
            try:
                for optimizer in optimizers:
                    optimizer.step()
            except torch.linalg.LinAlgError:  # the preconditioner met a gradient that is not finite
                return math.nan
            if average:
                average.update()
            total, count = total + loss.detach(), count + len(x)
        return float(total) / max(1, count)

    def _judge(self, last: bool) -> None:
        """Record the epoch's outcome, and keep the weights if they are the best."""
        history, score = self.history, -math.inf
        if self.held is not None:
            score = self._score(self.held)
            history.validation.append(score)
        if not (history.train[-1] < self.limit and self.best.live_is_finite()):
            history.diverged = True
        elif score <= self.best_score or (last and self._ties(score)):
            self.best_score, history.best_epoch = min(score, self.best_score), len(history.train)
            self.best.take()

    def _ties(self, score: float) -> bool:
        """Whether a validation score is too near the best to tell the two apart.

        The weights at the end of the schedule are then the better bet, since they have settled.
        """
        gain = min(abs(self.best_score), self.first_score - self.best_score)
        slack = max(self.method.validation_tie * gain, self.method.validation_slack * self.points)
        return self.schedule.adaptive and score <= self.best_score + slack

    def _overfits(self, first: int) -> bool:
        """Whether the validation score has been rising for longer than it fell since ``first``.

        A lack of new records is not enough: a lucky early score can stand for most of a good run.
        """
        best = max(first, self.history.best_epoch)
        since = self.history.validation[best:]
        if not self.schedule.adaptive or len(since) <= max(
            best - first, 10, 300 / self.steps_per_epoch
        ):
            return False
        recent = min(since[len(since) // 2 :])
        return recent > median(since[: len(since) // 2]) and not self._ties(recent)

    @torch.no_grad()
    def _score(self, batches: Iterable[Batch]) -> float:
        # The same noise each time, so that scores differ only through the weights.
        with seeded(self.validation_seed, self.method.device), evaluating(self.method.net):
            scores = [(float(self.loss(x, y)), len(x)) for x, y in batches]
        if not scores:
            raise ValueError("There are no validation batches. Check the DataLoader's drop_last.")
        return sum(score for score, _ in scores) / sum(count for _, count in scores)
