"""The arrays in each binary format. An opener lists them, and each is read only when asked for."""

import pickle
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

_CF_KEYS = ("_FillValue", "missing_value", "scale_factor", "add_offset", "_Unsigned")
# What netCDF leaves in cells that were never written, if the variable names no fill value.
_DEFAULT_FILLS = {"f4": 15 * 2.0**119, "f8": 15 * 2.0**119, "i2": -32767, "i4": -2147483647}
_MATLAB_DTYPES = {"double": "float64", "single": "float32", "logical": "bool"} | {
    f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}


@dataclass(frozen=True)
class ArrayInfo:
    """One array in a file. ``dims`` names its axes, if the file does."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    dims: tuple[str, ...] | None = None


class Refusal(Exception):
    """A cause and its remedy, worded to follow the file's name."""


# The reader's argument says whether labels will do in place of numbers.
type Entry = tuple[ArrayInfo, Callable[[bool], np.ndarray]]


def open_npy(path: Path, stack: ExitStack) -> Iterator[Entry]:
    yield _npy_entry(path.stem, lambda: path.open("rb"))


def open_npz(path: Path, stack: ExitStack) -> Iterator[Entry]:
    archive = stack.enter_context(zipfile.ZipFile(path))
    for member in archive.namelist():
        if member.endswith(".npy"):
            yield _npy_entry(member.removesuffix(".npy"), partial(archive.open, member))


def _npy_entry(name: str, opened: Callable[[], IO[bytes]]) -> Entry:
    npy = np.lib.format
    with opened() as file:
        short = npy.read_magic(file) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if short else npy.read_array_header_2_0)(file)

    def read(labels: bool) -> np.ndarray:
        if dtype.hasobject:
            raise Refusal(
                f"holds {name!r} as Python objects, and loading those could run code. "
                "Save it after .astype(float), or .astype(str) for labels."
            )
        with opened() as file:
            return npy.read_array(file, allow_pickle=False)

    return ArrayInfo(name, shape, _dtype_name(dtype)), read


def open_torch(path: Path, stack: ExitStack) -> Iterator[Entry]:
    try:
        with warnings.catch_warnings(action="ignore"):  # advice on pickle protocols
            content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        raise Refusal(
            "is damaged or holds more than tensors, and loading other objects could run code. "
            "Save a dictionary of tensors with torch.save."
        ) from error
    yield from _tensors(content, path.stem if isinstance(content, torch.Tensor) else "")


def _tensors(content: Any, name: str) -> Iterator[Entry]:
    def read(labels: bool) -> np.ndarray:
        tensor = content.detach().to_dense()
        narrow = tensor.is_floating_point() and tensor.element_size() < 4  # NumPy has no bfloat16
        return (tensor.float() if narrow else tensor.clone()).numpy(force=True)

    if isinstance(content, torch.Tensor):
        yield ArrayInfo(name, tuple(content.shape), str(content.dtype).removeprefix("torch.")), read
    elif isinstance(content, Mapping | list | tuple):
        for key, item in content.items() if isinstance(content, Mapping) else enumerate(content):
            yield from _tensors(item, f"{name}/{key}" if name else str(key))


def open_hdf5(path: Path, stack: ExitStack) -> Iterator[Entry]:
    def read(dataset: Any, labels: bool) -> np.ndarray:
        attrs = dict(dataset.attrs)
        # HDF5 reports a fill value of zero where none was chosen.
        if dataset.dtype.kind in "iuf" and dataset.fillvalue != 0:
            attrs.setdefault("_FillValue", dataset.fillvalue)
        return _decoded(np.asarray(dataset[()]), attrs)

    for name, dataset in _datasets(path, stack).items():
        axes = dataset.dims if dataset.shape else ()
        dims = tuple(d.label or (d[0].name.rpartition("/")[2] if len(d) else "") for d in axes)
        shape, dtype = dataset.shape or (), _dtype_name(dataset.dtype)
        yield ArrayInfo(name, shape, dtype, dims if any(dims) else None), partial(read, dataset)


def _datasets(path: Path, stack: ExitStack) -> dict[str, Any]:
    import h5py

    file = stack.enter_context(h5py.File(path, "r"))
    names: list[str] = []
    file.visit_links(names.append)
    return {name: item for name in names if isinstance(item := file.get(name), h5py.Dataset)}


def open_netcdf(path: Path, stack: ExitStack) -> Iterator[Entry]:
    import xarray

    def read(name: str, variable: Any, labels: bool) -> np.ndarray:
        values, attrs = variable.values, dict(variable.attrs)
        if (fill := _DEFAULT_FILLS.get(values.dtype.str[1:])) and (values == fill).any():
            attrs.setdefault("_FillValue", values.dtype.type(fill))
        values = _decoded(values, attrs)
        if " since " not in str(attrs.get("units")):
            return values
        if not labels:  # each file counts from its own origin
            raise Refusal(f"holds dates in {name!r}. Choose another, or save them as numbers.")
        # Counts serve as labels where NumPy lacks the calendar.
        with suppress(ValueError, OverflowError, ImportError):
            time = {key: attrs[key] for key in ("units", "calendar") if key in attrs}
            dates = _decode_cf(values, time)
            return dates if dates.dtype.kind == "M" else values
        return values

    with path.open("rb") as file:
        magic = file.read(4)
    if magic == b"CDF\x05":
        raise Refusal("is in netCDF's CDF-5 format. Convert it with nccopy -k netCDF-4.")
    raw: Any = dict.fromkeys(("mask_and_scale", "decode_times", "decode_timedelta"), False)
    if magic.startswith(b"CDF"):
        # Given a path, SciPy maps the file, and cannot close it if it is damaged.
        stream = stack.enter_context(path.open("rb"))
        groups = {"": xarray.open_dataset(stream, engine="scipy", **raw)}
    else:
        groups = xarray.open_groups(path, engine="h5netcdf", phony_dims="sort", **raw)
    for dataset in groups.values():
        stack.enter_context(dataset)
    for group, dataset in groups.items():
        for key, variable in dataset.variables.items():
            name, dims = f"{group}/{key}".lstrip("/"), tuple(map(str, variable.dims))
            info = ArrayInfo(name, variable.shape, _dtype_name(variable.dtype), dims)
            yield info, partial(read, name, variable)


def _decoded(values: np.ndarray, attrs: Mapping[str, Any]) -> np.ndarray:
    """Unpack numbers, and turn fill values into NaN, by the CF conventions."""
    coding = {key: attrs[key] for key in _CF_KEYS if key in attrs}
    if not coding or values.dtype.kind not in "iuf":
        return values
    for key in coding.keys() & {"_FillValue", "missing_value"} if values.dtype.kind == "f" else ():
        coding[key] = np.asarray(coding[key], values.dtype)  # 1e20 differs between precisions
    return _decode_cf(values, coding)


def _decode_cf(values: np.ndarray, attrs: Mapping[str, Any]) -> np.ndarray:
    import xarray

    dataset = xarray.Dataset({"values": ([f"axis{i}" for i in range(values.ndim)], values, attrs)})
    with warnings.catch_warnings(action="ignore", category=xarray.SerializationWarning):
        return xarray.decode_cf(dataset)["values"].values


def open_matlab(path: Path, stack: ExitStack) -> Iterator[Entry]:
    import h5py

    def read(name: str, kind: str, load: Callable[[], np.ndarray], labels: bool) -> np.ndarray:
        if kind not in (*_MATLAB_DTYPES, "char", "cell"):
            raise Refusal(
                f"holds {name!r} as a MATLAB {kind} value. "
                "Save it as a full numeric array, or with cellstr for labels."
            )
        values = load()
        if kind in _MATLAB_DTYPES and values.dtype.kind in "iuf":
            values = values.astype(_MATLAB_DTYPES[kind], copy=False)  # whole numbers are packed
        return values.reshape(_vector(values.shape))

    found = _matlab_hdf5(path, stack) if h5py.is_hdf5(path) else _matlab_v5(path)
    for name, shape, kind, load in found:
        info = ArrayInfo(name, _vector(shape), _MATLAB_DTYPES.get(kind, kind))
        yield info, partial(read, name, kind, load)


_Matlab = tuple[str, tuple[int, ...], str, Callable[[], np.ndarray]]  # name, shape, class, loader


def _matlab_v5(path: Path) -> Iterator[_Matlab]:
    import scipy.io

    def load(name: str) -> Any:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # sparse types
            return scipy.io.loadmat(path, variable_names=[name])[name]

    def plain(value: np.ndarray) -> np.ndarray:
        if value.dtype == object and all(c.dtype.kind == "U" and c.size < 2 for c in value.flat):
            return np.reshape(["".join(cell) for cell in value.flat], value.shape)
        return value

    def fields(name: str, value: Any) -> Iterator[_Matlab]:
        if type(value) is not np.ndarray or (value.dtype.names and value.size != 1):
            yield name, value.shape, "sparse, struct or object", lambda: value
        elif value.dtype.names:
            for key in value.dtype.names:
                yield from fields(f"{name}/{key}", value[key].item())
        else:
            kind = {"U": "char", "O": "cell"}.get(value.dtype.kind, "double")
            yield name, value.shape, kind, partial(plain, value)

    for name, shape, kind in scipy.io.whosmat(path):
        if kind == "struct":
            yield from fields(name, load(name))
        elif not name.startswith("__"):
            yield name, shape, kind, partial(lambda name: plain(load(name)), name)


def _matlab_hdf5(path: Path, stack: ExitStack) -> Iterator[_Matlab]:
    def kind(dataset: Any) -> str:
        sparse = "MATLAB_sparse" in dataset.parent.attrs
        return "sparse" if sparse else np.bytes_(dataset.attrs.get("MATLAB_class", "")).decode()

    def shape(dataset: Any) -> tuple[int, ...]:
        if dataset.attrs.get("MATLAB_empty"):  # then the dataset holds sizes
            return (0,)
        return dataset.shape[:0:-1] if kind(dataset) == "char" else dataset.shape[::-1]

    def load(dataset: Any) -> np.ndarray:
        values: Any = dataset[()].T if all(shape(dataset)) else np.empty((0, 0))
        if values.dtype.names == ("real", "imag"):
            return values["real"] + 1j * values["imag"]
        if kind(dataset) == "char":
            return np.array([row.astype("<u2").tobytes().decode("utf-16-le") for row in values])
        if kind(dataset) == "cell":
            cells = [dataset.file[reference] for reference in values.flat]
            if all(kind(cell) == "char" and shape(cell) in ((0,), (1,)) for cell in cells):
                return np.reshape(["".join(load(cell)) for cell in cells], values.shape)
        return values

    for name, dataset in _datasets(path, stack).items():
        if not name.startswith("#"):  # MATLAB's own groups
            yield name, shape(dataset), kind(dataset) or "struct", partial(load, dataset)


def _vector(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (shape[0] * shape[1],) if len(shape) == 2 and 1 in shape else shape


def _dtype_name(dtype: np.dtype) -> str:
    metadata: Any = dtype.metadata or {}  # where h5py marks its strings
    text = dtype.kind in "SUT" or metadata.get("vlen") in (str, bytes)
    return "text" if text else "record" if dtype.names else dtype.name
