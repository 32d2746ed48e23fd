"""What a file holds, in lines for a person to read."""

import os
from itertools import groupby
from pathlib import Path
from typing import Any

from .data_files import SUFFIXES, list_arrays
from .model_file import blaming, read


def summarize(path: str | os.PathLike[str]) -> list[str]:
    """A data file's arrays, or a model file's settings."""
    if Path(path).suffix.lower() in SUFFIXES or not _looks_like_a_model(path):
        arrays = list_arrays(path)
        width = max(len(info.name) for info in arrays)
        rows = (
            (i.name.ljust(width), f"{i.dtype:8}", str(i.shape), *(i.dims or ())) for i in arrays
        )
        return ["  ".join(row) for row in rows]
    with blaming(path):
        return _model_lines(*read(path))


def _model_lines(header: dict[str, Any], state: dict[str, Any]) -> list[str]:
    notes = header.get("notes", {})
    lines = [f"{header['method']}, model file format {header['format_version']}"]
    lines += [
        f"{side}: {', '.join(names)}"
        for side, names in notes.get("variables", {}).items()
        if side in ("inputs", "outputs")
    ]
    members = [_settings(member) for member in header.get("members", [header])]
    lines += [f"{len(list(alike))} x {line}" for line, alike in groupby(members)]
    return [*lines, f"{sum(t.numel() for t in state.values()):,} numbers", *notes.get("choice", ())]


def _looks_like_a_model(path: str | os.PathLike[str]) -> bool:
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return Path(path).suffix.lower() == ".safetensors" or file.read(9).endswith(b"{")


def _settings(header: dict[str, Any]) -> str:
    method = _call(header["method"], header["settings"])
    return f"{method} on {_net(header)}" if "net" in header else method


def _net(header: dict[str, Any]) -> str:
    settings = header["net_settings"] or {}
    return _call(
        header["net"], settings | ({"net": _net(settings["net"])} if "net" in settings else {})
    )


def _call(name: str, settings: dict[str, Any]) -> str:
    return f"{name}({', '.join(f'{key}={value}' for key, value in settings.items())})"
