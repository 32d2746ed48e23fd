"""Passes over examples in ``(x, y)`` batches, whole or divided among processes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch

from ..methods.together import Batch
from .team import ALONE, Team

BLOCK = 2**20  # numbers that a pass over all the data reads at a time


@dataclass(frozen=True)
class Share:
    """One process's part of a batch."""

    batch: Batch
    whole: int  # examples in the batch
    counts: bool = True  # false for a stand-in, where the batch has too few to go round


class Batches(ABC):
    """Batches that can be gone through again and again."""

    @property
    def fixed(self) -> bool:
        """Whether every pass is known to hold the same examples."""
        return False

    @abstractmethod
    def shares(self, team: Team) -> Iterator[Share]:
        """This process's part of each batch. The order is settled by the time of the first."""

    def __iter__(self) -> Iterator[Batch]:
        return (share.batch for share in self.shares(ALONE))


def own_part(count: int, team: Team) -> tuple[slice, bool]:
    """The places in a batch that this process reads, and whether they count."""
    part = team.part(count)
    return (part, True) if part.stop > part.start else (slice(0, 1), False)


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
