"""How much of a request goes through a network at a time."""

from dataclasses import dataclass

_BLOCK, _GPU_BLOCK = 2**23, 2**25  # numbers that one pass may hold in a tensor


@dataclass(frozen=True)
class Capacity:
    """What one example costs, in numbers held at a time."""

    first: int  # for its first draw
    further: int  # for each further one
    points: int  # in an output
    on_gpu: bool

    @property
    def rows(self) -> int:
        """The most draws, of all examples together, in one pass."""
        return max(1, self._block // self.further)

    def sizes(self, count: int, num_samples: int) -> tuple[int, int]:
        """How many of so many examples, and how many draws of them, make one pass."""
        held = 4 * self._block // (self.points * num_samples)  # all their draws are kept at once
        # Work that precedes the noise is repeated for each block of draws, so keep those long.
        fitting = min(self._block // self.first, self.rows // min(num_samples, 256))
        examples = max(1, min(count, held, fitting))
        return examples, max(1, self.rows // examples)

    @property
    def _block(self) -> int:
        return _GPU_BLOCK if self.on_gpu else _BLOCK
