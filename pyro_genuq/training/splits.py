"""Choosing the examples to hold out, so that training learns nothing about them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..arrays import example_hashes
from ..methods.ridge import Fold
from .ordering import drifts, overlap

FEW = 10  # held-out examples, below which calibration is a guess
SPLITS = ("auto", "random", "blocks", "last")
_COPIES = 0.1  # the share of rows that repeat another, from which they would mislead calibration


@dataclass(frozen=True)
class Split:
    """Rows in the order in which they are held out, in units that are never divided."""

    kind: str
    rows: Tensor
    ends: Tensor  # of the units, as positions in rows
    gap: int = 0  # rows to each side of a held-out one that overlap it, and so do not train

    @classmethod
    def of(
        cls, how: Any, count: int, x: Tensor, y: Tensor, hashes: Tensor | None = None
    ) -> "Split":
        """Arrange ``count`` examples, of which ``x`` and ``y`` are the first ones in order.

        Given all their ``hashes``, ``"auto"`` keeps the copies of an example together.
        """
        every = torch.arange(1, count + 1)
        if not isinstance(how, str):
            return cls._grouped("groups", group_numbers(how, count))
        if how not in SPLITS:
            raise ValueError(f"Unknown split {how!r}. Give one of {SPLITS}, or group labels.")
        gap = 0 if how == "random" else min(max(overlap(x), overlap(y)), count // 8)
        if how == "last":
            return cls(how, count - every, every, gap)
        if how == "random" or (how == "auto" and (count < 20 or not (gap or drifts(x, y)))):
            if how == "auto" and hashes is not None and _has_copies(hashes, x):
                return cls._grouped("copies", hashes.unique(return_inverse=True)[1])
            return cls("random", torch.randperm(count), every)
        # Long series give 20 blocks, and those that are held out together lie far apart. In short
        # ones they adjoin, or most held-out rows would have a neighbour in training.
        number, step = (20, 7) if count >= 20 * max(8, 5 * gap) else (min(count, 10), 1)
        blocks = (count - every).tensor_split(number)
        spread = [blocks[step * i % len(blocks)] for i in range(len(blocks))]
        return cls("blocks", torch.cat(spread), torch.tensor([*map(len, spread)]).cumsum(0), gap)

    @classmethod
    def _grouped(cls, kind: str, group: Tensor) -> "Split":
        group = torch.randperm(int(group.max()) + 1)[group]
        return cls(kind, group.argsort(stable=True), group.bincount().cumsum(0))

    def folds(self, share: float | None, members: int) -> list[Fold]:
        """A fold for each member. Neighbouring members' folds overlap by half.

        An example that two members have not seen shows how much of their error is their own.
        """
        if members == 1 or self.kind == "last":
            usual = max(0.15, min(1 / 3, FEW / len(self.rows)))
            return [self._fold(0, self._units(share or usual))] * members
        count = len(self.ends)
        parts = round(2 / share) if share else max(10, members)
        if count < parts:  # one unit is as much as a member can spare
            return [self._fold(k // 2 % count, k // 2 % count + 1) for k in range(members)]
        cuts = [0]
        for part in range(1, parts):
            cuts.append(min(max(self._units(part / parts), cuts[-1] + 1), count - parts + part))
        cuts += [count + cut for cut in cuts] + [2 * count]
        return [self._fold(cuts[k % parts], cuts[k % parts + 2]) for k in range(members)]

    def describe(self) -> str:
        """In a few words, for users."""
        ways = {"random": "at random", "blocks": "in blocks", "last": "last", "groups": "by group"}
        ways["copies"] = "at random, each with its copies"
        return ways[self.kind] + (f", {self.gap} rows apart from the rest" if self.gap else "")

    def _units(self, share: float) -> int:
        """How many of the first units come nearest to that share of the rows."""
        return int((self.ends - share * len(self.rows)).abs().argmin()) + 1

    def _fold(self, start: int, stop: int) -> Fold:
        starts = torch.cat([torch.zeros(1).long(), self.ends, len(self.rows) + self.ends])
        return self.without(self.rows.repeat(2)[starts[start] : starts[stop]])

    def without(self, held: Tensor) -> Fold:
        """The fold that holds these rows out."""
        count = len(self.rows)
        marks = torch.zeros(count + 1).long().index_fill(0, held + 1, 1).cumsum(0)
        low, high = (self.rows - self.gap).clamp_min(0), (self.rows + self.gap + 1).clamp_max(count)
        train = self.rows[marks[high] == marks[low]]
        if count == 1:
            raise ValueError("One example shows no spread to learn. Give more examples.")
        if not len(train):
            raise ValueError(
                f"Holding out {len(held)} of {count} example(s) {self.describe()} leaves none to "
                "train on. Give more examples or groups, separate validation data, or validation=0."
            )
        return train, held


def _has_copies(hashes: Tensor, x: Tensor) -> bool:
    """Whether many rows repeat another, and not by chance, as rows of a few discrete values do.

    Where they repeat by chance, most inputs also recur with other outputs.
    """
    if not 2 * FEW <= len(hashes.unique()) <= (1 - _COPIES) * len(hashes):
        return False
    return len(example_hashes(x, x).unique()) > 0.9 * len(hashes[: len(x)].unique())


def group_numbers(labels: Any, count: int) -> Tensor:
    """A number from zero for each example's label."""
    labels = labels.numpy(force=True) if isinstance(labels, Tensor) else np.asarray(labels)
    if labels.shape != (count,):
        raise ValueError(
            f"There are {count} examples, but the group labels have shape {labels.shape}. "
            "Give one label for each."
        )
    return torch.from_numpy(np.unique(labels.astype(str), return_inverse=True)[1])
