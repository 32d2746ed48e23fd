"""Solving at finer and finer resolution, until the error is small enough or the budget is spent."""

import time
from collections.abc import Callable

from torch import Tensor

from . import newton, resolution
from .errors import Check
from .evidence import Search
from .level import Level, Setup
from .marching import march
from .system import flat
from .verdict import is_open

_CHEAP = 500  # inducing points
_PATIENCE = 30  # convergence often quickens, so a foreseen error may be this much too large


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


def refine(setup: Setup, started: float, report: Callable[[Check], None]) -> Check:
    """Solve level by level, ``report`` each, and return the best. Time counts from ``started``."""
    problem, settings, sizes = setup.problem, setup.settings, resolution.sizes(setup)
    points = problem.domain.interior(500).to(setup.device)
    last: Check | None = None
    best = last
    unsearched = len(problem.solved) < len(problem.fields) and settings.lengthscale is None
    for size in sizes:
        coarser = last.level if last else None
        level = Level(setup, resolution.next_bases(setup, size, coarser), coarser)
        level.solve()
        check = Check.of(level, points)
        if problem.equation and size <= _CHEAP and _is_astray(check, last):
            check = _restarted(check, points)
            level = check.level
        # Two coarse levels can agree by both missing what the data show.
        ripe = not problem.is_forward and size > sizes[-1] / 6
        settled = ripe and last is not None and check.agrees_with(last)
        if unsearched and (level.sites.sharp or settled or size == sizes[-1]):
            check, unsearched, settled = _searched(level, points), False, False
        elif problem.equation:
            check.calibrate(last)
        report(check)
        # Rounding grows with the resolution, fastest under high derivatives, and can take over.
        worse = (
            problem.is_forward
            and best is not None
            and best.resolved
            and check.relative > 2 * best.relative
        )
        best = best if worse and settings.inducing_points is None else check
        if last is not None and settings.inducing_points is None:
            accurate = problem.is_forward and check.error < settings.goal
            stuck = not (check.level.solution.converged or last.level.solution.converged)
            saturated = best is not check and best is not last
            late = time.perf_counter() - started > settings.time_limit / 3  # for a next level
            if (
                (check.resolved and (settled or accurate))
                or (stuck and size > _CHEAP)
                or saturated
                or late
            ):
                break
            hopeless = size > sizes[-1] / 6 and _is_hopeless(check, last, sizes)
            if hopeless and needs_patches(best or check):
                break
        last = check
    assert best is not None
    return best


def needs_patches(check: Check) -> bool:
    """Whether the problem may go on to patches, and would gain by it."""
    settings, problem = check.level.setup.settings, check.level.problem
    done = check.resolved and check.error < settings.kernel_goal(problem)
    if done or not settings.allows_patches(problem):
        return False
    # Small patches could meet any surplus value with a kink, and hide that it is wrong.
    values = sum(len(term.points) for term in problem.terms if term.points is not None)
    surplus = values and problem.is_closed and values > len(check.floating(pinned=False))
    return not (surplus or is_open(check))


def _is_hopeless(check: Check, last: Check, sizes: list[int]) -> bool:
    """Whether the last level would miss the goal, if the error fell as for a smooth solution."""
    level = check.level
    coarse, fine, finest = (
        size ** (1 / len(level.problem.domain.axes))
        for size in (*(len(level.setup.finest(c.level.bases)) for c in (last, check)), sizes[-1])
    )
    gain = min(check.gain_over(last), 1) ** ((finest - fine) / max(fine - coarse, 1e-3))
    return check.error * gain > _PATIENCE * level.setup.settings.kernel_goal(level.problem)


def _is_astray(check: Check, last: Check | None) -> bool:
    """Whether a level failed, or may sit in a false minimum of an initial-value problem."""
    problem = check.level.problem
    if last is None or not check.resolved or not problem.is_forward:
        return not check.resolved
    slow = check.relative > 1e-3 and check.gain_over(last) > 0.5
    return slow and not check.level.solution.linear and problem.time_axis is not None


def _restarted(check: Check, points: Tensor) -> Check:
    """The better of this solve and one without the coarser levels, which may have misled it."""
    first = check.level
    level = Level(first.setup, first.bases, None)
    if not first.problem.is_forward:  # the fields may have followed the data and left the equation
        level.sites.slack = 0.1
    elif first.solution.linear:  # the solution may be far larger than its forcing
        level.start_boldly()
    elif (axis := first.problem.time_axis) is not None:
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
