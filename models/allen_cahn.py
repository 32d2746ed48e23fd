"""Allen-Cahn: u_t = 1e-4 u_xx + 5 (u - u^3), periodic on [-1, 1], from u = x^2 cos(pi x)."""

import numpy as np
import torch
from torch import Tensor

from pyro_genuq import pde

from .spectral import evolved


def problem() -> pde.Problem:
    """Two interfaces form, 0.006 wide, and the start has a kink where the ends meet."""
    return pde.Problem(
        pde.Box(x=(-1, 1), t=(0, 1)),
        equation=lambda s: s.u_t - 1e-4 * s.u_xx - 5 * (s.u - s.u**3),
        conditions=[
            pde.Condition(lambda s: s.u - s.x**2 * torch.cos(torch.pi * s.x), on="t_min"),
            pde.Periodic("x"),
        ],
    )


def truth(points: Tensor, size: int = 8192, step: float = 1e-3) -> Tensor:
    """A spectral solution on ``size`` nodes."""
    x = np.linspace(-1, 1, 64 * size, endpoint=False)  # finer, or the kink would alias
    start = np.fft.rfft(x**2 * np.cos(np.pi * x))[: size // 2 + 1] / 64
    rates = 5 - 1e-4 * (np.pi * np.arange(len(start))) ** 2
    shares = torch.stack([(points[:, 0] + 1) / 2, points[:, 1]], 1)
    later = evolved(shares, start, rates, lambda v: -5 * np.fft.rfft(np.fft.irfft(v) ** 3), step)
    return later.where(points[:, 1] > 0, points[:, 0] ** 2 * torch.cos(torch.pi * points[:, 0]))
