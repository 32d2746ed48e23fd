"""The ``pyro-genuq`` command from start to end, imports and files included."""

import tempfile
from pathlib import Path
from statistics import median

import numpy as np

from ..runs import Scores
from . import fresh, scaling
from .findings import Findings, Options, Table
from .workloads import AXES, Size, fields

USUAL, EPOCHS = Size(), 2


def run(options: Options) -> Findings:
    """``fit`` and ``sample`` at the usual size, and at ten times each axis."""
    sizes, rounds = scaling.sizes(USUAL, AXES), max(1, options.repeats // 3)
    with tempfile.TemporaryDirectory() as name:
        folder, shared = Path(name), ["--device", str(options.device), "--overwrite"]
        fits, samples = {}, {}
        for axis, size in sizes.items():
            train, new = folder / f"{axis}_train.npz", folder / f"{axis}_new.npz"
            u, v = fields(4 * size.examples, size.points)
            np.savez(train, u=u, v=v)
            np.savez(new, u=u[: size.examples])
            model = folder / f"{axis}.safetensors"
            if axis != "draws":
                fits[axis] = ["fit", train, "--inputs", "u", "--outputs", "v", "--out", model]
                fits[axis] += ["--epochs", EPOCHS, *shared]
            # A model serves one grid, and more examples could make fit choose a larger one.
            model = model if axis == "points" else folder / "usual.safetensors"
            samples[axis] = ["sample", model, new, "-n", size.draws, "--out", folder / "draws.npz"]
            samples[axis] += shared
        rows = {
            f"pyro-genuq {name}": scaling.relative(_costs(commands, rounds))
            for name, commands in (("fit", fits), ("sample", samples))
        }
    yield Table(f"The command at {USUAL}: as for scaling, with the whole process's MB", rows)
    yield f"fit has {4 * USUAL.examples} examples and {EPOCHS} epochs. Rounds: {rounds}."
    for axis in AXES:
        yield from scaling.targets(rows, axis)


def _costs(commands: dict[str, list[object]], rounds: int) -> dict[str, Scores]:
    runs: dict[str, list[fresh.Outcome]] = {name: [] for name in commands}
    for _ in range(rounds):
        for name, words in commands.items():
            runs[name].append(fresh.call("pyro_genuq.cli:main", list(map(str, words))))
            if runs[name][-1].result:
                raise RuntimeError(f"The command failed:\n{runs[name][-1].output}")
    return {
        name: {
            "ms": 1000 * median(each.seconds for each in outcomes),
            "MB": 1000 * median(each.gigabytes for each in outcomes),
        }
        for name, outcomes in runs.items()
    }
