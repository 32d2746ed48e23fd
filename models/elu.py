"""The GenUQ paper's ELU operator: v = d/dx (ELU(u + a) - a), with a ~ U[0, 1]."""

import torch
from torch import Tensor

from .periodic import WAVENUMBERS, multiply


def operator(u: Tensor) -> Tensor:
    """Apply a fresh draw of the operator to each function in ``(..., 128)``."""
    shift = torch.rand(*u.shape[:-1], 1)
    return torch.exp((u + shift).clamp_max(0)) * multiply(u, 1j * WAVENUMBERS)
