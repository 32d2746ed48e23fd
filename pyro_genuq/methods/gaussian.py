"""Gaussian noise whose density can leave points out."""

import copy
import math
from typing import Any

import torch
from torch import Tensor
from torch.linalg import cholesky_ex, solve_triangular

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
        # Woodbury's identity, which float32 is too coarse for. torch's own low-rank normal checks
        # its factorisation on the host, and so makes a GPU wait.
        scale = scale.double()
        factor, white = self.factor * (seen / scale)[..., None], residual / scale
        root = unit_root(factor.mT @ factor)
        along = solve_triangular(root, factor.mT @ white[..., None], upper=False)[..., 0]
        volume = (scale / UNIT_DENSITY).log().sum(-1) + root.diagonal(0, -2, -1).log().sum(-1)
        return (along.square().sum(-1) - white.square().sum(-1)) / 2 - volume


def unit_root(gram: Tensor) -> Tensor:
    """The Cholesky factor of the identity plus a Gram matrix, which always has one."""
    return cholesky_ex(gram + torch.eye(gram.shape[-1], dtype=gram.dtype, device=gram.device))[0]
