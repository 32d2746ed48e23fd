"""Whatever a user gives as data, as examples."""

from collections.abc import Sized
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from ..arrays import as_pairs, by_rows, check_lengths, is_stored, read_rows
from .batches import Batch
from .loaders import LoaderExamples, collated
from .rows import RowExamples, StoredExamples, TensorExamples
from .team import Team

type Source = DataLoader[Any] | Dataset[Any]
type Examples = RowExamples | LoaderExamples
_BATCH_POINTS = 2**17


def is_source(given: Any) -> bool:
    """Whether it brings both inputs and targets."""
    return isinstance(given, DataLoader | Dataset | RowExamples)


def largest_batch(y: Tensor) -> int:
    """The default size for a batch of many examples with targets like these."""
    return min(64, max(4, _BATCH_POINTS // y[0].numel()))


def examples_of(x: Any, y: Any, team: Team, size: int | None, prefix: str = "") -> Examples:
    """Arrays ``x`` and ``y``, or a source ``x``. A stream is cut into batches of ``size``."""
    if isinstance(x, RowExamples):
        return x
    if isinstance(x, DataLoader):
        return LoaderExamples.of(x, team)
    if isinstance(x, IterableDataset):
        return LoaderExamples(DataLoader(x, size or _stream_batch(x), collate_fn=collated), team)
    if type(x) is TensorDataset and len(x.tensors) == 2:
        x, y = x.tensors
    elif isinstance(x, Dataset):
        if not (isinstance(x, Sized) and len(x)):
            raise ValueError(f"The {prefix}Dataset holds no examples, or has no __len__.")
        return StoredExamples(len(x), partial(_items, x))
    if not (is_stored(x) or is_stored(y)):
        x, y = as_pairs(x, y, prefix)
        return TensorExamples(x.detach(), y.detach())
    x, y = by_rows(x, f"{prefix}x"), by_rows(y, f"{prefix}y")
    check_lengths(x, y, prefix)
    return StoredExamples(
        len(x), lambda rows: (read_rows(x, rows, f"{prefix}x"), read_rows(y, rows, f"{prefix}y"))
    )


def _items(dataset: Any, rows: Tensor) -> Batch:
    several = getattr(dataset, "__getitems__", None)
    return collated(several(rows.tolist()) if several else [dataset[i] for i in rows.tolist()])


def _stream_batch(stream: IterableDataset[Any]) -> int:
    for example in stream:
        return largest_batch(collated([example])[1])
    raise ValueError("The IterableDataset holds no examples.")
