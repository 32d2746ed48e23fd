"""Telling examples in time order from a table that is merely sorted."""

import numpy as np
from torch import Tensor

from ..arrays import exact_dtype

_COLUMNS = 512  # of an example, for correlations
_PAIRS, _PROBES = 12, 64  # of rows, and of values in each, that are searched for copies


def overlap(values: Tensor) -> int:
    """How many following rows hold a shifted copy of part of a row, as sliding windows do."""
    rows = values.detach().reshape(len(values), -1).to("cpu", exact_dtype(values)).numpy()

    def shared(lag: int) -> float:
        shares = []
        for start in np.unique(np.linspace(0, len(rows) - lag - 1, _PAIRS).astype(int)):
            first, second = rows[start], rows[start + lag]
            moved = np.flatnonzero((first != second) & ~np.isnan(second))
            probes = moved[:: max(1, len(moved) // _PROBES)]
            probe, place = np.nonzero(second[probes, None] == first)
            shifts = np.unique(place - probes[probe], return_counts=True)[1]
            shares.append(shifts.max(initial=0) / max(1, len(probes)))
        return float(np.median(shares))

    far = len(rows) // 2
    if far < 4 or rows.shape[1] < 2 or (nearest := shared(1)) <= 0.2:
        return 0
    # Rounded or discrete values also recur by chance.
    chance = np.mean([shared(far + step) for step in (-1, 0, 1)])
    if nearest <= chance + 0.2:
        return 0
    low, high = 1, far
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if shared(middle) > chance + 0.04 else (low, middle)
    return low


def drifts(x: Tensor, y: Tensor) -> bool:
    """Whether most inputs, or most outputs of a field, wander from row to row as time series do.

    In a sorted table or a designed sweep, columns rise steadily or repeat their values instead.
    """
    flat = x.detach().reshape(len(x), -1).to("cpu", exact_dtype(x)).nan_to_num()
    changed = flat.diff(dim=0).abs_().amax(1) > 0
    if 10 <= changed.sum() < 0.7 * len(flat):  # runs of readings under one input, as on one day
        changes = flat[1:][changed].double()
        return bool(_irregular(changes)[changes.std(0) > 0].double().mean() > 0.5)
    if (inputs := _wandering(x)) <= 0.25:
        return False
    ordered_by_output = y[0].numel() == 1 and bool(_steady(y.reshape(-1, 1).double().cpu()))
    return not ordered_by_output and (inputs > 0.5 or _wandering(y) > 0.5)


def _steady(columns: Tensor) -> Tensor:
    steps = columns.diff(dim=0)
    rises, falls = (steps > 0).sum(0), (steps < 0).sum(0)
    return rises.minimum(falls) <= 0.15 * (rises + falls)


def _irregular(columns: Tensor) -> Tensor:
    return ((columns.diff(dim=0) == 0).double().mean(0) <= 0.3) & ~_steady(columns)


def _wandering(values: Tensor) -> float:
    """The share of the varying columns that follow their last value without repeating it."""
    columns = values.detach().reshape(len(values), -1)
    columns = columns[:, :: max(1, columns.shape[1] // _COLUMNS)].cpu().double()
    mean = Tensor.nanmean if columns.sum().isnan() else Tensor.mean
    centred = columns - mean(columns, 0)
    variance = mean(centred.square(), 0)
    correlation = mean(centred[1:] * centred[:-1], 0) / variance
    follows = (correlation > max(0.3, 2 / len(columns) ** 0.5)) & (variance > 0)
    return int(_irregular(columns[:, follows]).sum()) / max(1, int((variance > 0).sum()))
