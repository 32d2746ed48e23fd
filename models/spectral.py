"""A reference solver for periodic problems: Fourier modes, and exponential Runge-Kutta steps."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

type Modes = Callable[[np.ndarray], np.ndarray]


def evolved(
    points: Tensor, start: np.ndarray, rates: np.ndarray, rest: Modes, step: float
) -> Tensor:
    """Solve v' = rates v + rest(v) for the ``rfft`` v of u, by Cox and Matthews' ETDRK4.

    ``points`` holds x as a share of the period, and t. Each distinct t is stepped to exactly.
    """
    x, t = points.cpu().numpy().T
    values, modes, now = np.empty(len(t)), start, 0.0
    orders, circle = np.arange(len(start)), np.exp(2j * np.pi * (np.arange(16) + 0.5) / 16)
    for time in np.unique(t):
        count = max(1, int(np.ceil((time - now) / step)))
        h = (time - now) / count
        z = h * rates[:, None] + circle  # a mean around each rate avoids cancellation near zero
        half, grown = np.exp(h * rates / 2), np.exp(z)
        q = h * ((np.exp(z / 2) - 1) / z).mean(1)
        first = h * ((-4 - z + grown * (4 - 3 * z + z**2)) / z**3).mean(1)
        middle = 2 * h * ((2 + z + grown * (z - 2)) / z**3).mean(1)
        last = h * ((-4 - 3 * z - z**2 + grown * (4 - z)) / z**3).mean(1)
        for _ in range(count):
            at_a = rest(a := half * modes + q * (at_start := rest(modes)))
            at_b = rest(half * modes + q * at_a)
            at_c = rest(half * a + q * (2 * at_b - at_start))
            modes = half**2 * modes + first * at_start + middle * (at_a + at_b) + last * at_c
        waves = np.exp(2j * np.pi * x[t == time, None] * orders)
        values[t == time] = ((waves @ modes).real - modes[0].real / 2) / orders[-1]
        now = time
    return torch.tensor(values).to(points)
