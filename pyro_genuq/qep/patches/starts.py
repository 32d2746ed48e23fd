"""Rough solutions, reached through a chain of easier problems."""

import functools
import operator
from dataclasses import replace

import torch
from torch import Tensor

from .budget import Budget
from .marking import Marks, following, importance, shortfall, tails_of
from .partition import Fields, Partition
from .system import PatchSystem

_FIRST, _SHORTEST = 1 / 16, 2.0**-20  # windows, over the whole time
_EASIEST, _EASED_AIM = 4.0**6, 1e-3
_ROUNDS, _STEPS = 30, 8
_SHARE = 0.7  # of the budget


def marched(whole: Partition, axis: int, scales: Tensor, aim: float, budget: Budget) -> Partition:
    """Solve window by window in time, each from the end of the last.

    Over a short window the last state is a good start, and a front stays among the fine patches.

    Args:
        whole: One patch, with the fields' guesses.
        axis: Time.
        scales: Of the fields.
        aim: For the score of each patch, as far as the budget allows.
        budget: Of which a share is spent.
    """
    windows: list[Partition] = []
    past, now, length, least, left = None, 0.0, _FIRST, aim, _SHARE * budget.patches
    while now < 1:
        late = left < 2 * len(past or whole) or budget.elapsed() > _SHARE
        end = 1.0 if late or now + 1.3 * length > 1 else now + length
        box = replace(whole, lower=whole.lower.clone(), upper=whole.upper.clone())
        box.lower[:, axis], box.upper[:, axis] = now, end
        fair = max(left * ((end - now) / (1 - now)) ** 0.5 / 2, 4 * len(past or whole))
        most = max(min(left / 2, fair) if end < 1 else left, 1)
        first = following(box, _held(past or whole, axis, now), scales, aim / 3, most / 2)
        system, sound = _refined(PatchSystem(first, scales, past), aim, most, budget)
        # Shorter windows must leave enough patches to reach the end.
        shortest = max(_SHORTEST, (1 - now) * len(first) / max(left, 1) / 16)
        if not (sound or late) and length > shortest:
            length = (end - now) / 4
            continue
        windows.append(window := system.partition)
        past, left = window[window.upper[:, axis] == end], left - len(window)
        if sound:
            scales = scales.maximum(window.spreads())
        needed = len(window) * (1 - end) / (end - now)
        behind = left < min(needed, 0.75 * (1.2 - end) * _SHARE * budget.patches)
        aim = 2 * aim if behind else max(aim / 2, least)
        length = max(2 * min(end - now, _bearable(past, axis, scales, aim)), shortest)
        now = end
    return functools.reduce(operator.add, windows)


def eased(whole: Partition, scales: Tensor, budget: Budget) -> Partition:
    """Solve with the highest derivatives magnified, and bring them down step by step.

    A layer starts wide, where steps can move it to its place, and narrows there.
    """
    last, ease, factor = whole, _EASIEST, 4.0
    while budget.elapsed() < _SHARE:
        trial, most = max(1, ease / factor), _SHARE * budget.patches
        first = following(whole, _located(last), scales, _EASED_AIM / 3, most / 2)
        system, sound = _refined(PatchSystem(first, scales, ease=trial), _EASED_AIM, most, budget)
        if sound:
            last, ease, factor = system.partition, trial, min(factor**1.5, 4)
        else:
            factor **= 0.5
        if ease == 1 or factor < 1.1:
            break
    return last


def _refined(
    system: PatchSystem, aim: float, most: float, budget: Budget
) -> tuple[PatchSystem, bool]:
    """The system solved and refined, and whether that went well."""
    system.solve(_STEPS, aim)
    for _ in range(_ROUNDS):
        if not system.converged or budget.elapsed() > _SHARE:
            break
        marks, partition = Marks.of(system), system.partition
        along = marks.chosen(max(aim, 0.1 * float(marks.scores.max())), most - len(partition))
        if not along.any():
            break
        scales = system.scales.maximum(partition.spreads() / 10)
        finer = PatchSystem(partition.halved(along), scales, system.past, system.ease)
        if not budget.holds(finer):
            break
        system = finer.solve(_STEPS, aim)
    # Steps can also end in a false minimum, where smooth patches do not join.
    spent = len(system.partition) > most / 2
    return system, system.converged and shortfall(system) < (1000 if spent else 100) * aim


def _located(partition: Partition) -> Fields:
    return lambda points, _: partition.values(points)


def _held(past: Partition, axis: int, now: float) -> Fields:
    def fields(points: Tensor, _: Tensor) -> Tensor:
        return past.values(points.select_scatter(torch.full_like(points[:, 0], now), 1, axis))

    return fields


def _bearable(last: Partition, axis: int, scales: Tensor, aim: float) -> float:
    """The longest time that all the last patches could span."""
    tails = tails_of(last, scales)[:, axis] * importance(last)
    return float((last.widths[:, axis] * ((aim / tails) ** (1 / 6)).clamp(0.5, 64)).min())
