"""A start for nonlinear initial-value problems, found by letting time grow window by window.

From a constant, the linearised equation can grow without bound over a long time, and the steps then
settle on a steady state that ignores the initial condition.
"""

from dataclasses import replace

from torch import Tensor

from ..pde.terms import Placed
from . import newton
from .level import Level
from .system import System

_WINDOWS, _STEPS = 8, 4


def march(level: Level, axis: int) -> None:
    """Move a fresh level's unknowns to a rough solution."""
    for window in range(1, _WINDOWS):
        _solve_until(level, axis, window / _WINDOWS)
    level.start_scales(level.system)


def _solve_until(level: Level, axis: int, share: float) -> None:
    domain = level.problem.domain
    start, length = float(domain.lower[axis]), float(domain.lengths[axis])

    def squeezed(each: Placed) -> Placed:
        times = start + share * (each.points[:, axis] - start)
        return replace(each, points=each.points.select_scatter(times, 1, axis))

    def held(field: str, points: Tensor) -> Tensor:
        times = points[:, axis].clamp_max(start + share * length)
        return level.mean(field, points.select_scatter(times, 1, axis))

    placed = [squeezed(each) if each.term.points is None else each for each in level.system.placed]
    system = System(level.problem, level.bases, placed)
    level.start_scales(system)
    level.unknowns = newton.solve(system, level.sites, level.unknowns, _STEPS).unknowns
    # Beyond the window the basis extrapolates wildly, so hold the last state there.
    level.unknowns = level.fitted(held, level.unknowns[system.free])
