"""What a solve on patches may spend."""

import time
from dataclasses import dataclass

from ..settings import MOST_ENTRIES
from .system import PatchSystem


@dataclass(frozen=True)
class Budget:
    """Limits on the patches and the seconds, beside the fixed one on memory."""

    patches: float
    seconds: float
    started: float

    def elapsed(self) -> float:
        """The share of the time that has passed."""
        return (time.perf_counter() - self.started) / self.seconds

    def is_late(self) -> bool:
        """Whether the time is up."""
        return self.elapsed() > 1

    def holds(self, system: PatchSystem) -> bool:
        """Whether a system's matrices fit in memory, with room for its error bars."""
        return system.elimination.entries < MOST_ENTRIES / 3
