"""How q enters: the laws of the model's sites, and the weights they give to squared residuals."""

import math
from typing import Any, ClassVar

import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor

from .distribution import MultivariateQExponential

_RANGE = 40.0  # of the log of a weight


def joint(scale: Tensor, q: float) -> MultivariateQExponential:
    """The scaled q-exponential law of a centred vector with uncorrelated entries."""
    return MultivariateQExponential(
        torch.zeros_like(scale), q=q, scale_diag=scale, scaled=True, validate_args=False
    )


def joint_weight(q: float, squares: float, spent: float, size: int) -> float:
    r"""The precision of the normal law that pulls as :func:`joint` does, over its nominal one.

    It solves :math:`w = \frac{q}{2} s^{q/2 - 1} + (1 - \frac{q}{2}) / s` together with
    :math:`s = (\text{squares} + \text{spent} / w) / N`, the expected mean square. Unlike the first
    formula alone, the pair has a positive root for every q.

    Args:
        q: The exponent.
        squares: The sum of the squared means, in units of the nominal scale.
        spent: The degrees of freedom that the site determines.
        size: N.
    """
    low, high = -_RANGE, _RANGE
    for _ in range(60):
        weight = math.exp((low + high) / 2)
        s = (squares + spent / weight) / size
        too_heavy = weight * s > q / 2 * min(s, 1e30) ** (q / 2) + 1 - q / 2
        low, high = (low, (low + high) / 2) if too_heavy else ((low + high) / 2, high)
    return weight


def pointwise_weights(q: float, standardised: Tensor) -> Tensor:
    """The slope of :class:`Pointwise`'s negative log density, over that of a normal."""
    s = standardised.square().clamp_min(1)
    return q / 2 * s ** (q / 2 - 1) + (1 - q / 2) / s


class Pointwise(TorchDistribution):
    """Independent q-exponential tails beyond one ``scale``, joined smoothly to a normal core.

    The q-exponential's own core is a pole for q < 2. It would pin the fit to the few points that it
    meets exactly, and the error bars would collapse.
    """

    arg_constraints: ClassVar = {}
    support = constraints.real_vector

    def __init__(self, scale: Tensor, q: float) -> None:
        self.scale, self.q = scale, q
        super().__init__(scale.shape[:-1], scale.shape[-1:], validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> Any:
        return Pointwise(self.scale.expand(*batch_shape, -1), self.q)

    def log_prob(self, value: Tensor) -> Tensor:
        q, square = self.q, (value / self.scale).square()
        s, core = square.clamp_min(1), math.erf(0.5**0.5)
        energy = square.clamp_max(1) + s ** (q / 2) - 1 + (1 - q / 2) * s.log()
        mass = math.sqrt(2 * math.pi) * (core + 2 / q * (1 - core))
        return -(energy / 2 + (mass * self.scale).log()).sum(-1)
