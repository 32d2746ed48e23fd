"""Proper orthogonal decomposition in one pass over the data."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

_ROWS = 512  # taken in at a time


def principal_modes(batches: Iterable[Tensor], count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, the leading modes as rows, and their variances, of batches ``(examples, size)``.

    Twice ``count`` modes are carried from block to block, so memory does not grow with the data.
    Fewer than ``count`` come back if the data span fewer.
    """
    seen, mean = 0, torch.zeros(())
    sketch: list[Tensor] = []
    for block in _blocks(batches):
        centre, share = block.mean(0), len(block) / (seen + len(block))
        # The last row is the scatter between this block's mean and that of the earlier ones.
        rows = torch.cat([*sketch, block - centre, (seen * share) ** 0.5 * (centre - mean)[None]])
        squares, mixtures = torch.linalg.eigh(rows @ rows.T)
        sketch = [mixtures.flip(1)[:, : 2 * count].T @ rows]
        seen, mean = seen + len(block), mean + share * (centre - mean)
    if not seen:
        raise ValueError("There are no examples to take modes from.")
    squares = squares.flip(0)[:count]
    squares = squares[squares > 1e-12 * squares[0].abs()]
    return mean, sketch[0][: len(squares)] / squares.sqrt()[:, None], squares / seen


def _blocks(batches: Iterable[Tensor]) -> Iterator[Tensor]:
    waiting: list[Tensor] = []
    for batch in batches:
        for part in batch.detach().split(_ROWS):
            waiting.append(part.double())
            if sum(map(len, waiting)) >= _ROWS:
                yield torch.cat(waiting)
                waiting = []
    if sum(map(len, waiting)):
        yield torch.cat(waiting)
