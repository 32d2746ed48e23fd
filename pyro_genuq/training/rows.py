"""Examples that can be read by row: tensors, and whatever is too large to be one."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from ..arrays import Array, by_rows, read_rows
from ..draws import with_gaps
from .batches import BLOCK, Batch, Batches, Share, own_part
from .devices import CPU, delivered, has_room
from .team import Team

_MOST_ROWS = 2**14  # in a block, since a Dataset makes an object of each


class RowExamples(ABC):
    """Examples of one shape. Their batches arrive on ``device``, or else where they are read."""

    device: torch.device | None

    @property
    def index_device(self) -> torch.device:
        """Where :meth:`take` needs no copy of its rows."""
        return CPU

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def take(self, rows: Tensor) -> Batch:
        """These rows, in this order."""

    @abstractmethod
    def only(self, rows: Tensor) -> "RowExamples":
        """Without the other rows."""

    @abstractmethod
    def masked(self, mask: Array) -> "RowExamples":
        """With NaN for the targets where the mask is false."""

    @abstractmethod
    def to(self, device: torch.device) -> "RowExamples":
        """For training on that device."""

    @cached_property
    def first(self) -> Batch:
        """The first example, as a batch."""
        return self.take(torch.zeros(1, dtype=torch.int64))

    @property
    def numbers(self) -> int:
        """How many an example holds."""
        return sum(values.numel() for values in self.first)

    def everything(self) -> Iterable[Batch]:
        """Every example, once."""
        size = min(max(1, BLOCK // max(1, self.numbers)), _MOST_ROWS)
        return map(self.take, torch.arange(len(self)).split(size))

    def whole(self) -> Batch:
        """All rows in order, in one batch."""
        return self.take(torch.arange(len(self)))

    def leading(self, rows: Tensor, size: int, numbers: int, least: int) -> Batch:
        """The first of these rows, in whole batches up to about so many numbers or ``least``."""
        parts = math.ceil(len(rows) / size)
        each, rest = divmod(len(rows), parts)
        ends = (each + (torch.arange(parts) < rest)).cumsum(0)
        enough = ends[ends >= max(least, math.ceil(numbers / self.numbers))]
        return self.take(rows[: int(enough[0])] if len(enough) else rows)

    def read(self, rows: Tensor, size: int) -> Batches:
        """These rows in order."""
        return _RowBatches(self, rows, size, shuffle=False)

    def training(self, rows: Tensor | None, size: int) -> Batches:
        """These rows, or all, in a new order each time."""
        return _RowBatches(self, torch.arange(len(self)) if rows is None else rows, size, True)


@dataclass(frozen=True)
class TensorExamples(RowExamples):
    """Examples in memory."""

    x: Tensor
    y: Tensor
    device: torch.device | None = None

    @property
    def index_device(self) -> torch.device:
        return self.x.device if self.x.device == self.y.device else CPU

    def __len__(self) -> int:
        return len(self.x)

    def take(self, rows: Tensor) -> Batch:
        return self.x[rows], self.y[rows]

    def whole(self) -> Batch:
        return self.x, self.y

    def only(self, rows: Tensor) -> "TensorExamples":
        return TensorExamples(*self.take(rows))

    def masked(self, mask: Array) -> "TensorExamples":
        return TensorExamples(self.x, with_gaps(self.y, mask))

    def to(self, device: torch.device) -> "TensorExamples":
        place = device if has_room((self.x, self.y), device) else self.index_device
        return TensorExamples(self.x.to(place), self.y.to(place), device)


@dataclass(frozen=True)
class StoredExamples(RowExamples):
    """Examples that stay where they are, such as in a file, until a batch needs them."""

    count: int
    reader: Callable[[Tensor], Batch]
    device: torch.device | None = None

    def __len__(self) -> int:
        return self.count

    def take(self, rows: Tensor) -> Batch:
        return self.reader(rows)

    def only(self, rows: Tensor) -> "StoredExamples":
        return StoredExamples(len(rows), lambda some: self.take(rows[some]))

    def masked(self, mask: Array) -> "StoredExamples":
        keep = by_rows(mask, "mask")
        varies = keep.ndim == self.first[1].ndim and len(keep) > 1
        if varies and len(keep) != self.count:
            raise ValueError(
                f"mask has {len(keep)} rows, but there are {self.count} examples. Give one value "
                "per point."
            )

        def reader(rows: Tensor) -> Batch:
            x, y = self.take(rows)
            return x, with_gaps(y, read_rows(keep, rows, "mask") if varies else keep)

        return StoredExamples(self.count, reader)

    def to(self, device: torch.device) -> "StoredExamples":
        return replace(self, device=device)


@dataclass(frozen=True)
class _RowBatches(Batches):
    """Batches of nearly equal size, so that none is a noisy remainder."""

    examples: RowExamples
    rows: Tensor
    size: int
    shuffle: bool

    @property
    def fixed(self) -> bool:
        return isinstance(self.examples, TensorExamples)

    def shares(self, team: Team) -> Iterator[Share]:
        examples, rows = self.examples, self.rows
        if self.shuffle:
            rows = team.first(rows[torch.randperm(len(rows))])
        rows = delivered(rows, examples.index_device)
        for batch in rows.tensor_split(math.ceil(len(rows) / self.size)):
            part, counts = own_part(len(batch), team)
            x, y = examples.take(batch[part])
            pair = delivered(x, examples.device), delivered(y, examples.device)
            yield Share(pair, len(batch), counts)
