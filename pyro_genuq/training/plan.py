"""Which examples each member of a fit trains on, stops on and is calibrated on."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from ..arrays import Array, MissingValueWarning, as_pairs, as_tensor, example_hashes
from ..draws import with_gaps
from ..methods import Predictor
from .batches import ArrayExamples, Batch, LoaderExamples, gathered
from .splits import Fold, Split

Validation = float | tuple[Array, Array] | DataLoader[Any]
_BATCH_POINTS = 2**17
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

    train: list[Iterable[Batch]]
    held: list[Iterable[Batch]]  # empty without validation
    trained_on: Iterable[Batch]  # every example that some member trains on
    checks: HeldOut | None
    fingerprint: list[int]  # of the data and the split


class Data:
    """The examples of a fit, and the way to hold some out."""

    def __init__(
        self,
        x: Array | DataLoader[Any] | None,
        y: Array | None,
        mask: Array | None,
        validation: Validation | None,
        split: Any,
    ) -> None:
        self.examples: ArrayExamples | LoaderExamples
        if isinstance(x, DataLoader):
            if y is not None or mask is not None:
                raise TypeError(
                    "A DataLoader brings its own targets, with any NaN. Leave y and mask out."
                )
            self.examples = LoaderExamples(x)
        elif x is None or y is None:
            raise TypeError("fit needs data: give arrays x and y, or a DataLoader of (x, y) pairs.")
        else:
            y = y if mask is None else with_gaps(as_tensor(y, "y"), mask)
            self.examples = ArrayExamples(*(values.detach() for values in as_pairs(x, y)))
        self.share: float | None = None
        self.given: ArrayExamples | LoaderExamples | None = None
        if isinstance(validation, DataLoader):
            self.given = LoaderExamples(validation, "validation ")
        elif isinstance(validation, tuple | list) and len(validation) == 2:
            self.given = ArrayExamples(*as_pairs(*validation, "validation "))
        elif isinstance(validation, int | float):
            if not 0 <= validation < 1:
                raise ValueError(
                    f"validation is the share to hold out, in [0, 1), not {validation}."
                )
            self.share = validation
        elif validation is not None:
            raise TypeError("validation must be a share, a pair (x, y) or a DataLoader.")
        self.split: Split | None = None
        if self.given is None and self.share != 0:
            count = len(self.examples)
            first = gathered(self.examples.read(torch.arange(min(count, 4096)), 16), 2**22, 32)
            self.split = Split.of(split, count, *first)
        elif not (isinstance(split, str) and split == "auto"):
            raise TypeError("split says how to hold out a share. Leave it out, or give a share.")

    def describe(self) -> str:
        """How examples are held out, in a few words."""
        return self.split.describe() if self.split else "none" if self.given is None else "as given"

    @cached_property
    def survey(self) -> tuple[Tensor, int]:
        """A hash of every example, separate validation data included, and the missing inputs."""
        hashes, missing = [], 0
        for source in [self.examples] if self.given is None else [self.examples, self.given]:
            for x, y in source.everything():
                hashes.append(example_hashes(x, y))
                missing += int(x.isnan().sum())
        if not hashes:
            raise ValueError("There are no training batches. Check the DataLoader's drop_last.")
        return torch.cat(hashes), missing

    def record(self, method: Predictor) -> None:
        """Tell a trained method which examples it knows, and the user if inputs were filled in."""
        hashes, missing = self.survey
        earlier = method.known_examples
        method.known_examples = torch.cat([earlier[~torch.isin(earlier, hashes)], hashes])
        if missing:
            warnings.warn(
                f"x has {missing} missing values. Each is filled with its point's training mean.",
                MissingValueWarning,
                stacklevel=3,
            )

    def folds(self, members: int) -> list[Fold]:
        """Each member's rows, or nothing if none is held out of the data."""
        return self.split.folds(self.share, members) if self.split else []

    def batch_size(self, rows: int, any_points: bool = False) -> int:
        """The default for training on so many rows. It falls for large outputs."""
        if isinstance(self.examples, LoaderExamples):
            return self.examples.loader.batch_size or 32
        most = 64 if any_points else max(4, _BATCH_POINTS // self.examples.y[0].numel())
        return min(64, most, max(16, rows // 8))

    def plan(self, members: int, size: int | None = None, any_points: bool = False) -> Plan:
        """The batches of a fit of so many members."""
        examples, folds = self.examples, self.folds(members)
        if isinstance(examples, LoaderExamples) and size is not None:
            raise TypeError("A DataLoader brings its own batch size. Leave batch_size out.")
        fingerprint = [int(self.survey[0].sum()), *(folds[0][1][:16].tolist() if folds else [])]
        if not folds:
            rows = len(examples) if isinstance(examples, ArrayExamples) else 0
            size = size or self.batch_size(rows, any_points)
            train = examples.training(None, size)
            held, checks = self._given(members, size)
            return Plan([train] * members, held, train, checks, fingerprint)
        trains, helds = zip(*folds, strict=True)
        size = size or self.batch_size(len(trains[0]), any_points)
        holders = torch.stack([torch.isin(torch.arange(len(examples)), rows) for rows in helds])
        order = torch.randperm(len(examples))
        order = order[holders.any(0)[order]][:_CHECKED_ROWS]
        x, y = gathered(examples.read(order, 16), _CHECKED_NUMBERS, 32)
        return Plan(
            [examples.training(rows, size) for rows in _levelled(trains)],
            [_validation(examples, rows, size) for rows in _levelled(helds)],
            examples.training(torch.cat(trains).unique(), size),
            HeldOut(x, y, order[: len(x)], holders[:, order[: len(x)]]),
            fingerprint,
        )

    def whole(self) -> tuple[Batch, Tensor]:
        """All examples at once, followed by any separate validation data, and the former's rows."""
        own = self.examples.whole() if self.split else gathered(self.examples.everything())
        rows = torch.arange(len(own[0]))
        return own if self.given is None else gathered([own, *self.given.everything()]), rows

    def cross_validation(self, rows: Tensor, count: int) -> list[Fold]:
        """Folds of the ``count`` examples of :meth:`whole` that hold none out twice."""
        if self.split:
            return self.folds(1) if self.split.kind == "last" else self.split.folds(None, 10)[::2]
        return [(rows, rows if self.given is None else torch.arange(len(rows), count))]

    def _given(self, members: int, size: int) -> tuple[list[Iterable[Batch]], HeldOut | None]:
        if self.given is None:
            return [], None
        if isinstance(self.given, ArrayExamples):
            order = torch.randperm(len(self.given))[:_CHECKED_ROWS]
            held = _validation(self.given, torch.arange(len(self.given)), size)
            x, y = gathered(self.given.read(order, 16), _CHECKED_NUMBERS, 32)
        else:
            held, order = self.given.everything(), torch.arange(_CHECKED_ROWS)
            x, y = (values[:_CHECKED_ROWS] for values in gathered(held, _CHECKED_NUMBERS, 32))
        first = len(self.examples) if isinstance(self.examples, ArrayExamples) else 0
        holders = torch.ones(members, len(x), dtype=torch.bool)
        return [held] * members, HeldOut(x, y, first + order[: len(x)], holders)


def _levelled(parts: tuple[Tensor, ...]) -> list[Tensor]:
    """Each part repeated to the length of the longest, so that members step together."""
    positions = torch.arange(max(map(len, parts)))
    return [rows[positions % len(rows)] for rows in parts]


def _validation(
    examples: ArrayExamples | LoaderExamples, rows: Tensor, size: int
) -> Iterable[Batch]:
    # A small set is scored several times over, so that the noise of the draws does not pick the
    # best epoch. Without gradients, twice the batch fits in the same memory.
    return examples.read(rows.repeat(max(1, 4 * size // len(rows))), 2 * size)
