"""The examples of one fit: checked, counted, and divided into folds."""

import hashlib
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from ..arrays import (
    Array,
    MissingValueWarning,
    as_examples,
    check_lengths,
    example_hashes,
    has_target,
    labelled_among,
)
from ..methods import Predictor
from .batches import Batch, gathered
from .devices import CPU, followed
from .history import CalibrationWarning
from .loaders import LoaderExamples
from .rows import RowExamples
from .sources import Examples, Source, examples_of, is_source, largest_batch
from .splits import Fold, Split, group_numbers
from .team import ALONE, Team

type Validation = float | tuple[Array, Array] | Source


class Data:
    """Examples, any separate validation data, and the way to hold some out.

    Attributes:
        count: The number of examples, less any in arrays that have no target.
        hashes: One for each of those in order, then one for each validation example.
        device: Where the data are.
    """

    def __init__(
        self,
        x: Array | Source | None,
        y: Array | None,
        mask: Array | None,
        validation: Validation | None,
        split: Any,
        batch_size: int | None = None,
        team: Team = ALONE,
    ) -> None:
        self.share, self.given = _validation(validation, batch_size, team)
        splits = self.given is None and self.share != 0
        if not (splits or (isinstance(split, str) and split == "auto")):
            raise TypeError("split says how to hold out a share. Leave it out, or give a share.")
        if x is None or (y is None and not is_source(x)):
            raise TypeError(
                "fit needs data: give arrays x and y, or a Dataset or DataLoader of (x, y) pairs."
            )
        if isinstance(x, DataLoader) and batch_size is not None:
            raise TypeError("A DataLoader brings its own batch size. Leave batch_size out.")
        self.examples = examples_of(x, y, team, batch_size)
        if is_source(x) and (y is not None or mask is not None):
            raise TypeError(
                "A Dataset or DataLoader brings its own targets, with any NaN. Leave y and mask "
                "out."
            )
        self.wanted_batch, self.missing_inputs, self.device = batch_size, 0, CPU
        if isinstance(self.examples, RowExamples):
            count = len(self.examples)
            self.examples, hashes, rows = self._labelled(self.examples, mask, "")
            if len(rows) < count and not isinstance(split, str):
                split = group_numbers(split, count)[rows]
        elif splits:
            hashes, _ = self._survey(self.examples.read(torch.arange(len(self.examples)), 32), "")
        else:
            hashes, _ = self._survey(self.examples.everything(), "")
        self.count, others = len(hashes), hashes[:0]
        if isinstance(self.given, RowExamples):
            self.given, others, _ = self._labelled(self.given, None, "validation ")
        elif self.given is not None:
            others, _ = self._survey(self.given.everything(), "validation ")
        self.hashes = torch.cat([hashes, others])
        self.split = None
        if self.count == 1 and not splits:
            warnings.warn(
                "One example shows no spread to learn, so the draws will repeat its output for "
                "any input. Give more examples.",
                CalibrationWarning,
                stacklevel=2,
            )
        if splits:
            first = self.examples.leading(torch.arange(self.count)[:4096], 32, 2**22, 32)
            self.split = Split.of(split, self.count, *first, hashes)
        if team.size > 1:
            self._agree(team, mask is not None)

    def place(self, device: torch.device) -> None:
        """From now on, give batches on that device."""
        self.examples = self.examples.to(device)
        self.given = None if self.given is None else self.given.to(device)

    def describe(self) -> str:
        """How examples are held out, in a few words."""
        return self.split.describe() if self.split else "none" if self.given is None else "as given"

    def folds(self, members: int) -> list[Fold]:
        """Each member's rows, or nothing if none is held out of the data."""
        return self.split.folds(self.share, members) if self.split else []

    def unseen_folds(self, members: Sequence[Predictor]) -> list[Fold] | None:
        """:meth:`folds` that hold out nothing which an earlier fit trained on, if there are any."""
        folds = self.folds(len(members))
        for index, (member, (_, held)) in enumerate(zip(members, folds, strict=False)):
            known, spared = member.known_examples.cpu(), member.spared_examples.cpu()
            unseen = ~torch.isin(self.hashes, known) | torch.isin(self.hashes, spared)
            if self.split and not unseen[held].all():
                if not unseen.any():
                    return None
                rows = self.split.rows
                folds[index] = self.split.without(rows[unseen[rows]][: len(held)])
        return folds

    def record(self, member: Predictor, held: Tensor | None) -> None:
        """Tell a trained method which examples it was given, and which rows it held out."""
        rows = torch.arange(self.count, len(self.hashes)) if held is None else held
        for name, new in (("known_examples", self.hashes), ("spared_examples", self.hashes[rows])):
            earlier = getattr(member, name).cpu()
            kept = earlier[~torch.isin(earlier, self.hashes)]
            member.fill(**{name: torch.cat([kept, new]).to(member.device)})

    def tell_missing(self) -> None:
        """Warn if inputs were filled in."""
        if self.missing_inputs:
            warnings.warn(
                f"x has {self.missing_inputs} missing values. Each is filled with a mean of the "
                "values that are there.",
                MissingValueWarning,
                stacklevel=3,
            )

    def batch_size(self, any_points: bool = False) -> int:
        """The size that is wanted, or else a default that falls for small data and large fields."""
        if isinstance(self.examples, LoaderExamples):
            return self.examples.batch_size
        most = 64 if any_points else largest_batch(self.examples.first[1])
        rows = len(self.folds(1)[0][0]) if self.split else self.count
        return self.wanted_batch or min(most, max(16, rows // 8))

    def everything(self) -> Iterator[Batch]:
        """Every example, followed by any separate validation data."""
        yield from self.examples.everything()
        yield from () if self.given is None else self.given.everything()

    def whole(self) -> Batch:
        """:meth:`everything` at once, with the examples in the order of their rows."""
        own = self.examples.whole() if self.split else gathered(self.examples.everything())
        return own if self.given is None else _joined([own, gathered(self.given.everything())])

    def sample(self, numbers: int) -> tuple[Tensor, Tensor, int]:
        """Evenly spaced rows of :meth:`everything`, up to about so many numbers, and its size."""
        parts, done = [], 0
        for x, y in self.everything():
            total = len(self.hashes) * (x[0].numel() + y[0].numel())
            rows = slice(-done % (stride := 1 + total // numbers), None, stride)
            parts.append((x[rows].clone(), y[rows].clone()))
            done += len(x)
        return *_joined(parts), total

    def cross_validation(self, x: Tensor, y: Tensor) -> list[Fold]:
        """Folds of :meth:`whole` that hold no example out twice."""
        if self.given is not None:
            return [(torch.arange(self.count), torch.arange(self.count, len(x)))]
        split = self.split or Split.of("auto", len(x), x[:4096], y[:4096], self.hashes)
        return self.folds(1) if split.kind == "last" else split.folds(None, 10)[::2]

    def _labelled(
        self, examples: RowExamples, mask: Array | None, prefix: str
    ) -> tuple[RowExamples, Tensor, Tensor]:
        """The examples that have a target, their hashes, and their rows."""
        hashes, flags = self._survey(examples.everything(), prefix)
        if mask is not None:
            examples = examples.masked(mask)
            flags = torch.cat([has_target(y) for _, y in examples.everything()])
        rows = labelled_among(flags)
        return examples.only(rows) if len(rows) < len(flags) else examples, hashes[rows], rows

    def _survey(self, batches: Iterable[Batch], prefix: str) -> tuple[Tensor, Tensor]:
        """Check the examples, and give each one's hash and whether it has a target."""
        hashes, flags, done = [], [], 0
        for x, y in batches:
            for name, values in (("x", x), ("y", y)):
                as_examples(values, f"{prefix}{name}[{done}:{done + len(values)}]", missing=True)
            check_lengths(x, y, prefix)
            hashes.append(example_hashes(x, y))
            flags.append(has_target(y))
            self.missing_inputs += int(x.isnan().sum()) if x.sum().isnan() else 0
            self.device, done = followed(self.device, x.device, y.device), done + len(x)
        if not hashes:
            raise ValueError("There are no batches. Check the DataLoader's drop_last.")
        return torch.cat(hashes), torch.cat(flags)

    def _agree(self, team: Team, masked: bool) -> None:
        """Refuse to divide data that are not the same, row for row, in every process."""
        gaps = [example_hashes(*batch) for batch in self.examples.everything()] if masked else []
        team.agree("data", [self.count, _digest(self.hashes, *gaps)])
        order = self.split and _digest(self.split.rows, self.split.ends)
        team.agree("validation shares or splits", [self.share, order])


def _joined(parts: Sequence[Batch]) -> Batch:
    """Training examples and then validation examples, as one batch."""
    for name, values, other in zip("xy", parts[0], parts[-1], strict=True):
        if values.shape[1:] != other.shape[1:]:
            raise ValueError(
                f"An example of {name} has shape {tuple(values.shape[1:])}, but one of "
                f"validation {name} has shape {tuple(other.shape[1:])}. Make them equal."
            )
    first, second = parts[0]
    return gathered((x.to(first.device), y.to(second.device)) for x, y in parts)


def _digest(*numbers: Tensor) -> bytes:
    return hashlib.sha256(torch.cat(numbers).numpy()).digest()


def _validation(
    given: Any, batch_size: int | None, team: Team
) -> tuple[float | None, Examples | None]:
    """A share, or separate examples."""
    if is_source(given):
        return None, examples_of(given, None, team, batch_size, "validation ")
    if isinstance(given, tuple | list) and len(given) == 2:
        return None, examples_of(given[0], given[1], team, batch_size, "validation ")
    if not isinstance(given, int | float | None):
        raise TypeError("validation must be a share, a pair (x, y), a Dataset or a DataLoader.")
    if given is not None and not 0 <= given < 1:
        raise ValueError(f"validation is the share to hold out, in [0, 1), not {given}.")
    return given, None
