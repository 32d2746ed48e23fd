"""The observed sites of a solver: residuals that should be zero."""

from collections.abc import Callable, Sequence
from typing import Any

import pyro
import torch
from pyro import poutine
from torch import Tensor, nn

from ..pde import Problem
from ..pde.terms import Placed
from ..pde.units import per_point
from ..resizable import Resizable


class ResidualNoise(Resizable):
    """A scale for each group of terms, and the power to which its likelihood is raised."""

    units: Tensor  # for each row of each term
    powers: Tensor

    def __init__(self, problem: Problem) -> None:
        super().__init__()
        self.problem, groups = problem, problem.noise_groups
        self.log_scales = nn.ParameterList(torch.zeros(()).double() for _ in groups)
        self.register_buffer("units", torch.empty(0).double())
        self.register_buffer("powers", torch.ones(len(groups)).double())

    def set(
        self, units: Sequence[Tensor], scales: Sequence[float], learned: Sequence[bool]
    ) -> None:
        """Give each term's rows their units, and each group a scale in those units."""
        self.fill(units=torch.cat(list(units)))
        for parameter, scale, learns in zip(self.log_scales, scales, learned, strict=True):
            parameter.data.fill_(scale).log_()
            parameter.requires_grad = learns

    def observe(
        self, placed: list[Placed], residuals: list[Tensor], law: Callable[[Tensor], Any]
    ) -> None:
        """The sites ``"residuals"`` and ``"observations.0"`` and so on, for ``(..., rows, n)``."""
        terms = self.problem.terms
        units = per_point(self.units.split([term.rows for term in terms]), placed)
        for group, log_scale, power in zip(
            self.problem.noise_groups, self.log_scales, self.powers, strict=True
        ):
            at = [terms.index(term) for term in group]
            name = "residuals" if group[0].noise == 0 else ".".join(group[0].name.split()[:2])
            scale = log_scale.exp() * torch.cat([units[index] for index in at])
            with poutine.scale(scale=power):
                values = torch.cat([residuals[index].flatten(-2) for index in at], -1)
                pyro.sample(name, law(scale), obs=values)
