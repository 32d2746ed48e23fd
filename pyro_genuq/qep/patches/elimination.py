"""Least squares over all patches, by QR factorisations along a tree that halves them."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.linalg import solve_triangular

from .joins import Joins
from .partition import Partition


class _Front(NamedTuple):
    """One factorisation. Its unknowns are those that it eliminates, then those it passes on."""

    children: tuple[int, ...]  # none for a patch's own front
    places: tuple[Tensor, ...]  # among its unknowns, of each child's
    unknowns: Tensor
    eliminated: int


class Elimination:
    """The order in which weights and links are eliminated, which follows from the joins alone.

    Each patch eliminates its weights, and each pair of halves the links between them.

    Attributes:
        entries: The most numbers that a solve holds at once.
    """

    def __init__(self, partition: Partition, joins: Joins) -> None:
        self._device, self._shape = partition.lower.device, partition.weights.shape
        self._own, self._fronts = partition.weights[0].numel(), list[_Front]()
        links, owners = joins.links.cpu().numpy(), joins.owners.cpu().numpy()
        starts = np.searchsorted(owners, np.arange(1, len(partition)))
        self._open: list[np.ndarray] = []
        for patch, own in enumerate(np.split(links, starts)):
            weights = patch * self._own + np.arange(self._own)
            self._add((), [partition.size + own[own >= 0]], weights)
        self._lower = partition.lower.cpu().numpy()
        self._halve(np.arange(len(partition)), joins.neighbours.cpu().numpy())
        self._count = partition.size + len(links)
        sizes = [(len(front.unknowns), front.eliminated) for front in self._fronts]
        self.entries = sum(n * k for n, k in sizes) + 5 * max(sizes)[0] ** 2

    def solve(self, blocks: Iterable[tuple[Tensor, Tensor]]) -> Tensor:
        """The weights, ``(patches, fields, features, k)``, that best fit ``k`` right-hand sides.

        Args:
            blocks: Each patch's rows and their right-hand sides. Rows with links come first.
        """
        passed, kept = dict[int, Tensor](), []
        patches = iter(blocks)
        for index, front in enumerate(self._fronts):
            size, done = len(front.unknowns), front.eliminated
            # Stacked by columns, as LAPACK wants.
            if front.children:
                parts = [passed.pop(child) for child in front.children]
                heights, sides = [len(p) for p in parts], parts[0].shape[1] - len(front.places[0])
                stacked = parts[0].new_zeros(size + sides, sum(heights))
                for part, at, own in zip(
                    parts, front.places, stacked.split(heights, 1), strict=True
                ):
                    own[at], own[size:] = part.T[: len(at)], part.T[len(at) :]
            else:
                (rows, right), (at,) = next(patches), front.places
                stacked = rows.new_zeros(size + right.shape[1], len(rows))
                stacked[: self._own], stacked[size:] = rows.T, right.T
                stacked[at, torch.arange(len(at), device=at.device)] = -1
            triangle = torch.geqrf(stacked.T)[0]
            kept.append(triangle[:done].clone())
            passed[index] = triangle[done:size, done:].triu()
        found = right.new_zeros(self._count, right.shape[1])
        for front, rows in zip(reversed(self._fronts), reversed(kept), strict=True):
            size, done = len(front.unknowns), front.eliminated
            rest = rows[:, size:] - rows[:, done:size] @ found[front.unknowns[done:]]
            found[front.unknowns[:done]] = solve_triangular(rows[:, :done], rest, upper=True)
        return found[: self._shape.numel()].view(*self._shape, -1)

    def _add(self, children: tuple[int, ...], links: list[np.ndarray], own: np.ndarray) -> int:
        ids, where, counts = np.unique(
            np.concatenate(links), return_inverse=True, return_counts=True
        )
        order = np.argsort(-counts, kind="stable")  # a link that is met twice is complete
        places = torch.tensor(len(own) + np.argsort(order)[where], device=self._device)
        self._fronts.append(
            _Front(
                children,
                places.split([len(each) for each in links]),
                torch.tensor(np.concatenate([own, ids[order]]), device=self._device),
                len(own) + int((counts > 1).sum()),
            )
        )
        self._open.append(ids[counts == 1])
        return len(self._fronts) - 1

    def _halve(self, patches: np.ndarray, pairs: np.ndarray) -> int:
        """Add the fronts of some patches, whose neighbours ``pairs`` gives by position."""
        count = len(patches)
        if count == 1:
            return int(patches[0])
        options, sizes = [], np.arange(1, count)
        for column in self._lower[patches].T:
            ranks = np.argsort(np.argsort(column, kind="stable"))
            first, last = (np.bincount(r, minlength=count) for r in np.sort(ranks[pairs], 0))
            costs = (1 + np.cumsum(first - last)[:-1]) / (sizes * (count - sizes))
            options.append((costs.min(), ranks <= costs.argmin()))
        side = min(options, key=lambda option: option[0])[1]
        children = tuple(
            self._halve(patches[own], (np.cumsum(own) - 1)[pairs[:, own[pairs].all(0)]])
            for own in (side, ~side)
        )
        return self._add(children, [self._open[child] for child in children], patches[:0])
