"""Which of many boxes touch which of many others."""

import math

import torch
from torch import Tensor

_QUERIES = 2**16  # at a time


class BoxTree:
    """A balanced tree of bounding boxes over closed boxes, each given by ``(n, axes)`` corners."""

    def __init__(self, lower: Tensor, upper: Tensor) -> None:
        self.count, depth = len(lower), math.ceil(math.log2(max(len(lower), 1)))
        order = torch.arange(2**depth, device=lower.device)  # padded with repeats
        centres = (lower + upper)[order % self.count]
        for level in range(depth):
            groups = order.view(2**level, -1)
            own = centres[groups]
            widest = (own.amax(1) - own.amin(1)).argmax(1)
            keys = own.take_along_dim(widest[:, None, None], 2)[..., 0]
            order = groups.gather(1, keys.argsort(stable=True)).flatten()
        # With the upper corner negated, one comparison tests both sides.
        ends = torch.cat([lower, -upper], 1)[order % self.count]
        self.order = order
        self.levels = [ends.view(2**level, -1, ends.shape[1]).amin(1) for level in range(depth + 1)]

    def touching(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        """Each pair of a given box and one of the tree's that share a point, by the former."""
        ends, pairs = torch.cat([upper, -lower], 1), []
        for asked in torch.arange(len(ends), device=ends.device).split(_QUERIES):
            nodes = torch.zeros_like(asked)
            for depth, level in enumerate(self.levels):
                if depth:
                    asked = asked.repeat_interleave(2)
                    nodes = torch.stack([2 * nodes, 2 * nodes + 1], 1).flatten()
                hit = (level[nodes] <= ends[asked]).all(1)
                asked, nodes = asked[hit], nodes[hit]
            pairs.append(torch.stack([asked, self.order[nodes]]))
        asked, found = torch.cat(pairs, 1)
        return asked[found < self.count], found[found < self.count]
