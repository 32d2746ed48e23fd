"""Advection in a wind that blows either way: v(x) = u(x - c). The output has two humps.

The distance c is -0.4 with probability 0.35 and otherwise 0.4, plus normal noise of size 0.05.
"""

import torch
from torch import Tensor

from .periodic import WAVENUMBERS, multiply


def operator(u: Tensor) -> Tensor:
    """Apply a fresh draw of the operator to each function in ``(..., 128)``."""
    shape = (*u.shape[:-1], 1)
    distance = torch.where(torch.rand(shape) < 0.35, -0.4, 0.4) + 0.05 * torch.randn(shape)
    return multiply(u, torch.exp(-1j * WAVENUMBERS * distance))
