"""Running a Pyro program for its values alone."""

from collections.abc import Iterator
from contextlib import contextmanager

import pyro
import torch
from pyro import poutine

from ..seeding import seeded
from .parameters import undeclared


@contextmanager
def values_only(seed: int | None, device: torch.device) -> Iterator[None]:
    """No gradients, validation or parameter statements, and nothing for the caller's handlers."""
    with (
        poutine.block(),
        undeclared(),
        pyro.validation_enabled(False),
        torch.no_grad(),
        seeded(seed, device),
    ):
        yield
