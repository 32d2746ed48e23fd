"""Dropout that stays on in prediction."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import pyro
import pyro.distributions as dist
from torch import Tensor, nn
from torch.nn.modules.dropout import _DropoutNd

from ..infer import EnergyScore
from ..infer.batch_norm import noiseless_statistics
from ..infer.probing import layer_calls
from ..infer.taps import Rows, Tap, find_taps, plate_shape
from .base import Method, data_plate

_RATE = 0.1  # where learning starts
_TEMPERATURE = 0.2


class Dropout(Method):
    r""":math:`y = f_\theta(x; m)` with random masks :math:`m`, trained by the energy score.

    A mask drops whole features on their way into each hidden linear or convolutional layer. All
    points of an example share it, so a smooth network gives smooth draws. Layers that the examples
    do not pass through, such as a DeepONet's trunk, are left alone.

    Args:
        net: Any module with such layers, or with ``nn.Dropout`` layers of its own.
        rate: The chance of dropping a feature. By default the network's own dropout layers serve
            in place of these masks, and if it has none each layer's rate is learned.
        num_particles: Draws per example in a training step. Each costs a pass through the network.
        beta: The energy score's exponent, in (0, 2).

    Example:
        >>> import torch, pyro_genuq as gq
        >>> Dropout(gq.nets.MLP(3, 2)).sample(torch.randn(5, 3), 100).shape
        torch.Size([100, 5, 2])
    """

    validation_tie = 0.02  # a score from so few particles is noisy

    def __init__(
        self,
        net: nn.Module,
        *,
        rate: float | None = None,
        num_particles: int = 4,
        beta: float = 1.0,
    ) -> None:
        super().__init__(net)
        if rate is not None and not 0 < rate < 1:
            raise ValueError(f"rate is a probability between 0 and 1, such as 0.1, not {rate}.")
        self.rate = rate
        self.logits = nn.Parameter(self._like())  # of keeping a feature, for each layer
        self.loss = EnergyScore(
            num_particles, beta=beta, vectorize_particles=True, max_plate_nesting=1
        )

    def model(self, x: Tensor, y: Tensor | None = None) -> Tensor:
        """The Pyro model: a latent site ``"mask.<layer>"`` for each mask, and observed ``"y"``."""
        with self.running(x, y, self) as inputs, data_plate(len(x)), ExitStack() as stack:
            stack.enter_context(noiseless_statistics(self.net, inputs))
            for layer, active in self._own_layers.items():
                stack.callback(layer.train, layer.training)
                layer.train(active)
                # The hook also keeps a transformer layer in eval mode from a path that skips it.
                stack.enter_context(layer.register_forward_hook(self._widened))
            masks: dict[str, Tensor] = {}
            rows = Rows(plate_shape())
            hooks = (
                tap.layer.register_forward_pre_hook(partial(self._drop, tap, rows, logit, masks))
                for tap, logit in zip(self._taps, self.logits, strict=True)
            )
            outputs, event_dim = rows.run(self.net, inputs, hooks, self.rows_at_once(inputs))
            return self.observe(outputs, y, event_dim)

    def prepare(self, inputs: Tensor) -> None:
        # A mask on a layer that sees no examples would be the same for every draw.
        self._own_layers = {
            call.layer: self.rate is None and call.example_axis is not None and call.layer.p > 0
            for call in layer_calls(self.net, inputs)
            if isinstance(call.layer, _DropoutNd)
        }
        taps = [] if any(self._own_layers.values()) else find_taps(self.net, inputs)
        self._taps = [tap for tap in taps if tap.hidden] or taps
        if not len(self.logits):
            self.fill(
                logits=self._like().new_full((len(self._taps),), 1 - (self.rate or _RATE)).logit()
            )
        self.logits.requires_grad &= bool(self._taps) and self.rate is None

    def settings(self) -> dict[str, Any]:
        return {"rate": self.rate, "num_particles": self.loss.num_particles, "beta": self.loss.beta}

    def _widened(self, _: Any, args: Any, dropped: Tensor) -> Tensor:
        return dropped + (self.spread - 1) * (dropped - args[0])

    def _drop(
        self, tap: Tap, rows: Rows, logit: Tensor, masks: dict[str, Tensor], _: Any, args: Any
    ) -> Any:
        def dropped(values: Tensor) -> Tensor:
            if tap.name not in masks:  # a layer may be called more than once
                # The masks are exactly 0 or 1. Only their gradient is that of a relaxation.
                law = dist.RelaxedBernoulliStraightThrough(
                    logit.new_full((), _TEMPERATURE),
                    logits=logit.expand(values.shape[-1]),
                    validate_args=False,
                )
                masks[tap.name] = pyro.sample(f"mask.{tap.name}", law.to_event(1))
            kept = rows.of(masks[tap.name], 1)[:, None] / logit.sigmoid()
            return values * (1 + self.spread * (kept - 1))

        return tap.changed(args[0], rows, dropped), *args[1:]
