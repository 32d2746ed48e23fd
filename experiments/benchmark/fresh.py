"""Calling a function in a new process, whose time and peak memory are then its own.

This file imports only the standard library, since the new process starts from it.
"""

import json
import os
import pkgutil
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Outcome:
    """What the function returned and printed, and what its process cost from start to end."""

    result: Any
    output: str
    seconds: float
    gigabytes: float  # the peak resident memory


def call(
    function: str, *arguments: Any, processes: int = 1, env: Mapping[str, str] | None = None
) -> Outcome:
    """Call ``"module:name"`` with JSON values. Several processes run under torchrun."""
    launcher = [sys.executable]
    if processes > 1:
        launcher += ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        launcher += [f"--nproc-per-node={processes}"]
    with tempfile.TemporaryDirectory() as folder:
        path, start = Path(folder, "outcome.json"), time.perf_counter()
        done = subprocess.run(
            [*launcher, "-m", __name__, function, json.dumps(arguments), path],
            cwd=Path(__file__).parents[2],
            env={**os.environ, **(env or {})},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if done.returncode:
            raise RuntimeError(f"{function} ended with code {done.returncode}:\n{done.stdout}")
        seconds = time.perf_counter() - start
        return Outcome(output=done.stdout, seconds=seconds, **json.loads(path.read_text()))


def _peak_gigabytes() -> float:
    # On Linux, getrusage starts from the peak of the parent process.
    status = Path("/proc/self/status")
    for line in status.read_text().splitlines() if status.exists() else []:
        if line.startswith("VmHWM:"):
            return 1024 * int(line.split()[1]) / 1e9
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9


def _serve(function: str, arguments: str, path: str) -> None:
    result = pkgutil.resolve_name(function)(*json.loads(arguments))
    if os.environ.get("RANK", "0") == "0":
        Path(path).write_text(json.dumps({"result": result, "gigabytes": _peak_gigabytes()}))


if __name__ == "__main__":
    _serve(*sys.argv[1:])
