"""Gaussian noise whose density can leave points out."""

import copy
import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import LowRankMultivariateNormal

UNIT_DENSITY = (2 * math.pi) ** -0.5  # a normal law of this scale has density 1 at its mean


class Gaussian:
    r""":math:`N(0, FF^\top + \operatorname{diag}(s^2))`, for ``scale`` ``(..., P)`` and ``factor``
    ``(..., P, rank)``."""

    def __init__(self, scale: Tensor, factor: Tensor | None = None) -> None:
        self.scale, self.factor, self.batch_shape = scale, factor, scale.shape[:-1]

    def expand(self, batch_shape: Any) -> "Gaussian":
        new = copy.copy(self)
        new.batch_shape = torch.Size(batch_shape)
        return new

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        lead = (*sample_shape, *self.batch_shape)
        values = self.scale * self.scale.new_empty(*lead, self.scale.shape[-1]).normal_()
        if self.factor is None:
            return values
        weights = self.scale.new_empty(*lead, self.factor.shape[-1]).normal_()
        return values + torch.einsum("...pr,...r->...p", self.factor, weights)

    def log_prob(self, residual: Tensor, seen: Tensor) -> Tensor:
        """The marginal density of the ``seen`` points. ``residual`` is zero at the others."""
        scale = self.scale.where(seen, UNIT_DENSITY)
        if self.factor is None:
            return -((residual / scale) ** 2 / 2 + (scale / UNIT_DENSITY).log()).sum(-1)
        # The covariance is too ill-conditioned for float32.
        factor, variance = (self.factor * seen[..., None]).double(), scale.double() ** 2
        law = LowRankMultivariateNormal(0 * variance, factor, variance, validate_args=False)
        return law.log_prob(residual.double())
