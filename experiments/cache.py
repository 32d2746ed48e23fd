"""Simulated data, made in parallel and kept on disk, so that a broken run goes on where it was."""

import hashlib
import uuid
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from joblib import Parallel, delayed
from numpy.typing import NDArray
from torch import Tensor
from tqdm.auto import tqdm

type Simulator = Callable[[int], tuple[NDArray[np.float64], ...]]
CHUNK = 50  # samples in a file


def simulated(simulator: Simulator, count: int, cache: Path, name: str) -> list[Tensor]:
    """Stack ``simulator(0)`` to ``simulator(count - 1)`` in float32, one tensor for each output."""
    # The folder is named after the first sample, so a changed simulator never reads stale data.
    first = " ".join(f"{array.shape} {np.linalg.norm(array):.5g}" for array in simulator(0))
    folder = cache / f"{name}-{hashlib.sha256(first.encode()).hexdigest()[:8]}"
    folder.mkdir(parents=True, exist_ok=True)
    chunks = [range(start, min(start + CHUNK, count)) for start in range(0, count, CHUNK)]
    files = {folder / f"{rows.start}-{rows.stop}.npy": rows for rows in chunks}
    missing = {path: rows for path, rows in files.items() if not path.exists()}
    if missing:
        done = count - sum(map(len, missing.values()))
        workers = Parallel(-1 if len(missing) > 1 else 1, return_as="generator_unordered")
        with tqdm(desc=name, total=count, initial=done, unit="sample") as bar:
            for made in workers(delayed(_write)(simulator, *job) for job in missing.items()):
                bar.update(made)
    table = np.concatenate([np.load(path) for path in files])
    return [torch.from_numpy(table[field].copy()) for field in table.dtype.names or ()]


def _write(simulator: Simulator, path: Path, rows: range) -> int:
    samples = [simulator(row) for row in rows]
    partial = path.with_name(f"{uuid.uuid4().hex}.partial.npy")
    np.save(partial, np.array(samples, [("", np.float32, array.shape) for array in samples[0]]))
    partial.replace(path)
    return len(rows)
