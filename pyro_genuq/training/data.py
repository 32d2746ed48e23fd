"""The examples of one fit: checked, counted, and divided into folds."""

import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from ..arrays import Array, MissingValueWarning, as_pairs, example_hashes, labelled
from ..draws import with_gaps
from ..methods import Predictor
from .batches import ArrayExamples, Batch, LoaderExamples, gathered
from .splits import Fold, Split, group_numbers

type Validation = float | tuple[Array, Array] | DataLoader[Any]
_BATCH_POINTS = 2**17


class Data:
    """Examples, any separate validation data, and the way to hold some out.

    Attributes:
        count: The number of examples, less any in arrays that have no target.
        hashes: One for each of those in order, then one for each validation example.
    """

    def __init__(
        self,
        x: Array | DataLoader[Any] | None,
        y: Array | None,
        mask: Array | None,
        validation: Validation | None,
        split: Any,
    ) -> None:
        self.share, self.given = _validation(validation)
        splits = self.given is None and self.share != 0
        if not (splits or (isinstance(split, str) and split == "auto")):
            raise TypeError("split says how to hold out a share. Leave it out, or give a share.")
        self.examples: ArrayExamples | LoaderExamples
        self.missing_inputs = 0
        if isinstance(x, DataLoader):
            if y is not None or mask is not None:
                raise TypeError(
                    "A DataLoader brings its own targets, with any NaN. Leave y and mask out."
                )
            self.examples = LoaderExamples(x)
            in_order = self._read() if splits else self.examples.everything()
            hashes = self._survey(in_order)
        elif x is None or y is None:
            raise TypeError("fit needs data: give arrays x and y, or a DataLoader of (x, y) pairs.")
        else:
            x, y = (values.detach() for values in as_pairs(x, y))
            hashes = self._survey(ArrayExamples(x, y).everything())
            y = y if mask is None else with_gaps(y, mask)
            if len(rows := labelled(y)) < len(y):
                split = split if isinstance(split, str) else group_numbers(split, len(y))[rows]
                x, y, hashes = x[rows], y[rows], hashes[rows]
            self.examples = ArrayExamples(x, y)
        self.count = len(hashes)
        others = [] if self.given is None else [self._survey(self.given.everything())]
        self.hashes = torch.cat([hashes, *others])
        self.split = None
        if splits:
            self.split = Split.of(split, self.count, *gathered(self._read(4096), 2**22, 32))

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

    def batch_size(self, wanted: int | None = None, any_points: bool = False) -> int:
        """The size that is wanted, or else a default that falls for small data and large fields."""
        if isinstance(self.examples, LoaderExamples):
            if wanted is not None:
                raise TypeError("A DataLoader brings its own batch size. Leave batch_size out.")
            return self.examples.loader.batch_size or 32
        most = 64 if any_points else max(4, _BATCH_POINTS // self.examples.y[0].numel())
        rows = len(self.folds(1)[0][0]) if self.split else self.count
        return wanted or min(64, most, max(16, rows // 8))

    def whole(self) -> Batch:
        """All examples at once, followed by any separate validation data."""
        own = self.examples.whole() if self.split else gathered(self.examples.everything())
        if self.given is None:
            return own
        given = gathered(self.given.everything())
        for name, values, other in zip("xy", own, given, strict=True):
            if values.shape[1:] != other.shape[1:]:
                raise ValueError(
                    f"An example of {name} has shape {tuple(values.shape[1:])}, but one of "
                    f"validation {name} has shape {tuple(other.shape[1:])}. Make them equal."
                )
        return gathered([own, given])

    def cross_validation(self, x: Tensor, y: Tensor) -> list[Fold]:
        """Folds of :meth:`whole` that hold no example out twice."""
        if self.given is not None:
            return [(torch.arange(self.count), torch.arange(self.count, len(x)))]
        split = self.split or Split.of("auto", len(x), x[:4096], y[:4096])
        return self.folds(1) if split.kind == "last" else split.folds(None, 10)[::2]

    def _read(self, most: int | None = None) -> Iterable[Batch]:
        return self.examples.read(torch.arange(len(self.examples))[:most], 32)

    def _survey(self, batches: Iterable[Batch]) -> Tensor:
        hashes = []
        for x, y in batches:
            hashes.append(example_hashes(x, y))
            self.missing_inputs += int(x.isnan().sum())
        if not hashes:
            raise ValueError("There are no batches. Check the DataLoader's drop_last.")
        return torch.cat(hashes)


def _validation(given: Validation | None) -> tuple[float | None, Any]:
    """A share, or separate examples."""
    if isinstance(given, DataLoader):
        return None, LoaderExamples(given, "validation ")
    if isinstance(given, tuple | list) and len(given) == 2:
        x, y = as_pairs(*given, "validation ")
        rows = labelled(y)
        return None, ArrayExamples(x, y) if len(rows) == len(y) else ArrayExamples(x[rows], y[rows])
    if not isinstance(given, int | float | None):
        raise TypeError("validation must be a share, a pair (x, y) or a DataLoader.")
    if given is not None and not 0 <= given < 1:
        raise ValueError(f"validation is the share to hold out, in [0, 1), not {given}.")
    return given, None
