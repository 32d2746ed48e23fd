"""The heat equation from the start u², with a skewed random diffusivity: v = exp(k d²/dx²) u².

log k is normal, with mean log 0.05 and standard deviation 1.2.
"""

import torch
from torch import Tensor

from .periodic import WAVENUMBERS, multiply


def operator(u: Tensor) -> Tensor:
    """Apply a fresh draw of the operator to each function in ``(..., 128)``."""
    diffusivity = 0.05 * torch.exp(1.2 * torch.randn(*u.shape[:-1], 1))
    return multiply(u**2, torch.exp(-diffusivity * WAVENUMBERS**2))
