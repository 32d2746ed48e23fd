"""Which examples each member of a fit trains on, stops on and is calibrated on."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .batches import Batches, gathered
from .data import Data
from .rows import RowExamples
from .sources import Examples
from .splits import Fold

_CHECKED_ROWS, _CHECKED_NUMBERS = 2048, 2**21  # held-out examples that draws are judged on


@dataclass(frozen=True)
class HeldOut:
    """Examples that some members did not train on."""

    x: Tensor
    y: Tensor
    rows: Tensor  # in the data, followed by any separate validation data
    holders: Tensor  # (members, examples): who held each one out


@dataclass(frozen=True)
class Plan:
    """Batches for each member, in equal numbers."""

    train: list[Batches]
    held: list[Batches]  # empty without validation
    trained_on: Batches  # every example that some member trains on
    checks: HeldOut | None
    fingerprint: list[int]  # of the data and the split

    @classmethod
    def of(cls, data: Data, members: int, folds: Sequence[Fold], size: int) -> "Plan":
        """Batches of ``size`` for a fold each, or for all the data if there are no folds."""
        examples = data.examples
        fingerprint = [int(data.hashes.sum()), *(folds[0][1][:16].tolist() if folds else [])]
        if not folds:
            train = examples.training(None, size)
            held, checks = _given(data, members, size)
            return cls([train] * members, held, train, checks, fingerprint)
        trains, helds = zip(*folds, strict=True)
        holders = torch.stack([torch.isin(torch.arange(len(examples)), rows) for rows in helds])
        order = torch.randperm(len(examples))
        order = order[holders.any(0)[order]][:_CHECKED_ROWS]
        x, y = examples.leading(order, 16, _CHECKED_NUMBERS, 32)
        return cls(
            [examples.training(rows, size) for rows in _levelled(trains)],
            [_validation(examples, rows, size) for rows in _levelled(helds)],
            examples.training(torch.cat(trains).unique(), size),
            HeldOut(x, y, order[: len(x)], holders[:, order[: len(x)]]),
            fingerprint,
        )


def _given(data: Data, members: int, size: int) -> tuple[list[Batches], HeldOut | None]:
    if data.given is None:
        return [], None
    if isinstance(data.given, RowExamples):
        order = torch.randperm(len(data.given))[:_CHECKED_ROWS]
        held = _validation(data.given, torch.arange(len(data.given)), size)
        x, y = data.given.leading(order, 16, _CHECKED_NUMBERS, 32)
    else:
        held, order = data.given.everything(), torch.arange(_CHECKED_ROWS)
        x, y = (values[:_CHECKED_ROWS] for values in gathered(held, _CHECKED_NUMBERS, 32))
    holders = torch.ones(members, len(x), dtype=torch.bool)
    return [held] * members, HeldOut(x, y, data.count + order[: len(x)], holders)


def _levelled(parts: tuple[Tensor, ...]) -> list[Tensor]:
    """Each part repeated to the length of the longest, so that members step together."""
    positions = torch.arange(max(map(len, parts)))
    return [rows[positions % len(rows)] for rows in parts]


def _validation(examples: Examples, rows: Tensor, size: int) -> Batches:
    # A small set is scored several times over, so that the noise of the draws does not pick the
    # best epoch. Without gradients, twice the batch fits in the same memory.
    return examples.read(rows.repeat(max(1, 4 * size // len(rows))), 2 * size)
