"""Solving at finer and finer resolution, until the error is small enough or the budget is spent."""

from collections.abc import Callable

from torch import Tensor

from . import newton, resolution
from .errors import Check
from .evidence import Search
from .level import Level, Setup
from .marching import march, time_axis
from .system import flat

_CHEAP = 500  # inducing points
_FINE = 1e-4  # an estimated error


def untrained(setup: Setup) -> tuple[Level, float]:
    """A level to start ``SVI`` from, and how many standard deviations its first step would go."""
    level = Level(setup, resolution.svi_bases(setup), None)
    for site in level.sites.priors.values():
        site.precision = 1.0
    system, unknowns = level.system, level.unknowns
    linear = system.linearised(unknowns)
    jacobian, residual = system.jacobian(linear, unknowns), flat([s.residual for s in linear])
    gaussian = newton.Gaussian(system, level.sites, jacobian, residual, unknowns)
    level.solution = newton.Solution(unknowns, gaussian.root(), converged=False, linear=False)
    return level, (gaussian.decrement / len(unknowns)) ** 0.5


def refine(setup: Setup, report: Callable[[Check], None]) -> Check:
    """Solve level by level, ``report`` each, and return the best."""
    problem, settings, sizes = setup.problem, setup.settings, resolution.sizes(setup)
    points, last = problem.domain.interior(500).to(setup.device), None
    unsearched = len(problem.solved) < len(problem.fields) and settings.lengthscale is None
    for size in sizes:
        coarser = last and last.level
        level = Level(setup, resolution.next_bases(setup, size, coarser), coarser)
        level.solve()
        check = Check.of(level, points)
        if not check.resolved and problem.is_forward and size <= _CHEAP:
            check = _restarted(check, points)
        # Two coarse levels can agree by both missing what the data show.
        ripe = not problem.is_forward and size > sizes[-1] / 6
        settled = ripe and last is not None and check.agrees_with(last)
        if unsearched and (level.sites.sharp or settled or size == sizes[-1]):
            check, unsearched, settled = _searched(level, points), False, False
        elif last is not None:
            check.calibrate(last)
        report(check)
        if last is not None and settings.inducing_points is None:
            if problem.is_forward and last.error < _FINE and check.gain_over(last) > 1:
                return last  # rounding has taken over
            accurate = problem.is_forward and check.error < settings.tolerance
            stuck = not (check.level.solution.converged or last.level.solution.converged)
            if (check.resolved and (settled or accurate)) or (stuck and size > _CHEAP):
                break
        last = check
    return check


def _restarted(check: Check, points: Tensor) -> Check:
    """The better of this solve and one without the coarser levels, which may have misled it."""
    first = check.level
    if first.solution.linear:
        return check
    level = Level(first.setup, first.bases, None)
    if (axis := time_axis(first.problem)) is not None:
        march(level, axis)
    level.solve()
    other = Check.of(level, points)
    return other if other.relative < check.relative else check


def _searched(level: Level, points: Tensor) -> Check:
    """The level solved with the best length-scales for the fields that only data inform."""
    problem = level.problem
    for scan in (True, False) if problem.equation else (True,):
        for field in problem.solved_first[len(problem.solved) :]:
            Search(level, field).run(scan)
        level.solve()
    return Check.of(level, points)
