"""Files that appear whole or not at all."""

import os
import tempfile
import uuid
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np

_BLOCK_BYTES = 2**22


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield an empty file beside ``path``, which takes its place if the block ends well."""
    path = Path(path).resolve()  # write through a link, not over it
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.touch(exist_ok=False)
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        if path.exists():
            partial.chmod(path.stat().st_mode)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    """Write ``content``. A file that is already there is replaced whole or not at all."""
    with replacing(path) as partial:
        partial.write_bytes(content)


def check_writable(path: str | os.PathLike[str], overwrite: bool) -> None:
    """Refuse, before any long work, a path that could not be written. Nothing is left behind."""
    target = Path(os.path.realpath(path))
    if os.path.isdir(target) or os.fspath(path).endswith(("/", os.sep)):
        raise IsADirectoryError(f"{path} is a folder. Give the name of a file in it.")
    if os.path.lexists(target):
        if not (os.path.isfile(target) and os.access(target, os.W_OK)):
            raise PermissionError(f"{path} is read-only or not a plain file. Choose another name.")
        if not overwrite:
            raise FileExistsError(f"{path} exists. Choose another name, or ask to overwrite it.")
    folder = next((p for p in target.parents if os.path.lexists(p)), target.parent)
    try:
        # Only a trial shows a read-only disk or a name that the file system does not take.
        with tempfile.TemporaryDirectory(dir=folder, prefix=".") as trial:
            write_atomically(trial / target.relative_to(folder), b"")
    except OSError as error:
        raise type(error)(
            f"{path} cannot be written in {folder} ({error.strerror}). Choose another place."
        ) from error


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


def _write_netcdf(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    import h5netcdf

    with h5netcdf.File(path, "w") as file:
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
