"""Proper orthogonal decomposition, and the relevance of its modes, from streams of batches."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

_ROWS = 512  # taken in at a time
_UNEXPLAINED = 0.1  # the weight of variance that no feature explains linearly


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


def relevance(batches: Iterable[tuple[Tensor, Tensor]]) -> Tensor:
    """Factors for centred, uncorrelated features, from batches of them and of targets.

    They give each feature a variance in proportion to the targets' variance that it explains
    linearly. What none explains is shared out by the features' own variances, with less weight
    since it may be noise. The total variance stays the same.
    """
    count, sums = 0, [torch.zeros(())] * 4
    for features, targets in batches:
        c, v = features.double(), targets.double()
        terms = c.square().sum(0), c.T @ v, v.square().sum(), v.sum(0)
        count, sums = count + len(c), [old + new for old, new in zip(sums, terms, strict=True)]
    squares, products, total, mean = sums
    total, used = total - mean.square().sum() / count, int((squares > 0).sum())
    if count < 2 * used + 2 or not used or not total > 0:
        return torch.ones_like(squares)
    squares = squares.clamp_min(1e-8 * squares.max())  # weaker ones may be rounding
    explained = products.square().sum(1) / squares
    chance = (total - explained.sum()).clamp_min(0) / (count - used - 1)
    explained = explained.where(explained > 12 * chance, 0)  # 3.5 standard errors
    rest = (total - explained.sum()).clamp_min(1e-3 * total)
    shares = explained + _UNEXPLAINED * rest * squares / squares.sum()
    return (shares / shares.sum() * squares.sum() / squares).sqrt()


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
