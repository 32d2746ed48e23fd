"""Modal operator regression for physics."""

from typing import Any

import torch
from torch import Tensor, nn

from .grids import with_channels
from .mlp import perceptron

_WAVENUMBER_UNIT = 8.0  # brings the modes that usually carry the signal to order one


class MORPhysics(nn.Module):
    r"""A pointwise nonlinearity followed by a Fourier multiplier, on a periodic grid.

    .. math:: f(u) = \mathcal F^{-1}\, g(\kappa)\, \mathcal F\, h(u)

    :math:`h`, :math:`\operatorname{Re} g` and :math:`\operatorname{Im} g` are perceptrons (Patel
    and Desjardins, 2018). :math:`\kappa` counts periods across the domain, so one network serves
    every resolution. The defaults are the GenUQ paper's.

    Args:
        dims: The grid's dimension.
        in_channels: Input channels.
        out_channels: Output channels.
        terms: How many pairs of :math:`h` and :math:`g` are summed in each output channel. By
            default, the larger channel count.
        width: The perceptrons' width.
        depth: Their number of hidden layers.

    Example:
        >>> net = MORPhysics()
        >>> sum(p.numel() for p in net.parameters())
        16131
        >>> MORPhysics(dims=2, in_channels=3)(torch.zeros(4, 3, 9, 16)).shape
        torch.Size([4, 1, 9, 16])
    """

    broadcasts = True

    def __init__(
        self,
        dims: int = 1,
        in_channels: int = 1,
        out_channels: int = 1,
        *,
        terms: int | None = None,
        width: int = 32,
        depth: int = 6,
    ) -> None:
        super().__init__()
        if dims < 1 or depth < 1:
            raise ValueError(f"dims ({dims}) and depth ({depth}) must be at least 1.")
        self.grid_dims, self.in_channels, self.out_channels = dims, in_channels, out_channels
        self.terms = max(in_channels, out_channels) if terms is None else terms
        self.width, self.depth = width, depth
        hidden = [width] * depth
        self.h = perceptron([in_channels, *hidden, self.terms])
        self.g_real = perceptron([dims, *hidden, out_channels * self.terms])
        self.g_imag = perceptron([dims, *hidden, out_channels * self.terms])
        self.genuq_weights = [f"{name}.{2 * depth}" for name in ("h", "g_real", "g_imag")]

    def forward(self, u: Tensor) -> Tensor:
        """Map ``(examples, in_channels, *grid)`` to ``(examples, out_channels, *grid)``.

        With one input channel, that axis may be left out. A single output channel's then is too.
        """
        fields = with_channels(u, self)
        grid, axes = u.shape[-self.grid_dims :], tuple(range(-self.grid_dims, 0))
        channel = -self.grid_dims - 1  # from the end, since draws may come before the examples
        # Autocast lowers the perceptrons to a precision that has no complex numbers.
        pointwise = self.h(fields.movedim(1, -1)).to(u.dtype)
        spectrum = torch.fft.rfftn(pointwise.movedim(-1, channel), dim=axes)
        wavenumbers = _wavenumbers(grid, u) / _WAVENUMBER_UNIT
        parts = (part(wavenumbers).to(u.dtype) for part in (self.g_real, self.g_imag))
        g = torch.complex(*torch.broadcast_tensors(*parts)).movedim(-1, channel)
        if self.terms > 1:
            g = g.unflatten(channel, (self.out_channels, self.terms))
            mixed = (g * spectrum.unsqueeze(channel - 1)).sum(channel)
        else:
            mixed = g * spectrum
        v = torch.fft.irfftn(mixed, grid, axes)
        return v.squeeze(channel) if u.ndim < fields.ndim else v

    def settings(self) -> dict[str, Any]:
        """The constructor's arguments, for model files."""
        names = ("in_channels", "out_channels", "terms", "width", "depth")
        return {"dims": self.grid_dims} | {name: getattr(self, name) for name in names}


def _wavenumbers(grid: torch.Size, like: Tensor) -> Tensor:
    """``(*modes, dims)``, in the layout of ``rfftn``."""
    kinds = [torch.fft.fftfreq] * (len(grid) - 1) + [torch.fft.rfftfreq]
    lines = [
        kind(size, 1 / size, dtype=like.dtype, device=like.device)
        for kind, size in zip(kinds, grid, strict=True)
    ]
    return torch.stack(torch.meshgrid(*lines, indexing="ij"), -1)
