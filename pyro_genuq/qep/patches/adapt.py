"""Refining patches until the error is small enough or the budget is spent."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from ...pde.terms import Placed
from ...pde.units import estimate_units
from ..level import Level
from .bars import Bars
from .budget import Budget
from .marking import Marks, following
from .partition import Fields, Partition
from .starts import eased, marched
from .system import PatchSystem

type Report = Callable[[float, float], None]  # the residual at a solve's points and at fresh ones
_DEGREES = {1: 14, 2: 10, 3: 6, 4: 4}  # by the number of axes
_ROUNDS, _STEPS = 80, 12
_GROWTH = 1.5  # of the patches in a round
_FUTILE = 50  # patches, summed over rounds in a row whose steps did not converge
_POOR = 0.01  # an error at which another start is worth a try


def adapted(level: Level, spots: list[Placed], started: float, report: Report) -> Bars | None:
    """The best solution on patches of a level's problem, if the budget is enough for one."""
    problem, settings, units = level.problem, level.setup.settings, level.setup.units
    whole = Partition.whole(problem, _DEGREES[len(problem.domain.axes)], level.setup.device)
    if spots:  # which may be all that sets the fields' sizes
        whole, units = (
            replace(whole, spots=spots),
            estimate_units(problem, whole.lower.device, 2**15),
        )
    budget = Budget(settings.most_weights(problem) / whole.size, settings.time_limit, started)
    sizes = whole.lower.new_tensor([units.scales[field] for field in problem.fields])
    best: Bars | None = None
    for system in _starts(level, whole, sizes, budget) if budget.patches >= 1 else []:
        bars = _improved(system, sizes, settings.goal, settings.tolerance is None, budget, report)
        best = best if best and best.error <= bars.error else bars
        if best.error < max(_POOR, settings.goal) or budget.elapsed() > 0.5:
            break
    return best


def _starts(
    level: Level, whole: Partition, sizes: torch.Tensor, budget: Budget
) -> Iterator[PatchSystem]:
    """Rough solutions: the usual one, and for a nonlinear problem a more careful one."""
    problem = level.problem

    def fields(function: Callable[[str, torch.Tensor], torch.Tensor]) -> Fields:
        return lambda points, _: torch.stack(
            [function(field, problem.domain.from_unit(points)) for field in problem.fields], 1
        )

    def fitting(start: Callable[[Budget], Partition]) -> PatchSystem:
        share = budget
        while True:
            partition = start(share)
            system = PatchSystem.scaled(partition, sizes)
            if budget.holds(system) or len(partition) == 1:
                return system
            share = replace(share, patches=min(share.patches, len(partition)) / 2)

    guess, axis = whole.fitted(fields(level.guess)), problem.time_axis
    if axis is not None:
        # On a line accuracy is cheap, and a long orbit needs it to stay on course.
        aim = 1e-4 if len(problem.domain.axes) > 1 else 1e-9
        yield fitting(lambda share: marched(guess, axis, sizes, aim, share))
        if not level.solution.linear:
            yield fitting(lambda share: marched(guess, axis, sizes, aim / 100, share))
    else:
        mean = fields(level.mean)
        yield fitting(lambda share: following(whole, mean, sizes, 1e-3, min(4, share.patches)))
        if not level.solution.linear:
            yield fitting(lambda share: eased(guess, sizes, share))


def _improved(
    system: PatchSystem,
    sizes: torch.Tensor,
    goal: float,
    thrifty: bool,
    budget: Budget,
    report: Report,
) -> Bars:
    """Solve and halve in turn. If ``thrifty``, stop when that has ceased to pay."""
    per_score, futile, milestone = 0.01, 0, (0, math.inf)
    best, least = system, math.inf
    for _ in range(_ROUNDS):
        before = budget.elapsed()
        if not system.solve(_STEPS, late=budget.is_late).converged:
            system.crawl(_STEPS, budget.is_late)
        marks, partition = Marks.of(system), system.partition
        score, count, lasted = float(marks.scores.norm()), len(partition), budget.elapsed() - before
        report(marks.own, marks.fresh)
        if (system.converged, -marks.misfit / 3) >= (best.converged, -least):
            best, least = system, marks.misfit
        if system.converged and per_score * score < goal:
            if (bars := Bars.of(system, sizes, budget)).error < goal or not score:
                return bars
            per_score = bars.error / score
        futile = 0 if system.converged else futile + count
        milestone = (count, score) if score < milestone[1] / 2 else milestone
        stalled = count > 4 * milestone[0] and score < (1e-3 if thrifty else 1e-10)
        room = min(
            max((_GROWTH - 1) * count, 2 ** partition.lower.shape[1]), budget.patches - count
        )
        along = marks.chosen(0.01 * float(marks.scores.max()), room)
        if futile > _FUTILE or stalled or room < count / 20 or not along.any():
            break
        finer = partition.halved(along)
        # The next round's time grows at most with the square, and its error bars take longer.
        if budget.elapsed() + 2.2 * (len(finer) / count) ** 2 * lasted > 1:
            break
        if not budget.holds(ahead := PatchSystem.scaled(finer, sizes)):
            break
        system = ahead
    closer = system is not best and marks.misfit < 3 * least  # but unconverged
    bars = Bars.of(best, sizes, budget, system.partition if closer else None)
    if futile > _FUTILE and bars.error > _POOR:  # a false minimum, which finer steps cannot leave
        best.converged = False
        return Bars.of(best, sizes, budget)
    return bars
