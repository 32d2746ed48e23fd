"""Random streams that leave the caller's own untouched."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch


def forked_rng(device: torch.device) -> AbstractContextManager[None]:
    """Restore the generators of the CPU and of ``device`` on exit."""
    if device.type == "cuda":
        return torch.random.fork_rng([device])
    return torch.random.fork_rng([])


@contextmanager
def seeded(seed: int | None, device: torch.device) -> Iterator[None]:
    """Draw from a stream fixed by ``seed``, or from torch's global one if it is ``None``."""
    if seed is None:
        yield
        return
    with forked_rng(device):
        torch.default_generator.manual_seed(int(seed))
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        yield


def rng_state(device: torch.device) -> dict[str, torch.Tensor]:
    """The states of the generators of the CPU and of ``device``."""
    state = {"cpu": torch.get_rng_state()}
    return state | {"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else state


def set_rng_state(state: dict[str, torch.Tensor], device: torch.device) -> None:
    """Go back to what :func:`rng_state` returned."""
    torch.set_rng_state(state["cpu"])
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"], device)
