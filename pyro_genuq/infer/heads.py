"""Getting further outputs from any network, by running its body once under several heads."""

from collections.abc import Callable

import torch
from pyro.ops.provenance import detach_provenance, get_provenance, track_provenance
from torch import Tensor, nn, vmap

from .offsets import call_with_offsets, find_slots, offset_weights, slot_parts
from .probing import take
from .routes import attempt, looped


class HeadRunner:
    """Computes ``net(x)`` under sets of weights that the whole batch shares.

    Args:
        net: The network.
        heads: The positions of the head weights.
        body: The positions of the weights that change from draw to draw, if any do.
    """

    def __init__(self, net: nn.Module, heads: Tensor, body: Tensor | None = None) -> None:
        self.net, self.heads = net, find_slots(net, heads)
        self.body = [] if body is None else find_slots(net, body)
        self._vectorizes: dict[tuple[bool, ...], bool] = {}

    def __call__(self, x: Tensor, heads: Tensor, body: Tensor) -> Tensor:
        """Map offsets ``(draws, heads, _)`` and ``(draws, _)`` to ``(draws, heads, *output)``."""
        if len(x) == 1:  # a batch of one breaks BatchNorm and squeeze()
            return self(torch.cat([x, x]), heads, body)[:, :, :1]
        sources = get_provenance(heads) | get_provenance(body)  # as in OffsetRunner
        heads, body = detach_provenance(heads), detach_provenance(body)
        mode = (len(body) > 1, torch.is_grad_enabled(), *(m.training for m in self.net.modules()))
        if mode not in self._vectorizes:
            self._vectorizes[mode] = self._can_vectorize(take(x, 2), heads[:2], body[:2])
        return track_provenance(self._run(x, heads, body, self._vectorizes[mode]), sources)

    def _can_vectorize(self, x: Tensor, heads: Tensor, body: Tensor) -> bool:
        with attempt(self.net, x.device):
            try:
                self._run(x, heads, body, vectorized=True)
            except Exception:  # whatever vmap cannot do, it fails at in its own way
                return False
        return True

    def _run(self, x: Tensor, heads: Tensor, body: Tensor, vectorized: bool) -> Tensor:
        def mapped(function: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
            if vectorized and len(values) > 1:
                return vmap(function, randomness="same")(values)
            return looped(self.net, function, values)

        def draw(offsets: Tensor) -> Tensor:
            own_body, own_heads = offsets.split([body.shape[1], heads[0].numel()])
            bases = offset_weights(self.net, slot_parts(self.body, own_body), {})

            def head(own: Tensor) -> Tensor:
                return call_with_offsets(self.net, self.heads, own, x.clone(), vectorized, bases)

            return mapped(head, own_heads.reshape(heads.shape[1:]))

        return mapped(draw, torch.cat([body, heads.flatten(1)], 1))
