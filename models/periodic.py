"""Smooth random functions on 128 points of [0, 2π), and Fourier multipliers on them."""

import torch
from torch import Tensor

POINTS = 128
GRID = torch.arange(POINTS) * (2 * torch.pi / POINTS)
WAVENUMBERS = torch.arange(POINTS // 2 + 1.0)


def multiply(u: Tensor, symbol: Tensor) -> Tensor:
    """Apply a Fourier multiplier, given at ``WAVENUMBERS``, along the last axis."""
    return torch.fft.irfft(torch.fft.rfft(u) * symbol, POINTS)


def inputs(count: int) -> Tensor:
    """Draws of the Gaussian process with covariance exp(4 (cos(x - x') - 1))."""
    # In float32, rounding would put a floor of noise under the high modes.
    lags = torch.arange(POINTS, dtype=torch.float64) * (2 * torch.pi / POINTS)
    spectrum = torch.fft.rfft(torch.exp(4 * (torch.cos(lags) - 1))).real.clamp_min(0)
    return multiply(torch.randn(count, POINTS, dtype=torch.float64), spectrum.sqrt()).float()
