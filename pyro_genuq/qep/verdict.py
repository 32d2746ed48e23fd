"""The error bars that a finished solve is given, and whether it can be trusted."""

import torch
from torch import Tensor

from ..pde import Problem
from ..pde.units import rms
from ..solvers.check import MISFIT, missed_data
from .errors import Check
from .newton import widened
from .settings import Settings

_POOR = 0.05  # an estimated relative error that deserves a warning
_UNMET = 3e-3  # a relative residual that does, if it is everywhere and refinement leaves it
_LOCAL = 0.1  # the evenness below which a residual lies in a few places
# A field that answers this strongly to a residual is not determined. Long growth or weak conditions
# also give strong answers, so the bar is higher where there are enough conditions.
_LOOSE, _LOOSE_IF_CLOSED = 1e4, 1e6


def verdict(check: Check, disputed: bool) -> tuple[Tensor, float | None, str | None]:
    """A triangular root of the covariance, the estimated error, and the trouble if there is any.

    A solve is ``disputed`` if patches were tried after it, and did not converge.
    """
    sites, root, error = check.level.sites, check.level.solution.root, None
    calibrated = sites.physics is not None and sites.physics.learned and not sites.rests_on_data()
    if calibrated:
        root, error = check.inflation * root, check.error
        for site in sites:
            site.precision /= check.inflation**2
    disputed = disputed and check.error > _POOR / 5
    if trouble := _failure(check, disputed):
        lost = disputed or check.missed is not None or not check.level.solution.converged
        # At a kink or a shock, the step between levels has already measured the damage.
        if lost or not (calibrated and check.evenness < _LOCAL):
            share = max(min(2 * check.relative, 10), float(lost or check.stalled))
            root, error = _doubted(check, root, share), None if error is None else max(error, share)
    elif calibrated and (freed := _freed(check, root)) is not None:
        root, error = freed, 1.0
        trouble = "is not unique. Add conditions that determine every field, or pin a value"
    elif (excess := sites.excess_misfit()) > MISFIT:
        root, trouble = excess * root, missed_data(excess)
    if not trouble and error is not None:
        trouble = inaccuracy(error, check.level.setup.settings, check.level.problem)
    return root, error, trouble


def is_open(check: Check) -> bool:
    """Whether the problem seems to have many solutions."""
    problem = check.level.problem
    marches = problem.time_axis is not None and problem.is_closed  # and may be merely stiff
    seen = check.floating() or (check.resolved and not marches and _looseness(check))
    return bool(seen) or _lacks_conditions(check)


def inaccuracy(error: float, settings: Settings, problem: Problem) -> str | None:
    """The trouble with an estimated error, if it is large or more than the user asked for."""
    fixed = settings.inducing_points is not None
    remedy = _remedy(settings, problem)
    if error > _POOR:
        return f"is unresolved: its estimated error is {error:.0%}. Raise {remedy}"
    if error > settings.goal and (settings.tolerance or settings.budget) and not fixed:
        return (
            f"did not meet the tolerance of {settings.goal:.2g}: its estimated error is "
            f"{error:.2g}, which the error bars allow for. Raise tolerance, or {remedy}"
        )
    return None


def unconverged(settings: Settings, problem: Problem) -> str:
    """The trouble with steps that found no solution."""
    return (
        "did not converge. Check that the problem has a solution, give it a guess, or raise "
        + _remedy(settings, problem)
    )


def _remedy(settings: Settings, problem: Problem) -> str:
    limited = settings.budget or settings.allows_patches(problem)
    return "budget or time_limit" if limited else "inducing_points"


def _failure(check: Check, disputed: bool) -> str | None:
    physics, settings, problem = (
        check.level.sites.physics,
        check.level.setup.settings,
        check.level.problem,
    )
    if check.missed is not None:
        place = ", ".join(
            f"{a}={x:.4g}" for a, x in zip(problem.domain.axes, check.missed, strict=True)
        )
        return (
            f"missed a narrow feature near {place}. Widen it, or raise {_remedy(settings, problem)}"
        )
    if disputed or not check.level.solution.converged:
        return unconverged(settings, problem)
    if physics is None:
        return None
    unmet = physics.learned and check.stalled and check.relative > _UNMET and check.evenness > 0.5
    if unmet or not check.resolved:
        return (
            f"is unresolved: the relative residual at fresh points is {check.relative:.2g}. Check "
            "that the problem has a solution and that its conditions agree, or raise "
            + _remedy(settings, problem)
        )
    return None


def _lacks_conditions(check: Check) -> bool:
    """On a line they can be counted, unless the equation is singular and so needs fewer."""
    level, problem = check.level, check.level.problem
    if len(problem.domain.axes) > 1 or len(problem.fields) > 1 or not problem.is_forward:
        return problem.lacks_conditions
    equation, *others = check.fresh.placed
    orders = [read.orders[0] for read in equation.term.reads]
    if sum(each.term.rows * len(each.points) for each in others) >= max(orders):
        return False
    leading = check.fresh.linearised(level.unknowns)[0].by_read[0, orders.index(max(orders))].abs()
    return bool(leading.min() > 0.3 * leading.max())


def _size(check: Check, field: str) -> float:
    return max(check.level.setup.units.scales[field], float(check.means[field].std()))


def _doubted(check: Check, root: Tensor, share: float) -> Tensor:
    """Add a prior of that share of each field's size, and each parameter's own."""
    level = check.level
    parts = [root.new_full((len(b),), share * _size(check, f)) for f, b in level.bases.items()]
    return widened(root, torch.cat([*parts, level.problem.priors.spread.to(root)]).diag())


def _looseness(check: Check) -> list[float]:
    """For each field that answers too strongly to a residual, its size over its error bar."""
    level, floating = check.level, check.floating()
    noise = level.sites.noises[0].core * level.sites.noises[0].share
    most = noise * (_LOOSE_IF_CLOSED if level.problem.is_closed else _LOOSE)
    spreads = {f: float(rms(check.stds[f])) for f in level.problem.solved if f not in floating}
    return [_size(check, f) / std for f, std in spreads.items() if std > most * level.scales[f]]


def _freed(check: Check, root: Tensor) -> Tensor | None:
    """A root as wide as the fields along what the problem leaves open, or ``None`` if nothing is.

    The discretisation alone always singles out one solution, so the posterior would not show it.
    """
    level, floating, loose = check.level, check.floating(), _looseness(check)
    if _lacks_conditions(check):  # what is free may be singular or a thin layer, and go unseen
        return _doubted(check, root, 1)
    if loose:
        root = root * max(1, max(loose) / check.inflation)
    constants = root.new_zeros(len(floating), len(root))
    for row, field in zip(constants, floating, strict=True):
        basis = level.bases[field]
        row[level.system.columns[field]] = basis.constant(
            max(_size(check, field), float(rms(check.means[field])))
        )
    return widened(root, constants) if loose or floating else None
