"""Draws as ``.npz`` or netCDF files."""

import io
import os
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ..writing import replacing

_BLOCK_BYTES = 2**22


def check_draws_path(path: str | os.PathLike[str]) -> None:
    """Refuse a name that gives no format for :func:`write_draws`."""
    if Path(path).suffix.lower() not in _WRITERS:
        raise ValueError(f"{path} names no format for draws. End it in {' or '.join(_WRITERS)}.")


def write_draws(path: str | os.PathLike[str], arrays: Mapping[str, np.ndarray]) -> None:
    """Write arrays of shape ``(draws, examples, *points)`` as ``.npz`` or netCDF-4, atomically."""
    check_draws_path(path)
    shapes = {name: array.shape for name, array in arrays.items()}
    numbers = all(array.ndim >= 2 and array.dtype.kind in "biuf" for array in arrays.values())
    if not numbers or len({shape[:2] for shape in shapes.values()}) != 1:
        raise ValueError(
            f"{path} cannot hold {shapes}. Give real arrays that share (draws, examples)."
        )
    with replacing(path) as partial:
        _WRITERS[Path(path).suffix.lower()](partial, arrays)


def _write_npz(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    # np.savez would take an array named "file" for its own argument.
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


class _LateFailingFile(io.FileIO):
    """Keeps a failure to write until it is closed. HDF5 crashes the process if it meets one."""

    failure: OSError | None = None

    def write(self, data: Any) -> int:
        left = memoryview(data).cast("B")
        size = len(left)
        with self._noting():
            while left and not self.failure:  # a filling disk takes only a part
                left = left[super().write(left) :]
        return size

    def truncate(self, size: int | None = None) -> int:
        with self._noting():
            super().truncate(size)
        return size or 0

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)
        if self.failure:
            raise self.failure

    @contextmanager
    def _noting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.failure = self.failure or error.with_traceback(None)


def _write_netcdf(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    import h5netcdf

    with _LateFailingFile(path, "w+") as stream, h5netcdf.File(stream, "w") as file:
        for name, array in arrays.items():
            name = name.replace("/", "_")  # a slash would start a group
            while name in {"draw", "example", *file.dimensions, *file.variables}:
                name += "_"
            dims = ("draw", "example", *(f"{name}_dim_{i}" for i in range(array.ndim - 2)))
            for dim, size in zip(dims, array.shape, strict=True):
                if dim not in file.dimensions:
                    file.dimensions[dim] = size
            dtype = {"bool": "int8", "float16": "float32"}.get(array.dtype.name, array.dtype.name)
            variable = file.create_variable(name, dims, dtype)
            if array.dtype == bool:
                variable.attrs["dtype"] = "bool"  # xarray's convention
            # In blocks, since HDF5 copies whatever is not contiguous.
            step = max(1, _BLOCK_BYTES // max(1, array[:1].nbytes))
            for start in range(0, len(array), step):
                variable[start : start + step] = array[start : start + step].astype(dtype)


_WRITERS = {".npz": _write_npz, ".nc": _write_netcdf}
