"""Convolutional networks between fields on one regular grid."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..arrays import check_whole
from .grids import with_channels

type Bounds = tuple[float | None, float | None]
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_POOLS = (functional.avg_pool1d, functional.avg_pool2d, functional.avg_pool3d)
_WIDTHS = {"unet": (16, 32, 64), "paper": (4, 8, 16, 16, 8, 4)}


class ConvNet(nn.Module):
    """A convolutional network on a line, an image or a volume of any size.

    Args:
        dims: The grid's dimension: 1, 2 or 3.
        in_channels: Input channels.
        out_channels: Output channels.
        architecture: ``"unet"`` halves the grid from one width to the next, and its coarsest level
            sees the whole field. ``"paper"`` is the GenUQ paper's seven blocks of convolution,
            BatchNorm and GELU, in which a point sees 7 points to each side. Its last GELU,
            which puts a floor under the output, gives way to ``bounds``.
        widths: The hidden channels, by default ``(16, 32, 64)`` or the paper's.
        bounds: The least and greatest output, with ``None`` for an open end. A sigmoid or a
            softplus keeps every draw within them.
        periodic: Whether the grid wraps around.

    Example:
        >>> damage = ConvNet(3, bounds=(0, 1))(torch.randn(2, 5, 6, 20))
        >>> damage.shape, bool(0 <= damage.min() <= damage.max() <= 1)
        (torch.Size([2, 5, 6, 20]), True)
    """

    level: Tensor
    handed_over: Tensor

    def __init__(
        self,
        dims: int,
        in_channels: int = 1,
        out_channels: int = 1,
        *,
        architecture: Literal["unet", "paper"] = "unet",
        widths: Sequence[int] | None = None,
        bounds: Bounds | None = None,
        periodic: bool = False,
    ) -> None:
        super().__init__()
        if dims not in (1, 2, 3) or architecture not in _WIDTHS:
            raise ValueError(
                f"dims must be 1, 2 or 3 and architecture one of {list(_WIDTHS)}, but they are "
                f"{dims!r} and {architecture!r}."
            )
        self.grid_dims, self.in_channels, self.out_channels = dims, in_channels, out_channels
        self.architecture, self.periodic = architecture, periodic
        self.widths = tuple(widths or _WIDTHS[architecture])
        for size in (in_channels, out_channels, *self.widths):
            check_whole(size, "Each number of channels")
        self.bounds = _checked(bounds)
        self.register_buffer("level", torch.zeros(out_channels, *[1] * dims))
        self.register_buffer("handed_over", torch.tensor(False))
        if architecture == "unet":
            self.body: nn.Module = _UNet(dims, in_channels, self.widths, periodic)
            self.head: nn.Module = _Pointwise(self.widths[0], out_channels)
            self.genuq_weights = ["head"]
        else:
            blocks = [
                nn.Sequential(_convolution(dims, a, b, periodic), _NORMS[dims - 1](b), nn.GELU())
                for a, b in pairwise((in_channels, *self.widths, out_channels))
            ]
            self.body = nn.Sequential(*blocks[:-1])
            self.head = blocks[-1] if self.bounds is None else blocks[-1][:-1]
            self.genuq_weights = ["head.0"]

    def forward(self, u: Tensor) -> Tensor:
        """Map ``(examples, in_channels, *grid)`` to ``(examples, out_channels, *grid)``.

        With one input channel, that axis may be left out. A single output channel's then is too.
        """
        fields = with_channels(u, self)
        v = self._bounded(self.head(self.body(fields)))
        return v.squeeze(1) if u.ndim < fields.ndim else v

    def check_targets(self, least: Tensor, most: Tensor, std: Tensor) -> None:
        """Refuse targets, given by each point's range, that lie clearly beyond the bounds."""
        low, high = self.bounds or (-math.inf, math.inf)
        slack = 0.01 * std
        if (least < low - slack).any() or (most > high + slack).any():
            raise ValueError(
                f"The targets run from {least.min():.4g} to {most.max():.4g}, beyond the network's "
                f"bounds ({low}, {high}). Widen the bounds, or clip the targets."
            )

    def hand_over_bounds(self, mean: Tensor, std: Tensor) -> tuple[Tensor, Tensor]:
        """Go over to bounds at 0 and 1, and return the ``loc`` and ``scale`` that undo the change.

        A method calls it with its targets' statistics. The output is also centred on their mean:
        from mid-range, sparse targets drive a sigmoid so far into its flat end that it stays there.
        """
        low, high = self.bounds or (-math.inf, math.inf)
        loc = torch.full_like(mean, low if low > -math.inf else high)
        gap = (mean - loc).abs()
        if high - low < math.inf:
            scale, level = torch.full_like(std, high - low), (gap / (high - low)).logit(1e-3)
        else:
            scale = std.hypot(gap)
            level = (gap / scale).nan_to_num(1).clamp_min(1e-3).expm1().log()
        if not self.handed_over:
            self.level.copy_(level.reshape(self.level.shape))
            self.handed_over.fill_(True)
        return loc, scale

    def settings(self) -> dict[str, Any]:
        """The constructor's arguments, for model files."""
        names = ("in_channels", "out_channels", "architecture", "widths", "periodic")
        ends = self.bounds and [end if math.isfinite(end) else None for end in self.bounds]
        return {"dims": self.grid_dims, "bounds": ends} | {n: getattr(self, n) for n in names}

    def _bounded(self, v: Tensor) -> Tensor:
        if self.bounds is None:
            return v
        low, high = self.bounds
        start = low if low > -math.inf else high
        if high - low < math.inf:
            unit, span = (v + self.level).sigmoid(), high - low
        else:
            unit, span = functional.softplus(v + self.level) * (1 if start == low else -1), 1.0
        kept = (~self.handed_over).to(v.dtype)
        return unit * (kept * span + (1 - kept)) + kept * start


class _UNet(nn.Module):
    def __init__(self, dims: int, channels: int, widths: Sequence[int], periodic: bool) -> None:
        super().__init__()

        def block(*sizes: int) -> nn.Sequential:
            layers = ((_convolution(dims, a, b, periodic), nn.GELU()) for a, b in pairwise(sizes))
            return nn.Sequential(*(layer for pair in layers for layer in pair))

        self.pool = _POOLS[dims - 1]
        # The finest level has by far the most points, so it gets one convolution each way.
        self.first = block(channels, widths[0])
        self.down = nn.ModuleList(block(a, b, b) for a, b in pairwise(widths))
        self.context = nn.Linear(2 * widths[-1], widths[-1])
        self.narrow = nn.ModuleList(_Pointwise(b, a) for a, b in pairwise(widths))
        self.up = nn.ModuleList(block(a, a) for a in widths[:-1])

    def forward(self, u: Tensor) -> Tensor:
        levels = [self.first(u)]
        for block in self.down:
            kernel = [min(2, size) for size in levels[-1].shape[2:]]
            levels.append(block(self.pool(levels[-1], kernel, ceil_mode=True)))
        v = levels.pop()
        flat = v.flatten(2)
        summary = self.context(torch.cat([flat.mean(2), flat.amax(2)], 1))
        v = functional.gelu(flat + summary[..., None]).reshape(v.shape)
        for narrow, block, skip in reversed(list(zip(self.narrow, self.up, levels, strict=True))):
            v = block(skip + functional.interpolate(narrow(v), skip.shape[2:]))
        return v


class _Pointwise(nn.Module):
    """A 1 × 1 convolution as a linear layer, which is far faster with a matrix for each draw."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.linear = nn.Linear(inputs, outputs)

    def forward(self, u: Tensor) -> Tensor:
        return self.linear(u.movedim(1, -1)).movedim(-1, 1)


def _convolution(dims: int, inputs: int, outputs: int, periodic: bool) -> nn.Module:
    mode: Any = "circular" if periodic else "zeros"
    layer = _CONVOLUTIONS[dims - 1](inputs, outputs, 3, padding=1, padding_mode=mode)
    nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
    return layer


def _checked(bounds: Bounds | None) -> tuple[float, float] | None:
    low, high = bounds or (None, None)
    low, high = -math.inf if low is None else float(low), math.inf if high is None else float(high)
    if not low < high:
        raise ValueError(f"bounds must be (least, greatest), such as (0, 1), but is {bounds}.")
    return None if (low, high) == (-math.inf, math.inf) else (low, high)
