"""A fit's whole state in one safetensors file, from which it goes on as if unbroken."""

import json
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..tensor_file import read_tensors, write_tensors
from .team import ALONE, Team

_KEY, _VERSION = "pyro_genuq_checkpoint", 1
_PAUSE = 2.0  # the least seconds between writes


class Checkpoint:
    """The stages of one job. A finished stage stays, so that a later one can be reached again.

    Only the leading process reads and writes the file, so the others need not see its disk.
    """

    def __init__(self, path: str | os.PathLike[str], seed: int | None, team: Team = ALONE) -> None:
        self.path, self.tensors, self.writes = Path(path), dict[str, Tensor](), team.leads
        drawn = int(torch.randint(2**31, ())) if seed is None else int(seed)
        self.header: dict[str, Any] = {"format_version": _VERSION, "seed": drawn, "stages": {}}
        if self.writes and self.path.exists():
            self.header, self.tensors = read_tensors(self.path, _KEY, _VERSION, "checkpoint")
        self.header, self.tensors = team.first((self.header, self.tensors))
        self.seed: int = self.header["seed"] if seed is None else seed
        self.due = 0.0


@dataclass(frozen=True)
class Stage:
    """One fit within a checkpoint."""

    checkpoint: Checkpoint
    name: str

    def load(self, job: Any) -> tuple[dict[str, Any], dict[str, Tensor]] | None:
        """The progress and the tensors that were saved, if any, and if it was for the same job."""
        file, prefix = self.checkpoint, self.name + "/"
        stages = file.header["stages"]
        saved = stages.get(self.name)
        if saved is None and all(stage["progress"]["finished"] for stage in stages.values()):
            return None
        if saved is None or saved["job"] != json.loads(json.dumps(job, default=str)):
            raise ValueError(
                f"{file.path} is the checkpoint of a fit with other data, settings or seed. "
                "Repeat that fit's arguments, or remove the file to start anew."
            )
        own = {k.removeprefix(prefix): v for k, v in file.tensors.items() if k.startswith(prefix)}
        return saved["progress"], own

    def is_due(self) -> bool:
        """Whether to save now. Saving takes at most a twentieth of the time."""
        return self.checkpoint.writes and time.monotonic() >= self.checkpoint.due

    def save(self, job: Any, progress: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        """Replace this stage in the file, whole or not at all."""
        file, prefix, start = self.checkpoint, self.name + "/", time.monotonic()
        job = json.loads(json.dumps(job, default=str))
        file.header["stages"][self.name] = {"job": job, "progress": progress}
        file.tensors = {k: v for k, v in file.tensors.items() if not k.startswith(prefix)}
        file.tensors |= {prefix + k: v.detach().to("cpu", copy=True) for k, v in tensors.items()}
        if file.writes:
            write_tensors(file.path, _KEY, file.header, file.tensors)
        file.due = time.monotonic() + max(_PAUSE, 20 * (time.monotonic() - start))
