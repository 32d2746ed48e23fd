"""One small network for every site of a field."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..arrays import check_whole
from .grids import with_channels

_SUMMARY = 4  # numbers from each site that the context reads


class SiteNet(nn.Module):
    """A map from each site's input channels to its outputs, shared by all sites.

    The sites may be stations, lead times or the points of a grid, in any fixed order. Each has a
    learned offset and a learned code, which start at zero, so a site with few data falls back on
    the shared map. It suits correcting forecasts from little data.

    Args:
        sites: The shape of the sites.
        in_channels: Input channels.
        out_channels: Output channels.
        width: The hidden width. With 0, the map is linear.
        context: Whether each site also sees a summary of the whole input.

    Example:
        >>> SiteNet((969,), 8)(torch.zeros(5, 8, 969)).shape
        torch.Size([5, 1, 969])
    """

    def __init__(
        self,
        sites: Sequence[int],
        in_channels: int = 1,
        out_channels: int = 1,
        *,
        width: int = 32,
        context: bool = True,
    ) -> None:
        super().__init__()
        self.sites, self.grid_dims = tuple(map(int, sites)), len(sites)
        self.in_channels, self.out_channels = in_channels, out_channels
        self.width, self.context = width, context and width > 0
        check_whole(width, "width", least=0)
        count = math.prod(self.sites)
        self.offsets = nn.Parameter(torch.zeros(count * out_channels))
        if width:
            self.codes = nn.Parameter(torch.zeros(count, width))
            self.first, self.second = nn.Linear(in_channels, width), nn.Linear(width, width)
            nn.init.kaiming_normal_(self.first.weight, nonlinearity="linear")
            nn.init.kaiming_normal_(self.second.weight, nonlinearity="relu")
        if self.context:
            self.summary = nn.Linear(width, _SUMMARY, bias=False)
            self.mix = nn.Linear(_SUMMARY * count, width, bias=False)
            self.mix.weight.data *= 0.2
        self.head = nn.Linear(in_channels + width, out_channels)
        nn.init.zeros_(self.head.weight)
        self.genuq_weights = ["head", "offsets"]

    def forward(self, u: Tensor) -> Tensor:
        """Map ``(examples, in_channels, *sites)`` to ``(examples, out_channels, *sites)``.

        With one input channel, that axis may be left out. A single output channel's then is too.
        """
        fields = with_channels(u, self)
        if fields.shape[2:] != self.sites:
            raise ValueError(
                f"This SiteNet has sites of shape {self.sites}, not {tuple(fields.shape[2:])}. "
                "Give the sites that it was built for, with NaN where one has no data."
            )
        features = fields.flatten(2).mT
        if self.width:
            hidden = functional.gelu(self.first(features) + self.codes)
            later = self.second(hidden)
            if self.context:
                later = later + self.mix(self.summary(hidden).flatten(1))[:, None]
            features = torch.cat([features, functional.gelu(later)], 2)
        v = self.head(features).mT.reshape(len(u), self.out_channels, *self.sites)
        v = v + self.offsets.reshape(self.out_channels, *self.sites)
        return v.squeeze(1) if u.ndim < fields.ndim else v

    def settings(self) -> dict[str, Any]:
        """The constructor's arguments, for model files."""
        names = ("sites", "in_channels", "out_channels", "width", "context")
        return {name: getattr(self, name) for name in names}
