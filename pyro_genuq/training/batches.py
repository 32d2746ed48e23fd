"""Training and validation data as streams of ``(x, y)`` batches."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from ..arrays import Array, as_pairs

Batch = tuple[Tensor, Tensor]
Validation = float | tuple[Array, Array] | DataLoader[Any]


@dataclass(frozen=True)
class ArrayBatches:
    """Batches of nearly equal size from the given rows, so that none is a noisy remainder."""

    x: Tensor
    y: Tensor
    rows: Tensor
    batch_size: int
    shuffle: bool

    def __iter__(self) -> Iterator[Batch]:
        rows = self.rows[torch.randperm(len(self.rows))] if self.shuffle else self.rows
        for part in rows.tensor_split(math.ceil(len(rows) / self.batch_size)):
            yield self.x[part], self.y[part]


@dataclass(frozen=True)
class LoaderBatches:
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


def split(
    x: Array | DataLoader[Any],
    y: Array | None,
    validation: Validation,
    batch_size: int | None,
    batch_points: int | None,
) -> tuple[Iterable[Batch], Iterable[Batch] | None]:
    """The training batches and the validation batches, if any.

    A default batch holds at most ``batch_points`` outputs, as long as that leaves a few examples.
    """
    share = validation if isinstance(validation, int | float) else 0
    if not 0 <= share < 1:
        raise ValueError(f"validation is the share to hold out, in [0, 1), not {validation}.")
    if isinstance(x, DataLoader):
        if y is not None or batch_size is not None:
            raise TypeError("A DataLoader brings its own targets and batch size. Leave both out.")
        train, held = _split_loader(x, share)
        size = x.batch_size or 32
    elif y is None:
        raise TypeError("fit needs targets: give arrays x and y, or a DataLoader of (x, y) pairs.")
    else:
        inputs, targets = (values.detach() for values in as_pairs(x, y))
        rows, others = _hold_out(torch.arange(len(inputs)), share)
        most = 64 if batch_points is None else max(4, batch_points // targets[0].numel())
        size = batch_size or min(64, most, max(16, len(rows) // 8))
        train = ArrayBatches(inputs, targets, rows, size, shuffle=True)
        held = _validation_batches(inputs, targets, others, size) if share else None
    if isinstance(validation, DataLoader):
        held = LoaderBatches(validation, "validation ")
    elif isinstance(validation, tuple | list) and len(validation) == 2:
        inputs, targets = as_pairs(*validation, "validation ")
        held = _validation_batches(inputs, targets, torch.arange(len(inputs)), size)
    elif not isinstance(validation, int | float):
        raise TypeError("validation must be a share, a pair (x, y) or a DataLoader.")
    return train, held


def _validation_batches(x: Tensor, y: Tensor, rows: Tensor, size: int) -> ArrayBatches:
    # A small set is scored several times over, so that the noise of the draws does not pick the
    # best epoch. Without gradients, twice the batch fits in the same memory.
    return ArrayBatches(x, y, rows.repeat(max(1, 4 * size // len(rows))), 2 * size, shuffle=False)


def _hold_out(rows: Tensor, share: float) -> tuple[Tensor, Tensor]:
    count = max(1, round(share * len(rows))) if share else 0
    if count >= len(rows):
        raise ValueError(
            f"Holding out {share:.0%} of {len(rows)} example(s) leaves none to train on. "
            "Give more examples, separate validation data, or validation=0."
        )
    shuffled = rows[torch.randperm(len(rows))]
    return shuffled[count:], shuffled[:count]


def _split_loader(
    loader: DataLoader[Any], share: float
) -> tuple[Iterable[Batch], Iterable[Batch] | None]:
    if not share:
        return LoaderBatches(loader), None
    if isinstance(loader.dataset, IterableDataset) or loader.batch_sampler is None:
        raise ValueError(
            "Examples cannot be held out of a DataLoader that does not batch by index. "
            "Give validation data, or validation=0."
        )
    # Only what the user's sampler yields is ours: the rest of the dataset may be their test set.
    batches = [list(batch) for batch in loader.batch_sampler]
    indices = torch.tensor([index for batch in batches for index in batch]).unique()
    held = _hold_out(indices, share)[1]

    def reloaded(sampler: Iterable[list[int]]) -> LoaderBatches:
        names = ("num_workers", "collate_fn", "pin_memory", "worker_init_fn", "persistent_workers")
        options = {name: getattr(loader, name) for name in names}
        return LoaderBatches(DataLoader(loader.dataset, batch_sampler=sampler, **options))

    train = reloaded(_Without(loader.batch_sampler, frozenset(held.tolist())))
    return train, reloaded([part.tolist() for part in held.split(len(batches[0]))])


@dataclass(frozen=True)
class _Without:
    """A batch sampler less the held-out examples."""

    batches: Iterable[list[int]]
    held: frozenset[int]

    def __iter__(self) -> Iterator[list[int]]:
        for batch in self.batches:
            if kept := [index for index in batch if int(index) not in self.held]:
                yield kept
