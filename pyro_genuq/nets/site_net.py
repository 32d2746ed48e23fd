"""One small network for every site of a field."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..arrays import check_whole
from ..resizable import Resizable
from .grids import with_channels

_SUMMARY = 4  # numbers from each site that the context reads


class SiteNet(Resizable):
    """A map from each site's input channels to its outputs, shared by all sites.

    The sites may be stations, lead times or the points of a grid, in any fixed order. Each has a
    learned offset and a learned code, which start at zero, so a site with few data falls back on
    the shared map. One with no data takes the means of the others. It suits correcting forecasts
    from little data.

    A channel's level is its mean over the sites. A missing input (NaN) is left out of the level,
    and then takes it.

    Args:
        sites: The shape of the sites.
        in_channels: Input channels.
        out_channels: Output channels.
        width: The hidden width. With 0, the map is linear.
        context: Whether each site also sees a summary of the whole input.
        corrects: Whether the input channels are estimates of the output, in its units, such as
            the members of a forecast. The network then adds to their mean a correction that reads
            only departures from the levels. A drift in level, as from season to season, passes
            straight through, where few examples would give it a wrong slope.

    Example:
        >>> SiteNet((969,), 8)(torch.zeros(5, 8, 969)).shape
        torch.Size([5, 1, 969])
    """

    takes_missing = True
    shares: Tensor
    known: Tensor  # (out_channels, sites): which outputs have data; empty if all do

    def __init__(
        self,
        sites: Sequence[int],
        in_channels: int = 1,
        out_channels: int = 1,
        *,
        width: int = 32,
        context: bool = True,
        corrects: bool = False,
    ) -> None:
        super().__init__()
        self.sites, self.grid_dims = tuple(map(int, sites)), len(sites)
        self.in_channels, self.out_channels = in_channels, out_channels
        self.width, self.context = width, context and width > 0
        check_whole(width, "width", least=0)
        count = math.prod(self.sites)
        self.corrects = corrects
        self.register_buffer("shares", torch.full((in_channels, 1), corrects / in_channels))
        self.register_buffer("known", torch.empty(0, dtype=torch.bool))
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
        values = fields.flatten(2).mT
        seen = ~values.isnan()
        level = values.where(seen, 0).sum(1, keepdim=True) / seen.sum(1, keepdim=True).clamp_min(1)
        values = values.where(seen, level)
        features = values - level if self.corrects else values
        if self.width:
            codes = _lent(self.codes.T, self.known.any(0)).T if len(self.known) else self.codes
            hidden = functional.gelu(self.first(features) + codes)
            later = self.second(hidden)
            if self.context:
                later = later + self.mix(self.summary(hidden).flatten(1))[:, None]
            features = torch.cat([features, functional.gelu(later)], 2)
        v = self.head(features) + values @ self.shares if self.corrects else self.head(features)
        v = v.mT.reshape(len(u), self.out_channels, *self.sites)
        offsets = self.offsets.reshape(self.out_channels, -1)
        offsets = _lent(offsets, self.known) if len(self.known) else offsets
        v = v + offsets.reshape(self.out_channels, *self.sites)
        return v.squeeze(1) if u.ndim < fields.ndim else v

    def take_units(self, inputs: Tensor, outputs: Tensor) -> None:
        """Keep the channels' mean in the outputs' units, given both scales. Methods call it."""
        if self.corrects and outputs.mean() > 0:
            self.shares.copy_(inputs.reshape(-1, 1) / outputs.mean() / self.in_channels)

    def take_seen(self, seen: Tensor) -> None:
        """Note which outputs have training data, given with channels first. Methods call it."""
        known = seen.reshape(self.out_channels, -1).to(self.known.device)
        self.fill(known=known.new_empty(0) if known.all() else known.contiguous())

    def settings(self) -> dict[str, Any]:
        """The constructor's arguments, for model files."""
        names = ("sites", "in_channels", "out_channels", "width", "context", "corrects")
        return {name: getattr(self, name) for name in names}


def _lent(values: Tensor, known: Tensor) -> Tensor:
    """``(..., sites)`` with the known sites' mean at the others.

    Zero would not do there, since training leaves part of what all sites share in their own values.
    """
    total = values.where(known, 0).sum(-1, keepdim=True)
    return values.where(known, total / known.sum(-1, keepdim=True).clamp_min(1))
