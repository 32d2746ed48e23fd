"""Arrays and DataLoaders as examples that can be read by row, in ``(x, y)`` batches."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from ..arrays import as_pairs

type Batch = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class ArrayExamples:
    """Examples in memory."""

    x: Tensor
    y: Tensor

    def __len__(self) -> int:
        return len(self.x)

    def everything(self) -> Iterable[Batch]:
        """Every example, once."""
        size = max(1, 2**22 // (self.x[0].numel() + self.y[0].numel()))
        return list(zip(self.x.split(size), self.y.split(size), strict=True))

    def whole(self) -> Batch:
        """All rows in order, in one batch."""
        return self.x, self.y

    def read(self, rows: Tensor, size: int) -> Iterable[Batch]:
        """These rows in order."""
        return _ArrayBatches(self, rows, size, shuffle=False)

    def training(self, rows: Tensor | None, size: int) -> Iterable[Batch]:
        """These rows, or all, in a new order each time."""
        return _ArrayBatches(self, torch.arange(len(self)) if rows is None else rows, size, True)


@dataclass(frozen=True)
class LoaderExamples:
    """What a DataLoader's sampler yields. The rest of its dataset may be the user's test set."""

    loader: DataLoader[Any]
    prefix: str = ""  # for messages

    @cached_property
    def indices(self) -> Tensor:
        if isinstance(self.loader.dataset, IterableDataset) or self.loader.batch_sampler is None:
            raise ValueError(
                "Examples cannot be held out of a DataLoader that does not batch by index. "
                "Give validation data, or validation=0."
            )
        batches: Any = self.loader.batch_sampler
        plain = type(batches) is BatchSampler  # it may drop a few examples, others each time
        indices = [int(i) for i in (batches.sampler if plain else chain.from_iterable(batches))]
        if not indices:
            raise ValueError("There are no training batches. Check the DataLoader's drop_last.")
        return torch.tensor(indices).unique()

    def __len__(self) -> int:
        return len(self.indices)

    def everything(self) -> Iterable[Batch]:
        """The loader's own batches."""
        return _LoaderBatches(self.loader, self.prefix)

    def whole(self) -> Batch:
        """All rows in order, in one batch."""
        return gathered(self.read(torch.arange(len(self)), 1024))

    def read(self, rows: Tensor, size: int) -> Iterable[Batch]:
        """These rows in order."""
        return self._reloaded([part.tolist() for part in self.indices[rows].split(size)])

    def training(self, rows: Tensor | None, size: int) -> Iterable[Batch]:
        """The loader's own batches, less the examples that are not among these rows."""
        if rows is None:
            return self.everything()
        others = frozenset(self.indices.tolist()) - frozenset(self.indices[rows].tolist())
        return self._reloaded(_Without(self.loader.batch_sampler or [], others))

    def _reloaded(self, sampler: Iterable[list[int]]) -> Iterable[Batch]:
        names = ("num_workers", "collate_fn", "pin_memory", "worker_init_fn", "persistent_workers")
        options = {name: getattr(self.loader, name) for name in names}
        return _LoaderBatches(DataLoader(self.loader.dataset, batch_sampler=sampler, **options))


@dataclass(frozen=True)
class _LoaderBatches:
    """A DataLoader's batches, checked."""

    loader: DataLoader[Any]
    prefix: str = ""

    def __iter__(self) -> Iterator[Batch]:
        for batch in self.loader:
            if not isinstance(batch, tuple | list) or len(batch) != 2:
                raise TypeError(
                    "The DataLoader must yield (x, y) pairs, as one over TensorDataset(x, y) does."
                )
            yield as_pairs(batch[0], batch[1], self.prefix)


def gathered(batches: Iterable[Batch], numbers: float = math.inf, least: int = 1) -> Batch:
    """The first batches as one, up to about so many numbers, if that makes ``least`` examples."""
    kept, examples = [], 0
    for x, y in batches:
        kept.append((x, y))
        examples, numbers = examples + len(x), numbers - x.numel() - y.numel()
        if numbers <= 0 and examples >= least:
            break
    if not kept:
        raise ValueError("There are no batches. Check the DataLoader's drop_last.")
    # Fields may change their resolution from batch to batch.
    alike = [batch for batch in kept if batch[1].shape[1:] == kept[0][1].shape[1:]]
    x, y = map(torch.cat, zip(*alike, strict=True))
    return x, y


@dataclass(frozen=True)
class _ArrayBatches:
    """Batches of nearly equal size, so that none is a noisy remainder."""

    examples: ArrayExamples
    rows: Tensor
    size: int
    shuffle: bool

    def __iter__(self) -> Iterator[Batch]:
        rows = self.rows[torch.randperm(len(self.rows))] if self.shuffle else self.rows
        for part in rows.tensor_split(math.ceil(len(rows) / self.size)):
            yield self.examples.x[part], self.examples.y[part]


@dataclass(frozen=True)
class _Without:
    """A batch sampler less some examples."""

    batches: Iterable[list[int]]
    others: frozenset[int]

    def __iter__(self) -> Iterator[list[int]]:
        for batch in self.batches:
            if kept := [index for index in batch if int(index) not in self.others]:
                yield kept
