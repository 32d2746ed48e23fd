"""A problem's unknown scalars, in free coordinates that range over the whole line."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, biject_to

from ..seeding import forked_rng, seeded


class Priors:
    """The priors of the unknown scalars.

    Attributes:
        centre: Each prior's median, in free coordinates.
        spread: Its width there, which for a normal is the standard deviation.
    """

    def __init__(self, laws: Mapping[str, Distribution]) -> None:
        self.laws: dict[str, Any] = dict(laws)
        self.centre, self.spread = torch.zeros(2, len(self.laws), dtype=torch.float64)
        self._devices = []
        for index, (name, law) in enumerate(self.laws.items()):
            scalar = isinstance(law, Distribution) and not law.batch_shape + law.event_shape
            if not scalar or law.support.is_discrete:
                raise TypeError(
                    f"Parameter {name!r} needs a continuous prior for one number, such as "
                    f"pyro.distributions.LogNormal(0.0, 1.0), not {law!r}."
                )
            with forked_rng(torch.device("cpu")):
                self._devices.append(law.sample().device)
            with seeded(0, self._devices[-1]):
                free = biject_to(law.support).inv(law.sample((4001,)).double())
            low, middle, high = free.quantile(free.new_tensor([0.159, 0.5, 0.841])).tolist()
            self.centre[index], self.spread[index] = middle, (high - low) / 2

    def __len__(self) -> int:
        return len(self.laws)

    def constrained(self, free: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
        """For ``(..., parameters)``, each value and the log of its slope, on its prior's device."""
        found = {}
        for (name, law), column, device in zip(
            self.laws.items(), free.unbind(-1), self._devices, strict=True
        ):
            bijection, column = biject_to(law.support), column.to(device)
            value = bijection(column)
            found[name] = value, bijection.log_abs_det_jacobian(column, value)
        return found

    def values(self, free: Tensor) -> Tensor:
        """The parameters, shaped like ``free``."""
        columns = [value.to(free) for value, _ in self.constrained(free).values()]
        return torch.stack(columns, -1) if columns else free

    def penalty(self, free: Tensor) -> Tensor:
        """The negative log density of ``free``, ``(parameters,)``. Infinite on overflow."""
        total = free.new_zeros(())
        for name, (value, log_slope) in self.constrained(free).items():
            if not (value.isfinite() and self.laws[name].support.check(value)):
                return total + torch.inf
            total = total - (self.laws[name].log_prob(value) + log_slope).to(free)
        return total

    def linearised(self, free: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The slopes of :meth:`values` and :meth:`penalty`, and a positive curvature for it."""
        if not len(self):
            return free, free, free
        with torch.inference_mode(False), torch.enable_grad():
            free = free.detach().clone().requires_grad_()
            (stretch,) = torch.autograd.grad(self.values(free).sum(), free)
            (slope,) = torch.autograd.grad(self.penalty(free), free, create_graph=True)
            (curvature,) = torch.autograd.grad((slope + 0 * free).sum(), free)
        return stretch, slope.detach(), curvature.clamp_min(0.25 / self.spread.to(free) ** 2)
