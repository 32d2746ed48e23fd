"""``fit``: one entry point for methods, ensembles and solvers."""

import os
import time
import warnings
from functools import partial
from typing import Any, Literal

import torch
from torch import nn

from ..arrays import Array, check_whole
from ..methods import Ensemble, Method, Predictor, Ridge
from ..nets.mesh_net import MeshNet
from ..solvers import Solver
from .checkpoint import Stage
from .data import Data, Validation
from .devices import Device, checked_device, move, own_device
from .history import CalibrationWarning, DivergenceWarning, History
from .plan import Plan
from .schedules import SCHEDULES, Schedule
from .setting import setting, training
from .solving import solve
from .sources import Source
from .splits import FEW
from .spread import calibrate as calibrate_spread
from .team import Team, launched
from .trainer import Trainer


def fit(
    method: Predictor | Solver,
    x: Array | Source | None = None,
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
    device: Device | None = None,
    distributed: bool = True,
    seed: int | None = None,
    progress: bool | None = None,
) -> History:
    """Train ``method`` in place, keep the weights that score best on validation, and calibrate it.

    It minimises ``method.loss`` over ``method.model`` and ``method.guide``, as ``SVI`` would. The
    first fit also normalises the method on the training examples; later fits keep those units. If
    training diverges or is interrupted, the best weights so far are kept. Under the default
    schedule, the last weights are kept if their score is too near the best to tell them apart.

    Under ``torchrun``, or in a process group, the processes divide each batch among them. All must
    make the same call, and all end with the same method.

    A PDE solver takes no data, since its problem holds them. :class:`QEP` is solved from the start
    by Gauss-Newton steps. For a neural solver, an epoch is one step on all its points.

    Args:
        method: For example a :class:`GenUQ` or a :class:`QEP`.
        x: Inputs, examples first, or a ``Dataset`` or ``DataLoader`` of ``(x, y)`` pairs. NaN is
            filled with the training mean, with a :class:`MissingValueWarning`. Memory-mapped
            arrays and h5py datasets are read a batch at a time.
        y: Targets, examples first. NaN is left out.
        mask: Boolean, broadcastable to ``y``. Targets where it is false are left out too.
        validation: A pair ``(x, y)``, a ``Dataset``, a ``DataLoader``, or the share of the examples
            to hold out, by default 0.15, and 0.2 from each member of an ensemble. With 0, the last
            weights are kept and nothing is calibrated.
        split: How that share is held out: ``"random"``, in ``"blocks"`` of neighbours, the
            ``"last"`` rows, or in whole groups, given a label for each example. ``"auto"`` takes
            blocks if the rows overlap or drift as a series in time does, and else random rows.
        calibrate: Scale the noise so that 90% intervals hold 90% of the held-out targets.
        epochs: The most passes over the data. By default, about 3,600 steps' worth, and
            more for large data.
        batch_size: Of all processes together. By default 64, and less for small data or for large
            fields.
        learning_rate: The peak rate. By default the schedule's own, but 0.01 for GenUQ on an MLP.
        schedule: ``"auto"`` is SOAP with a linear decay, weight averaging and early stopping.
            ``"paper"`` is Adam at 1e-3, 1e-4, 1e-5 and 1e-6 for 400 epochs each.
        checkpoint: A file to keep the state of training in. If it exists, training goes on from it
            and ends with the weights of an unbroken fit.
        device: Where to move the method and train it. By default a method on a GPU stays there,
            and one on the CPU goes to the data's device.
        distributed: False gives each process a fit of its own.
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
    start, wanted = time.perf_counter(), None if device is None else checked_device(device)
    if isinstance(method, Solver):
        given = (x, y, mask, validation, batch_size, checkpoint)
        if schedule != "auto" or any(value is not None for value in given):
            raise TypeError(
                "A solver takes no data, batches, schedule or checkpoint here. Give data to "
                "its problem, as pde.Observations."
            )
        move(method, own_device(wanted or method.device))
        with training(seed, method.device):
            history = solve(method, epochs, learning_rate, hidden(progress, distributed))
    else:
        team = Team.joined(distributed)
        members = list(method.members) if isinstance(method, Ensemble) else [method]
        if team.size > 1:
            team.agree("methods or networks", [_outline(member) for member in members])
            recipe = epochs, batch_size, learning_rate, schedule, calibrate, checkpoint is None
            team.agree("settings", recipe)
            team.share(method)
        read = partial(Data, x, y, mask, validation, split, batch_size, team)
        with setting(team, read, checkpoint, seed, wanted, method.device) as here:
            move(method, here.device)
            data, history = here.data, History()
            if trained := [member for member in members if isinstance(member, Method)]:
                # On a mesh, a step's cost hardly grows with its batch.
                size = data.batch_size(isinstance(trained[0].net, MeshNet))
                folds = data.unseen_folds(trained)
                plan = Plan.of(data, len(trained), folds or [], size)
                stage = Stage(here.checkpoint, "fit") if here.checkpoint else None
                options = epochs, learning_rate, stage, hidden(progress, distributed), team
                history = train(trained, plan, SCHEDULES[schedule], *options, calibrate)
                for index, member in enumerate(trained):
                    data.record(member, folds[index][1] if folds else None)
                if calibrate and (folds is None or plan.checks):
                    warn_if_unsure(plan)
            if closed := [member for member in members if isinstance(member, Ridge)]:
                solve_ridges(closed, data)
            team.share(method)
        move(method, here.home)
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


def hidden(progress: bool | None, distributed: bool) -> bool | None:
    """Whether to hide the progress bar, or None to let the terminal decide."""
    if distributed and launched()[0]:
        return True
    return None if progress is None else not progress


def _outline(member: Predictor) -> list[Any]:
    """What must be alike for one process's state to fit another's method."""
    weights = member.net.named_parameters() if isinstance(member, Method) else ()
    shapes = [
        (name, p.dtype, p.requires_grad, nn.parameter.is_lazy(p) or p.shape) for name, p in weights
    ]
    return [type(member).__name__, str(member.settings()), shapes]


def train(
    members: list[Method],
    plan: Plan,
    schedule: Schedule,
    epochs: int | None,
    learning_rate: float | None,
    stage: Stage | None,
    hide_progress: bool | None,
    team: Team,
    calibrate: bool = True,
) -> History:
    """Normalise, train and calibrate methods together. Call it within :func:`training`."""
    for member in members:
        if not member.outputs.fitted:
            member.normalize_batches(plan.trained_on)
    trainer = Trainer(members, plan, schedule, team)
    planned = epochs or schedule.epochs(trainer.steps_per_epoch)
    own = members[0].learning_rate if schedule.adaptive else None
    rate = learning_rate or own or schedule.learning_rate
    history = trainer.train(planned, rate, epochs is not None, stage, hide_progress)
    if calibrate and plan.checks:
        history.spread = team.first(calibrate_spread(members, plan.checks, trainer.progress.seed))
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
