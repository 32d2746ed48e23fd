"""Users' arrays, by name, from files of any format. ``docs/data-files.md`` gives the rules."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from . import formats
from .formats import ArrayInfo, Entry, Refusal
from .tables import open_table

_OPENERS: dict[str, Callable[[Path, ExitStack], Iterator[Entry]]] = {
    ".npz": formats.open_npz,
    ".npy": formats.open_npy,
    ".pt": formats.open_torch,
    ".pth": formats.open_torch,
    ".h5": formats.open_hdf5,
    ".hdf5": formats.open_hdf5,
    ".nc": formats.open_netcdf,
    ".mat": formats.open_matlab,
    ".csv": open_table,
    ".tsv": open_table,
    ".txt": open_table,
}
SUFFIXES = tuple(_OPENERS)
_NOT_NUMBERS = {"c": "complex numbers", "U": "text", "M": "dates", "m": "durations"}
_MAX_LISTED = 40
_LARGE = 2**27  # bytes


def list_arrays(path: str | os.PathLike[str]) -> list[ArrayInfo]:
    """The arrays in a file, or the columns of a table.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     np.savez(f"{folder}/data.npz", u=np.zeros((5, 3)))
        ...     list_arrays(f"{folder}/data.npz")
        [ArrayInfo(name='u', shape=(5, 3), dtype='float64', dims=None)]
    """
    with ExitStack() as stack:
        return [info for info, _ in _open(Path(path), stack)]


def read_arrays(
    paths: Sequence[str | os.PathLike[str]],
    names: Sequence[str],
    example_axis: int | str | None = None,
    *,
    labels: bool = False,
    mapped: bool = False,
) -> dict[str, np.ndarray]:
    """Read real or boolean arrays of shape ``(examples, ...)``, with NaN for missing values.

    Args:
        paths: The files to look in.
        names: The arrays or columns. Write ``file:name`` for one that two files hold.
        example_axis: The axis to move to the front, as an index or as a dimension's name. An
            index leaves 1-D arrays alone.
        labels: Allow text and dates too.
        mapped: Leave a large ``.npy`` file on disk, and give a read-only ``np.memmap`` of it.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = Path(folder, "data.csv").write_text("Day;Load\\nMon;1,5\\nTue;\\n")
        ...     read_arrays([f"{folder}/data.csv"], ["load"])
        {'load': array([1.5, nan])}
    """
    if isinstance(paths, str | os.PathLike) or isinstance(names, str) or not paths:
        raise ValueError("Give a list of one or more files, and a list of names.")
    with ExitStack() as stack:
        distinct = {os.path.realpath(path): Path(path) for path in paths}
        files = {path: _open(path, stack) for path in distinct.values()}
        found = {name: _find(name, files) for name in names}
        arrays = {}
        for name, (path, (info, read)) in found.items():
            with _naming(path):
                axis = _axis(info, example_axis)
                if mapped and _is_worth_mapping(path, info):
                    arrays[name] = np.moveaxis(np.load(path, "r", allow_pickle=False), axis, 0)
                    continue
                values = _checked(info.name, read(labels), labels)
                native = values.dtype.newbyteorder("=")
                arrays[name] = np.require(np.moveaxis(values, axis, 0), native, ["C", "W"])
        return arrays


def _is_worth_mapping(path: Path, info: ArrayInfo) -> bool:
    real = info.dtype.startswith(("bool", "int", "uint", "float"))
    return real and path.suffix.lower() == ".npy" and path.stat().st_size > _LARGE


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    """Turn every fault into one line about ``path``."""
    try:
        yield
    except Refusal as refusal:
        raise ValueError(f"{path} {refusal}") from refusal.__cause__
    except PermissionError as error:
        raise PermissionError(f"{path} may not be read. Change its permissions.") from error
    except BlockingIOError as error:
        raise OSError(f"{path} is locked by a program that writes it. Close it there.") from error
    except MemoryError as error:
        raise ValueError(f"{path} is damaged or too large for memory. Save a part.") from error
    except Exception as error:  # the libraries raise a dozen kinds on a damaged file
        detail = " ".join(str(error).split())[:120] or type(error).__name__
        raise ValueError(
            f"{path} is truncated, damaged or not a {path.suffix} file ({detail}). "
            "Copy it again, or save it again."
        ) from error


def _open(path: Path, stack: ExitStack) -> list[Entry]:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name a data file in it.")
    if not path.is_file():
        raise FileNotFoundError(f"There is no file at {path}. Check the path.")
    with _naming(path):
        if path.suffix.lower() not in _OPENERS:
            raise Refusal(f"has no known suffix. Save it as one of {', '.join(_OPENERS)}.")
        if not path.stat().st_size:
            raise Refusal("is empty. Copy it again, or save it again.")
        if not (entries := list(_OPENERS[path.suffix.lower()](path, stack))):
            raise Refusal("holds no arrays. Save the data in it as arrays or tensors.")
        return entries


def _find(name: str, files: dict[Path, list[Entry]]) -> tuple[Path, Entry]:
    def means(file: str, path: Path) -> bool:
        return file in (path.name, path.stem) or os.path.realpath(file) == os.path.realpath(path)

    # Both a path and a name may hold colons, so each one is tried as the divide.
    splits = [(name[:i], name[i + 1 :]) for i, letter in enumerate(name) if letter == ":"]
    wanted = [(path, name) for path in files]
    wanted += [(path, rest) for file, rest in splits for path in files if means(file, path)]
    for fold in (str, lambda text: " ".join(text.split()).casefold()):
        matches = [(p, e) for p, key in wanted for e in files[p] if fold(e[0].name) == fold(key)]
        if len(matches) == 1:
            return matches[0]
        if matches:
            options = dict.fromkeys(repr(f"{path}:{info.name}") for path, (info, _) in matches)
            if len(options) == 1:
                raise ValueError(f"{matches[0][0]} has several columns {name!r}. Rename them.")
            raise ValueError(f"{name!r} is ambiguous. Write {' or '.join(options)}.")
    present = "; ".join(
        f"{path} holds {', '.join(repr(info.name) for info, _ in entries[:_MAX_LISTED])}"
        + (f" and {len(entries) - _MAX_LISTED} more" if len(entries) > _MAX_LISTED else "")
        for path, entries in files.items()
    )
    raise ValueError(f"There is no {name!r}: {present}. Use one of these names.")


def _axis(info: ArrayInfo, example_axis: int | str | None) -> int:
    ndim = len(info.shape)
    if isinstance(example_axis, str) and info.dims:
        if example_axis not in info.dims:
            raise Refusal(
                f"has no dimension {example_axis!r} in {info.name!r}, only {info.dims}. "
                "Name one of these as the example axis, or leave that array out."
            )
        return info.dims.index(example_axis)
    if example_axis is None or ndim < 2:
        return 0
    if isinstance(example_axis, str) or not -ndim <= example_axis < ndim:
        raise Refusal(
            f"has no axis {example_axis!r} in {info.name!r}, of shape {info.shape}. "
            f"Give the example axis as an index from {-ndim} to {ndim - 1}."
        )
    return example_axis


def _checked(name: str, values: np.ndarray, labels: bool) -> np.ndarray:
    if not values.ndim or not values.size:
        what = "a single value" if values.size else "empty"
        raise Refusal(
            f"holds {name!r}, but it is {what}. Choose an array with an entry an example."
        )
    if values.dtype.kind in "OS" and all(isinstance(item, str | bytes) for item in values.flat):
        items = [
            i.decode(errors="backslashreplace") if isinstance(i, bytes) else i for i in values.flat
        ]
        values = np.reshape(items, values.shape)
    kind = values.dtype.kind
    if kind not in ("biufUMm" if labels else "biuf"):
        remedy = "its real and imaginary parts apart" if kind == "c" else "it as real numbers"
        what = _NOT_NUMBERS.get(kind, "objects or records")
        raise Refusal(f"holds {what} in {name!r}. Choose another array, or save {remedy}.")
    return values.astype(float) if values.dtype == np.longdouble else values
