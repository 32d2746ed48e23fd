"""What surrounds any fit on examples: its processes, random stream, data and device."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import pyro
import torch

from ..seeding import seeded
from .checkpoint import Checkpoint
from .data import Data
from .devices import CPU, followed, own_device
from .team import Team


@dataclass(frozen=True)
class Setting:
    """Where, with whom and on what a fit runs."""

    team: Team
    data: Data
    checkpoint: Checkpoint | None
    device: torch.device
    home: torch.device  # where the caller expects the result


@contextmanager
def training(seed: int | None, device: torch.device) -> Iterator[None]:
    """A stream of noise of its own, no checks inside a step, and none of the caller's handlers."""
    with seeded(seed, device), pyro.poutine.block(), pyro.validation_enabled(False):
        yield


@contextmanager
def setting(
    team: Team,
    read: Callable[[], Data],
    checkpoint: str | os.PathLike[str] | None,
    seed: int | None,
    wanted: torch.device | None,
    present: torch.device = CPU,
) -> Iterator[Setting]:
    """:func:`training` under the leader's seed, with the data read and placed.

    The device is the ``wanted`` one, or else follows the method's ``present`` one and the data's.
    """
    seed, file = team.first(seed), None
    if checkpoint is not None:
        with team.together():
            file = Checkpoint(checkpoint, seed, team)
        seed = file.seed
    elif seed is None and team.size > 1:
        seed = team.first(int(torch.randint(2**31, ())))
    with training(seed, CPU), ExitStack() as stack:
        with team.together():
            data = read()
        home = wanted or followed(present, data.device)
        # A script that says .cuda() puts every process on the first GPU.
        crowded = team.size > 1 and not any(team.gather(home.index))
        device = own_device(torch.device(home.type) if crowded and not wanted else home)
        if device.type == "cuda":
            state = torch.get_rng_state()  # the split has drawn from it
            stack.enter_context(torch.cuda.device(device))
            stack.enter_context(seeded(seed, device))
            torch.set_rng_state(state)
        data.place(device)
        yield Setting(team, data, file, device, device if wanted else home)
