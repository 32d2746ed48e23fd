"""Tensors and a JSON header in one safetensors file, which can hold no code."""

import json
import os
import zlib
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from .writing import write_atomically

_COMPLEX = ":complex"  # safetensors has no complex128, so both parts go on a last axis


def module_state(module: nn.Module, prefix: str = "") -> dict[str, Any]:
    """The module's own tensors by name."""
    state = module.state_dict(prefix=prefix, keep_vars=True)
    state.pop("_metadata", None)  # neuraloperator's models list their constructor's arguments here
    return state


def write_tensors(
    path: str | os.PathLike[str], key: str, header: dict[str, Any], state: dict[str, Any]
) -> None:
    """Write ``state``, with ``header`` in the metadata under ``key``."""
    tensors: dict[str, Tensor] = {}
    for name, value in state.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"State {name!r} is not a tensor, and the file holds only tensors.")
        # A copy each, since safetensors refuses tied tensors.
        copy = value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        tensors |= (
            {name + _COMPLEX: torch.view_as_real(copy)} if copy.is_complex() else {name: copy}
        )
    header = json.loads(json.dumps(header, default=lambda number: number.tolist()))
    metadata = {key: json.dumps(header | {"checksum": _checksum(header, tensors)})}
    write_atomically(path, safetensors.torch.save(tensors, metadata))


def read_tensors(
    path: str | os.PathLike[str], key: str, newest: int, what: str
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The header and the state. ``newest`` is the last format version of this kind of file."""
    if not os.path.isfile(path):
        raise FileNotFoundError(f"There is no {what} at {path}.")
    try:
        with safe_open(path, framework="pt") as file:
            header = json.loads((file.metadata() or {})[key])
            version = int(header["format_version"])
            stored = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(
            f"{path} is truncated, damaged or not a safetensors file ({error}). "
            f"Copy the {what} again, or make it anew."
        ) from error
    except (KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise ValueError(
            f"{path} is a safetensors file, but not a {what} of pyro-genuq, or it is damaged."
        ) from error
    if version > newest:
        raise ValueError(
            f"{path} has format version {version}, and this release reads up to {newest}. "
            "Upgrade pyro-genuq."
        )
    if "checksum" in header and header.pop("checksum") != _checksum(header, stored):
        raise ValueError(
            f"{path} is damaged: its contents do not match their checksum. "
            f"Copy the {what} again, or make it anew."
        )
    return header, {
        name.removesuffix(_COMPLEX): torch.view_as_complex(value)
        if name.endswith(_COMPLEX)
        else value
        for name, value in stored.items()
    }


def _checksum(header: dict[str, Any], tensors: dict[str, Tensor]) -> int:
    """safetensors checks a file's layout, but would take any bytes as weights."""
    total = zlib.crc32(json.dumps(header).encode())
    for name, tensor in sorted(tensors.items()):
        total = zlib.crc32(json.dumps([name, tensor.shape]).encode(), total)
        if tensor.numel():
            total = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, total)
    return total
