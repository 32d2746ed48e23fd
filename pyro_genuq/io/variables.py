"""Which arrays of a user's files are the inputs and the outputs, and how they are put together."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..arrays import as_examples
from ..joining import join
from ..training.rows import StoredExamples
from .data_files import list_arrays, read_arrays

type Paths = Sequence[str | os.PathLike[str]]


@dataclass(frozen=True)
class Variables:
    """The names that a model was fitted on. Its file keeps them, so new inputs are joined alike."""

    inputs: Sequence[str]
    outputs: Sequence[str] = ()
    grid: Sequence[int] | None = None  # of the outputs, for inputs that share it
    shapes: Sequence[Sequence[int]] | None = None  # of one example of each input

    @classmethod
    def read(
        cls,
        paths: Paths,
        inputs: Sequence[str],
        outputs: Sequence[str],
        axis: int | str | None,
        stream: bool = False,
    ) -> tuple["Variables", Any, Any]:
        """The variables of training files, and their ``x`` and ``y``.

        With ``stream`` and a large ``.npy`` file, ``x`` reads both on demand, and ``y`` is None.
        """
        inputs, outputs = _listed(inputs, paths), _listed(outputs, paths)
        if both := [name for name in inputs if name.casefold() in map(str.casefold, outputs)]:
            raise ValueError(f"{both[0]!r} is both an input and an output. Name it once.")
        arrays = _opened(paths, [*inputs, *outputs], axis, stream)
        shapes = [tuple(arrays[name].shape[1:]) for name in inputs]
        variables = cls(inputs, outputs, tuple(arrays[outputs[0]].shape[1:]), shapes)
        if not any(isinstance(values, np.memmap) for values in arrays.values()):
            return variables, *variables._pair(_tensors(arrays))

        def reader(rows: Tensor) -> tuple[Tensor, Tensor]:
            some = {name: values[rows.numpy()] for name, values in arrays.items()}
            return variables._pair(_tensors(some, f" from row {int(rows[0])} on"))

        return variables, StoredExamples(len(arrays[inputs[0]]), reader), None

    def pairs(self, paths: Paths, axis: int | str | None) -> tuple[Tensor, Tensor]:
        """``x`` and ``y`` from other files."""
        return self._pair(_tensors(_opened(paths, [*self.inputs, *self.outputs], axis)))

    def new_inputs(self, paths: Paths, names: Sequence[str], axis: int | str | None) -> Tensor:
        """``x`` from other files, under the same names or under ``names``."""
        names = _listed(names, paths)
        if not (names or self.inputs):
            raise ValueError("The model was not fitted from files. Name its inputs.")
        if names and self.inputs and len(names) != len(self.inputs):
            raise ValueError(
                f"The model takes {len(self.inputs)} input(s), {list(self.inputs)}, not "
                f"{len(names)}. Name one for each, or none to use those names."
            )
        # A name that the model knows keeps its place. Others fill the remaining places in order.
        given = {name.casefold(): name for name in names}
        others = iter(n for n in names if n.casefold() not in map(str.casefold, self.inputs))
        placed = [given.get(own.casefold()) or next(others, own) for own in self.inputs]
        renamed = replace(self, inputs=placed or names)
        return renamed._x(_tensors(_opened(paths, renamed.inputs, axis)))

    def _pair(self, arrays: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        return self._x(arrays), self._y(arrays)

    def _x(self, arrays: dict[str, Tensor]) -> Tensor:
        for name, shape in zip(self.inputs, self.shapes or (), strict=False):
            own = arrays[name].shape[1:]
            # One field may come on another grid, if the network can take that.
            if own != tuple(shape) and (len(own) != len(shape) or len(self.inputs) > 1):
                raise ValueError(
                    f"An example of {name!r} has shape {tuple(own)}, but the model was fitted on "
                    f"{tuple(shape)}. Put examples first, even just one, or name the example axis."
                )
        return join(*(arrays[name] for name in self.inputs), grid=self.grid)

    def _y(self, arrays: dict[str, Tensor]) -> Tensor:
        outputs = [arrays[name] for name in self.outputs]
        if len({values.shape for values in outputs}) > 1:
            raise ValueError(
                f"{list(self.outputs)} have shapes {[tuple(v.shape) for v in outputs]}. "
                "Outputs become channels of one array, so fit those of each shape apart."
            )
        return outputs[0] if len(outputs) == 1 else torch.stack([v.double() for v in outputs], 1)


def read_groups(paths: Paths, name: str) -> np.ndarray:
    """A label for each example."""
    return read_arrays(paths, [name], labels=True)[name]


def _listed(names: Sequence[str], paths: Paths) -> list[str]:
    """The names, split at commas unless an array is really so called."""
    joined = any("," in name for name in names)
    whole = {info.name for path in paths for info in list_arrays(path)} if joined else set()
    parts = [part for name in names for part in ([name] if name in whole else name.split(","))]
    if len(set(parts)) < len(parts):
        raise ValueError(f"A name is repeated in {parts}. Give each once.")
    return parts


def _opened(
    paths: Paths, names: Sequence[str], axis: int | str | None, mapped: bool = False
) -> dict[str, np.ndarray]:
    arrays = read_arrays(paths, names, axis, mapped=mapped)
    if len({len(values) for values in arrays.values()}) > 1:
        shapes = ", ".join(f"{name!r} {values.shape}" for name, values in arrays.items())
        raise ValueError(
            f"The arrays hold different numbers of examples: {shapes}. If examples lie along "
            "another axis than the first, name that example axis."
        )
    return arrays


def _tensors(arrays: dict[str, np.ndarray], where: str = "") -> dict[str, Tensor]:
    # torch can do little with unsigned integers beyond a byte.
    wide = {name: v.astype(float) if v.dtype.kind == "u" else v for name, v in arrays.items()}
    return {name: as_examples(v, f"{name!r}{where}", missing=True) for name, v in wide.items()}
