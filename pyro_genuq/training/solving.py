"""``fit`` for PDE solvers."""

import warnings

import torch
from tqdm.auto import tqdm

from ..pde.collocation import Collocation
from ..qep import QEP
from ..solvers import NeuralSolver, Outcome, Solver
from ..solvers.check import MISFIT, UNRESOLVED, missed_data
from .history import History, UnresolvedWarning
from .schedules import SCHEDULES, descend
from .weights import Snapshot

_STEPS, _STAGES, _LEARNING_RATE = 3000, 20, 1e-2


def solve(
    solver: Solver, steps: int | None, learning_rate: float | None, hide_progress: bool | None
) -> History:
    """Train a solver in place, and warn if its solution is not to be trusted."""
    if isinstance(solver, QEP):
        if steps or learning_rate:
            raise TypeError("QEP steps until it converges. Leave out epochs and learning_rate.")
        with tqdm(unit="level", disable=hide_progress) as bar:
            outcome = solver.solve(bar.update)
    elif isinstance(solver, NeuralSolver):
        outcome = _descend(solver, steps or _STEPS, learning_rate or _LEARNING_RATE, hide_progress)
    else:
        raise TypeError(f"fit cannot train a {type(solver).__name__}. Use SVI.")
    if outcome.trouble:
        warnings.warn(f"The solve {outcome.trouble}.", UnresolvedWarning, stacklevel=3)
    return History(
        outcome.residuals,
        outcome.fresh,
        best_epoch=len(outcome.fresh),
        error=outcome.error,
        resolved=outcome.trouble is None,
        tolerance_met=outcome.tolerance_met,
    )


def _descend(solver: NeuralSolver, steps: int, learning_rate: float, hide: bool | None) -> Outcome:
    schedule, loss = SCHEDULES["auto"], solver.loss(solver.model, solver.guide)
    optimizers = schedule.optimizers([p for p in loss.parameters() if p.requires_grad])
    fresh, last = Collocation(solver.problem).to(solver.device), Snapshot(solver)
    solver.draw_points(fresh)
    own, held, trouble = [], [], None
    loss.zero_grad()
    try:
        for stage in tqdm(torch.arange(steps).tensor_split(min(steps, _STAGES)), disable=hide):
            for step in stage.tolist():
                solver.anneal(step / steps)
                with torch.enable_grad():
                    loss().backward()
                descend(optimizers, learning_rate * schedule.rate(step, steps))
            if not last.live_is_finite():
                raise torch.linalg.LinAlgError
            last.take()
            own.append(solver.misfit(solver.collocation))
            held.append(solver.misfit(fresh))
    except torch.linalg.LinAlgError:  # the preconditioner, too, raises this on a NaN
        trouble = "diverged. Lower learning_rate, and check where the residual is undefined"
    finally:
        last.restore()
        solver.anneal(1)
        loss.zero_grad()
    if not trouble and not held[-1] < UNRESOLVED:
        trouble = (
            f"is unresolved: the relative residual at fresh points is {held[-1]:.2g}. Raise "
            "epochs, hidden or collocation_points"
        )
    if not trouble and (excess := solver.excess_misfit()) > MISFIT:
        trouble = missed_data(excess)
    if trouble:
        solver.distrust()
    return Outcome(own, held, None, trouble)
