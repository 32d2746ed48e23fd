"""A finished solution on patches, as the features of a process."""

from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from ...pde import Problem
from ...pde.names import Derivative
from ...resizable import Resizable
from .bars import Bars
from .partition import Partition


class Patchwork(Resizable):
    """All the fields: a mean, plus modes whose weights they share. It stands in for a ``Basis``.

    The modes are draws from the posterior given the equation, so any weights solve it.
    """

    lower: Tensor
    upper: Tensor
    degree: Tensor
    table: Tensor  # (fields, patches, features, 1 + modes), the mean first
    log_amplitude: Tensor
    spare_amplitude: Tensor
    spare_points: Tensor

    def __init__(self, problem: Problem, bars: Bars | None = None) -> None:
        super().__init__()
        self.problem = problem
        for name in ("lower", "upper", "degree", "table", "spare_points"):
            self.register_buffer(name, torch.empty(0, dtype=torch.float64))
        for name in ("log_amplitude", "spare_amplitude"):
            self.register_buffer(name, torch.zeros((), dtype=torch.float64))
        if bars is not None:
            own = bars.partition
            table = torch.cat([own.weights[..., None], bars.modes], 3).transpose(0, 1).contiguous()
            self.fill(
                lower=own.lower, upper=own.upper, degree=torch.tensor(own.degree), table=table
            )

    def __len__(self) -> int:
        return self.table.shape[3] - 1

    @property
    def partition(self) -> Partition:
        """The patches, with the mean."""
        if self._partition.lower is not self.lower:  # they were moved or loaded
            del self._partition
        return self._partition

    def expansion(self, read: Derivative, points: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """A read for the modes' ``weights``, and its slopes in those."""
        partition, unit = self.partition, self.problem.domain.to_unit(points)
        owners = partition.locate(unit.detach())
        (features,) = partition.features([read], unit, owners)
        size, table = features.shape[1], self.table[self.problem.fields.index(read.field)]
        rows = owners[:, None] * size + torch.arange(size, device=owners.device)
        found = embedding_bag(rows, table.flatten(0, 1), mode="sum", per_sample_weights=features)
        found = found * partition.stretches([read])[0, owners, None]
        return found[:, 0] + (found[:, 1:] * weights).sum(1), found[:, 1:]

    @cached_property
    def _partition(self) -> Partition:
        mean = self.table[..., 0].transpose(0, 1)
        return Partition(self.problem, self.lower, self.upper, int(self.degree), mean)
