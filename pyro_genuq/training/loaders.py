"""Examples that come from a DataLoader, or from a stream with no rows to ask for."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from ..arrays import as_tensor
from ..seeding import forked_rng
from .batches import Batch, Batches, Share, gathered, own_part
from .devices import CPU, delivered
from .team import ALONE, Team

_OPTIONS = (
    *("num_workers", "collate_fn", "pin_memory", "worker_init_fn", "persistent_workers"),
    *("multiprocessing_context", "prefetch_factor", "timeout"),
)


@dataclass(frozen=True)
class LoaderExamples:
    """What a DataLoader's sampler yields. The rest of its dataset may be the user's test set."""

    loader: DataLoader[Any]
    team: Team = ALONE
    device: torch.device | None = None

    @classmethod
    def of(cls, loader: DataLoader[Any], team: Team) -> "LoaderExamples":
        """The same examples in every process."""
        if team.size == 1 or not _is_indexed(loader):
            return cls(loader, team)
        batches: Any = loader.batch_sampler
        sampler: Any = batches.sampler if type(batches) is BatchSampler else None
        if getattr(type(sampler), "__iter__", None) is DistributedSampler.__iter__:
            # Its shards are padded with repeats, and could not leave the held-out examples out.
            size = batches.batch_size * sampler.num_replicas
            sampler = (RandomSampler if sampler.shuffle else SequentialSampler)(sampler.dataset)
            options = _options(loader) | {"sampler": sampler, "drop_last": batches.drop_last}
            loader = DataLoader(loader.dataset, size, **options)
        if type(sampler) in (RandomSampler, SequentialSampler):
            team.agree("data", len(sampler.data_source))
        else:
            with forked_rng(CPU):
                team.agree("data", hash(tuple(cls(loader).indices.tolist())))
        return cls(loader, team)

    @cached_property
    def indices(self) -> Tensor:
        if not _is_indexed(self.loader):
            raise ValueError(
                "Examples cannot be held out of an IterableDataset, or of a DataLoader that does "
                "not batch by index. Give validation data, or validation=0."
            )
        batches: Any = self.loader.batch_sampler
        plain = type(batches) is BatchSampler  # it may drop a few examples, others each time
        indices = [int(i) for i in (batches.sampler if plain else chain.from_iterable(batches))]
        if not indices:
            raise ValueError("There are no training batches. Check the DataLoader's drop_last.")
        return self.team.first(torch.tensor(indices).unique())

    @property
    def batch_size(self) -> int:
        """The loader's, or a guess."""
        return self.loader.batch_size or 32

    def __len__(self) -> int:
        return len(self.indices)

    def to(self, device: torch.device) -> "LoaderExamples":
        """For training on that device."""
        placed = replace(self, device=device)
        if "indices" in vars(self):  # a random sampler would give others if it were asked again
            vars(placed)["indices"] = self.indices
        return placed

    def everything(self) -> Batches:
        """The loader's own batches."""
        if self.team.size == 1 or not _is_indexed(self.loader):
            return _LoaderBatches(self.loader, self.device)
        loader = _reloaded(self.loader, self._order(), self.loader.generator)
        return _LoaderBatches(loader, self.device)

    def whole(self) -> Batch:
        """All rows in order, in one batch."""
        return gathered(self.read(torch.arange(len(self)), 1024))

    def leading(self, rows: Tensor, size: int, numbers: int, least: int) -> Batch:
        """The first of these rows, in whole batches up to about so many numbers or ``least``."""
        return gathered(self.read(rows, size), numbers, least)

    def read(self, rows: Tensor, size: int) -> Batches:
        """These rows in order."""
        parts = [part.tolist() for part in self.indices[rows].split(size)]
        return _LoaderBatches(_reloaded(self.loader, parts), self.device)

    def training(self, rows: Tensor | None, size: int) -> Batches:
        """The loader's own batches, less the examples that are not among these rows."""
        if rows is None:
            return self.everything()
        others = frozenset(self.indices.tolist()) - frozenset(self.indices[rows].tolist())
        return _LoaderBatches(_reloaded(self.loader, _Without(self._order(), others)), self.device)

    def _order(self) -> Iterable[list[int]]:
        return _Leaders(self.loader.batch_sampler or [], self.team)


def collated(examples: Sequence[Any]) -> Batch:
    """A Dataset's ``(x, y)`` pairs as one batch."""
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in examples):
        raise TypeError("The Dataset must yield (x, y) pairs, as TensorDataset(x, y) does.")
    xs, ys = ([as_tensor(pair[i], name) for pair in examples] for i, name in enumerate("xy"))
    if len({(u.shape, v.shape) for u, v in zip(xs, ys, strict=True)}) > 1:
        raise ValueError("The Dataset's examples differ in shape. Train on one shape.")
    return torch.stack(xs).detach(), torch.stack(ys).detach()


def _is_indexed(loader: DataLoader[Any]) -> bool:
    return not isinstance(loader.dataset, IterableDataset) and loader.batch_sampler is not None


def _reloaded(
    loader: DataLoader[Any], batches: Iterable[list[int]], generator: Any = None
) -> DataLoader[Any]:
    options = _options(loader)
    return DataLoader(loader.dataset, batch_sampler=batches, generator=generator, **options)


def _options(loader: DataLoader[Any]) -> dict[str, Any]:
    return {name: getattr(loader, name) for name in _OPTIONS}


@dataclass(frozen=True)
class _LoaderBatches(Batches):
    """A DataLoader's batches. A process loads only its share of them, if they go by index."""

    loader: DataLoader[Any]
    device: torch.device | None
    divided: dict[Team, DataLoader[Any]] = field(default_factory=dict)  # keeps workers alive

    def shares(self, team: Team) -> Iterator[Share]:
        if team.size == 1 or not _is_indexed(self.loader):
            for x, y in map(_pair, self.loader):
                if team.size == 1:
                    yield Share(self._delivered(x, y), len(x))
                else:
                    part, counts = own_part(len(x), team)
                    yield Share(self._delivered(x[part], y[part]), len(x), counts)
            return
        if team not in self.divided:
            parts = _Parts(self.loader.batch_sampler or [], team)
            self.divided[team] = _reloaded(self.loader, parts, self.loader.generator)
        sampler: Any = self.divided[team].batch_sampler
        for index, batch in enumerate(self.divided[team]):
            count = sampler.sizes[index]
            yield Share(self._delivered(*_pair(batch)), count, own_part(count, team)[1])

    def _delivered(self, x: Tensor, y: Tensor) -> Batch:
        return delivered(x, self.device), delivered(y, self.device)


def _pair(batch: Any) -> Batch:
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        raise TypeError(
            "The DataLoader must yield (x, y) pairs, as one over TensorDataset(x, y) does."
        )
    x, y = as_tensor(batch[0], "x"), as_tensor(batch[1], "y")
    if not x.ndim or not y.ndim:
        raise ValueError("The DataLoader yields single numbers. Give it a batch_size.")
    return x, y


@dataclass(frozen=True)
class _Leaders:
    """The leading process's batches, since a sampler may have a generator of its own."""

    batches: Iterable[list[int]]
    team: Team

    def __iter__(self) -> Iterator[list[int]]:
        yield from self.batches if self.team.size == 1 else self.team.first(list(self.batches))


@dataclass(frozen=True)
class _Without:
    """A batch sampler less some examples."""

    batches: Iterable[list[int]]
    others: frozenset[int]

    def __iter__(self) -> Iterator[list[int]]:
        for batch in self.batches:
            if kept := [index for index in batch if int(index) not in self.others]:
                yield kept


@dataclass
class _Parts:
    """This process's part of each batch."""

    batches: Iterable[list[int]]
    team: Team
    sizes: list[int] = field(default_factory=list)  # of the whole batches in the present pass

    def __iter__(self) -> Iterator[list[int]]:
        batches = list(self.batches)
        self.sizes = [len(batch) for batch in batches]
        for batch in batches:
            yield list(batch[own_part(len(batch), self.team)[0]])
