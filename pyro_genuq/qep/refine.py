"""Solving at finer and finer resolution, until the error is small enough or the budget is spent."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..pde.names import Derivative
from ..pde.units import rms
from . import newton
from .basis import FINEST, Basis
from .errors import Check
from .evidence import USUAL_LENGTHSCALE, Search, inferred_basis
from .level import Level, Setup
from .marching import march, time_axis
from .system import flat

_GROWTH = 1.7  # of the inducing points from level to level
_CHEAP = 500  # inducing points
_FINE = 1e-4  # an estimated error
_SVI_POINTS, _SVI_FINEST = 256, 1e-7  # Adam needs a kernel matrix that is far from singular


def ordered_fields(setup: Setup) -> list[str]:
    """All fields, the solved ones first."""
    return list(dict.fromkeys((*setup.problem.solved, *setup.problem.fields)))


def untrained(setup: Setup) -> tuple[Level, float]:
    """A level to start ``SVI`` from, and how many standard deviations its first step would go."""
    axes, bases = len(setup.problem.domain.axes), {}
    size = setup.settings.inducing_points or (_SVI_POINTS if axes > 1 else _SVI_POINTS // 8)
    for field in ordered_fields(setup):
        bases[field] = basis = setup.basis(field)
        basis.place(
            setup.fixed_lengthscales or basis.longest([1.0] * axes, size, _SVI_FINEST), size
        )
    level = Level(setup, bases, None)
    for site in level.sites.priors.values():
        site.precision = 1.0
    system, unknowns = level.system, level.unknowns
    linear = system.linearised(unknowns)
    residual = flat([state.residual for state in linear])
    gaussian = newton.Gaussian(
        system, level.sites, system.jacobian(linear, unknowns), residual, unknowns
    )
    level.solution = newton.Solution(unknowns, gaussian.root(), converged=False, linear=False)
    return level, (gaussian.decrement / len(unknowns)) ** 0.5


def refine(setup: Setup, report: Callable[[Check], None]) -> Check:
    """Solve level by level, ``report`` each, and return the best."""
    problem, settings = setup.problem, setup.settings
    points = problem.domain.interior(500).to(setup.device)
    inferred = [field for field in problem.fields if field not in problem.solved]
    unsearched = bool(inferred) and settings.lengthscale is None
    sizes, last = _sizes(setup), None
    for size in sizes:
        coarser = last and last.level
        level = Level(
            setup,
            {f: _basis(setup, f, size, coarser, points) for f in ordered_fields(setup)},
            coarser,
        )
        level.solve()
        check = Check.of(level, points)
        if not check.resolved and problem.is_forward and size <= _CHEAP:
            check = _restarted(check, points)
            level = check.level
        # Two coarse levels can agree by both missing what the data show.
        ripe = size > sizes[-1] / 6 and level.sites.excess_misfit() < 1.5
        settled = ripe and last is not None and not problem.is_forward and check.agrees_with(last)
        if unsearched and (level.sites.sharp or settled or size == sizes[-1]):
            for scan in (True, False) if problem.equation else (True,):
                for field in inferred:
                    Search(level, field).run(scan)
                level.solve()
            check, unsearched, settled = Check.of(level, points), False, False
        elif last is not None and level.sites.physics is not None:
            check.calibrate(last)
        report(check)
        if (
            last is not None
            and problem.is_forward
            and last.error < _FINE
            and check.gain_over(last) > 1
            and settings.inducing_points is None
        ):
            break  # rounding has taken over
        if (
            last is not None
            and size > _CHEAP
            and not (level.solution.converged or last.level.solution.converged)
        ):
            return check
        last = check
        done = check.resolved and (
            settled or (problem.is_forward and check.error < settings.tolerance)
        )
        if done and settings.inducing_points is None and not unsearched:
            break
    assert last is not None
    return last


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


def _sizes(setup: Setup) -> list[int]:
    """The inducing points of each solved field, level by level."""
    most, least = (
        setup.settings.budget(setup.problem),
        10 * 2 ** min(3, len(setup.problem.domain.axes)),
    )
    if setup.problem.equation is None:
        return [most]
    sizes = [most, max(1, round(most / _GROWTH))]
    while sizes[-1] / _GROWTH >= least:
        sizes.append(round(sizes[-1] / _GROWTH))
    return sizes[::-1]


def _basis(setup: Setup, field: str, size: int, coarser: Level | None, points: Tensor) -> Basis:
    axes, fixed = len(setup.problem.domain.axes), setup.fixed_lengthscales
    if field not in setup.problem.solved:
        first = fixed or [USUAL_LENGTHSCALE] * axes
        return coarser.bases[field] if coarser else inferred_basis(setup, field, first)
    basis = setup.basis(field)
    shape = _shape(coarser, field, points[:200]) if coarser and not fixed else [1.0] * axes
    # A large amplitude means that the solution is rough for its kernel. It then does better with
    # shorter length-scales, whose last features are further from rounding.
    amplitude = coarser.sites.priors[field].scale if coarser else 100
    least = FINEST * min(max(1, amplitude / 2) ** 2, 1e3)
    least = (
        _SVI_FINEST if setup.settings.amplitude else least
    )  # the last features need room to grow
    basis.place(
        fixed or basis.longest(shape, size, least), size, beyond=not setup.settings.amplitude
    )
    return basis


def _shape(level: Level, field: str, points: Tensor) -> list[float]:
    """Length-scales in proportion, shorter along the axes that the level resolves worst.

    The last features hold what the first ones could not. Where that part varies faster along an
    axis than those features usually do, the axis lacks resolution.
    """
    weights, axes = level.unknowns[level.system.columns[field]], range(points.shape[1])
    tail = torch.cat([weights[None], torch.randn(16, len(weights)).to(weights)])
    tail[:, : int(0.6 * len(weights))] = 0
    excess = []
    for axis in axes:
        slopes = level.mean(Derivative(field, tuple(int(a == axis) for a in axes)), points, tail)
        excess.append(float(rms(slopes[0]) / rms(slopes[1:].flatten())) + 1e-300)
    pairs = zip(level.bases[field].lengthscales, excess, strict=True)
    return [scale**0.95 / max(each / max(excess), 0.5) ** 0.7 for scale, each in pairs]
