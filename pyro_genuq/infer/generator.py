"""The hyper-network: a map from standard normal noise to parameter values."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..resizable import Resizable

LATENT_SIZE = 16
WIDTHS = (64, 64)


class Generator(Resizable):
    r""":math:`z \mapsto \text{loc} + \text{scale} \cdot (b + g(z) - g(0))`, with a GELU network g.

    It holds no numbers until :meth:`build` or a state dict gives it its output size.
    """

    loc: Tensor
    scale: Tensor

    def __init__(self, latent_size: int, widths: Sequence[int], learn_loc: bool = True) -> None:
        super().__init__()
        if latent_size < 1 or not widths or min(widths) < 1:
            raise ValueError(
                f"latent_size ({latent_size}) must be at least 1, and widths ({tuple(widths)}) "
                "must hold at least one positive number."
            )
        self.sizes = (latent_size, *widths)
        for i in range(len(widths)):
            self.register_parameter(f"weight_{i}", nn.Parameter(torch.empty(0)))
            self.register_parameter(f"bias_{i}", nn.Parameter(torch.empty(0)))
        self.output = nn.Parameter(torch.empty(0))
        self.shift = nn.Parameter(torch.empty(0)) if learn_loc else None
        self.register_buffer("loc", torch.empty(0))
        self.register_buffer("scale", torch.empty(0))

    def build(self, loc: Tensor, scale: Tensor, spread: float = 0.06) -> None:
        """Start as a cloud of size ``spread * scale`` around ``loc``, with an entry per output."""
        for i, (inputs, width) in enumerate(zip(self.sizes, self.sizes[1:], strict=False)):
            weight = loc.new_empty(width, inputs).normal_()
            if i == 0:
                # Later noise dimensions start weaker, so a law that needs few is not blurred by
                # the rest, and one that needs many can still grow them.
                weight /= torch.arange(1, inputs + 1, device=loc.device)
            weight *= 1.4 / (weight.square().mean() * inputs).sqrt()
            bias = loc.new_empty(width).uniform_(-0.5, 0.5)
            self.fill(**{f"weight_{i}": weight, f"bias_{i}": bias})
        output = loc.new_empty(len(loc), self.sizes[-1]).normal_(std=spread * self.sizes[-1] ** 0.5)
        self.fill(output=output, loc=loc, scale=scale)
        if self.shift is not None:
            self.fill(shift=torch.zeros_like(loc))

    def forward(self, noise: Tensor) -> Tensor:
        """Map ``(..., latent_size)`` to ``(..., outputs)``."""
        hidden = functional.pad(noise.reshape(-1, self.sizes[0]), (0, 0, 1, 0))  # row 0 is z = 0
        for i in range(len(self.sizes) - 1):
            weight, bias = getattr(self, f"weight_{i}"), getattr(self, f"bias_{i}")
            hidden = functional.gelu(functional.linear(hidden, weight, bias))
        loc = self.loc if self.shift is None else self.loc + self.scale * self.shift
        # An optimiser moves every weight at once, so an undivided sum would jump with the width.
        output = self.output * (self.scale[:, None] / self.sizes[-1])
        values = functional.linear(hidden[1:] - hidden[:1], output, loc)
        return values.reshape(*noise.shape[:-1], len(loc))
