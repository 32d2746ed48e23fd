"""``fit``: one entry point for methods, ensembles and solvers."""

import os
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import pyro
import torch
from torch.utils.data import DataLoader

from ..arrays import Array, check_whole
from ..methods import Ensemble, Method, Predictor, Ridge
from ..nets.mesh_net import MeshNet
from ..seeding import seeded
from ..solvers import Solver
from .checkpoint import Checkpoint, Stage
from .data import Data, Validation
from .history import CalibrationWarning, DivergenceWarning, History
from .plan import Plan
from .schedules import SCHEDULES, Schedule
from .solving import solve
from .splits import FEW
from .spread import calibrate as calibrate_spread
from .trainer import Trainer


def fit(
    method: Predictor | Solver,
    x: Array | DataLoader[Any] | None = None,
    y: Array | None = None,
    *,
    mask: Array | None = None,
    validation: Validation | None = None,
    split: str | Array = "auto",
    calibrate: bool = True,
    epochs: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    schedule: Literal["auto", "paper"] = "auto",
    checkpoint: str | os.PathLike[str] | None = None,
    seed: int | None = None,
    progress: bool | None = None,
) -> History:
    """Train ``method`` in place, keep the weights that score best on validation, and calibrate it.

    It minimises ``method.loss`` over ``method.model`` and ``method.guide``, as ``SVI`` would. The
    first fit also normalises the method on the training examples; later fits keep those units. If
    training diverges or is interrupted, the best weights so far are kept. Under the default
    schedule, the last weights are kept if their score is too near the best to tell them apart.

    A PDE solver takes no data, since its problem holds them. :class:`QEP` is solved from the start
    by Gauss-Newton steps. For a neural solver, an epoch is one step on all its points.

    Args:
        method: For example a :class:`GenUQ` or a :class:`QEP`.
        x: Inputs, examples first, or a ``DataLoader`` of ``(x, y)`` batches. NaN is filled with
            the training mean, with a :class:`MissingValueWarning`.
        y: Targets, examples first. NaN is left out.
        mask: Boolean, broadcastable to ``y``. Targets where it is false are left out too.
        validation: A pair ``(x, y)``, a ``DataLoader``, or the share of the examples to hold out,
            by default 0.15, and 0.2 from each member of an ensemble. With 0, the last weights are
            kept and nothing is calibrated.
        split: How that share is held out: ``"random"``, in ``"blocks"`` of neighbours, the
            ``"last"`` rows, or in whole groups, given a label for each example. ``"auto"`` takes
            blocks if the rows overlap or drift as a series in time does, and else random rows.
        calibrate: Scale the noise so that 90% intervals hold 90% of the held-out targets.
        epochs: The most passes over the data. By default, about 3,600 steps' worth, and
            more for large data.
        batch_size: By default 64, and less for small data or for large fields.
        learning_rate: The peak rate. By default the schedule's own.
        schedule: ``"auto"`` is SOAP with a linear decay, weight averaging and early stopping.
            ``"paper"`` is Adam at 1e-3, 1e-4, 1e-5 and 1e-6 for 400 epochs each.
        checkpoint: A file to keep the state of training in. If it exists, training goes on from it
            and ends with the weights of an unbroken fit.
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
    if not isinstance(method, Predictor | Solver):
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
    start = time.perf_counter()
    stage = None if checkpoint is None else Stage(Checkpoint(checkpoint, seed), "fit")
    with training(stage.checkpoint.seed if stage else seed, method.device):
        if isinstance(method, Solver):
            given = (x, y, mask, validation, batch_size, checkpoint)
            if schedule != "auto" or any(value is not None for value in given):
                raise TypeError(
                    "A solver takes no data, batches, schedule or checkpoint here. Give data to "
                    "its problem, as pde.Observations."
                )
            history = solve(method, epochs, learning_rate, hide_progress)
        else:
            data = Data(x, y, mask, validation, split)
            members = list(method.members) if isinstance(method, Ensemble) else [method]
            history = History()
            if trained := [member for member in members if isinstance(member, Method)]:
                # On a mesh, a step's cost hardly grows with its batch.
                size = data.batch_size(batch_size, isinstance(trained[0].net, MeshNet))
                folds = data.unseen_folds(trained)
                plan = Plan.of(data, len(trained), folds or [], size)
                options = epochs, learning_rate, stage, hide_progress
                history = train(trained, plan, SCHEDULES[schedule], *options, calibrate=calibrate)
                for index, member in enumerate(trained):
                    data.record(member, folds[index][1] if folds else None)
                if calibrate and (folds is None or plan.checks):
                    warn_if_unsure(plan)
            if closed := [member for member in members if isinstance(member, Ridge)]:
                solve_ridges(closed, data)
            history.split = data.describe()
            data.tell_missing()
    history.seconds = time.perf_counter() - start
    if history.diverged:
        warnings.warn(
            f"Training diverged in epoch {len(history.train)}. The weights of epoch "
            f"{history.best_epoch} were kept. Fit again with a lower learning_rate.",
            DivergenceWarning,
            stacklevel=2,
        )
    return history


@contextmanager
def training(seed: int | None, device: torch.device) -> Iterator[None]:
    """A stream of noise of its own, no checks inside a step, and none of the caller's handlers."""
    with seeded(seed, device), pyro.poutine.block(), pyro.validation_enabled(False):
        yield


def train(
    members: list[Method],
    plan: Plan,
    schedule: Schedule,
    epochs: int | None,
    learning_rate: float | None,
    stage: Stage | None,
    hide_progress: bool | None,
    calibrate: bool = True,
) -> History:
    """Normalise, train and calibrate methods together. Call it within :func:`training`."""
    for member in members:
        if not member.outputs.fitted:
            member.normalize_batches(plan.trained_on)
    trainer = Trainer(members, plan, schedule)
    planned = epochs or schedule.epochs(trainer.steps_per_epoch)
    rate = learning_rate or schedule.learning_rate
    history = trainer.train(planned, rate, epochs is not None, stage, hide_progress)
    if calibrate and plan.checks:
        history.spread = calibrate_spread(members, plan.checks, trainer.progress.seed)
    return history


def solve_ridges(members: list[Ridge], data: Data) -> None:
    """One ridge cross-validates on all the data. Each of several has a fold of its own."""
    x, y = data.whole()
    own = data.folds(len(members)) if len(members) > 1 else []
    for index, member in enumerate(members):
        if own:
            member.solve(x, y, own[index][0], [own[index]])
        else:
            member.solve(x, y, torch.arange(data.count), data.cross_validation(x, y))
        data.record(member, None)


def warn_if_unsure(plan: Plan) -> None:
    """Say so if calibration had next to nothing to go by."""
    if plan.checks is None:
        cause = "An earlier fit trained on all these examples, so none could be held out"
    elif len(plan.checks.x) < FEW:
        cause = f"Calibration rests on {len(plan.checks.x)} held-out example(s)"
    else:
        return
    warnings.warn(
        f"{cause}, and intervals may be far too narrow. Give more examples or validation data, or "
        "fit a new Ensemble, which holds out more.",
        CalibrationWarning,
        stacklevel=3,
    )
