"""A network that takes noise beside its input."""

from functools import partial
from typing import Any, Literal

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

from ..infer import EnergyScore
from ..infer.batch_norm import noiseless_statistics
from ..infer.taps import Rows, Tap, find_taps, plate_shape
from .base import Method, data_plate


class NoiseInput(Method):
    r""":math:`y = f_\theta(x, z)` with normal noise :math:`z`, trained by the energy score.

    Appending :math:`z` to the input of a linear layer adds a term :math:`Vz` to its output. That is
    done here to the network's first linear or convolutional layers, with a learned :math:`V`, so
    the network needs no extra channels.

    Args:
        net: Any module with such layers.
        noise: ``"vector"`` draws one :math:`z` for each example, which keeps draws smooth.
            ``"point"`` draws one at each point of a field, as the GenUQ paper does.
        noise_size: The dimension of :math:`z`.
        num_particles: Draws per example in a training step. Each costs a pass through the network.
        beta: The energy score's exponent, in (0, 2).

    Example:
        >>> import pyro_genuq as gq
        >>> NoiseInput(gq.nets.MORPhysics(), noise="point").sample(torch.randn(5, 16), 10).shape
        torch.Size([10, 5, 16])
    """

    validation_tie = 0.02  # a score from so few particles is noisy

    def __init__(
        self,
        net: nn.Module,
        *,
        noise: Literal["vector", "point"] = "vector",
        noise_size: int = 16,
        num_particles: int = 4,
        beta: float = 1.0,
    ) -> None:
        super().__init__(net)
        if noise not in ("vector", "point") or noise_size < 1:
            raise ValueError(
                f"noise must be 'vector' or 'point' and noise_size at least 1, but they are "
                f"{noise!r} and {noise_size}."
            )
        self.noise, self.noise_size = noise, noise_size
        self.noise_weights = nn.Parameter(self._like())
        self.loss = EnergyScore(
            num_particles, beta=beta, vectorize_particles=True, max_plate_nesting=1
        )

    def model(self, x: Tensor, y: Tensor | None = None) -> Tensor:
        """The Pyro model: latent sites ``"noise.<layer>"`` and the observed site ``"y"``."""
        with (
            self.running(x, y, self) as inputs,
            noiseless_statistics(self.net, inputs),
            data_plate(len(x)),
        ):
            drawn: dict[str, Tensor] = {}
            matrices = (self.spread * self.noise_weights).split([tap.width for tap in self._taps])
            rows = Rows(plate_shape())
            hooks = (
                tap.layer.register_forward_hook(partial(self._inject, tap, rows, matrix, drawn))
                for tap, matrix in zip(self._taps, matrices, strict=True)
            )
            outputs, event_dim = rows.run(self.net, inputs, hooks, self.rows_at_once(inputs))
            return self.observe(outputs, y, event_dim)

    def prepare(self, inputs: Tensor) -> None:
        taps = find_taps(self.net, inputs)
        self._taps = [tap for tap in taps if not tap.hidden] or taps[:1]
        if not self.noise_weights.numel():
            matrix = self._like().new_empty(sum(tap.width for tap in self._taps), self.noise_size)
            # Later dimensions start weaker, so a law that needs few is not blurred by the rest.
            grades = torch.arange(1, self.noise_size + 1, device=self.device)
            self.fill(noise_weights=matrix.normal_() / grades)

    def settings(self) -> dict[str, Any]:
        return {
            "noise": self.noise,
            "noise_size": self.noise_size,
            "num_particles": self.loss.num_particles,
            "beta": self.loss.beta,
        }

    def _inject(
        self, tap: Tap, rows: Rows, matrix: Tensor, drawn: dict[str, Tensor], *call: Any
    ) -> Tensor:
        def noisy(values: Tensor) -> Tensor:
            if tap.name not in drawn:  # a layer may be called more than once
                zero = values.new_zeros(
                    values.shape[-2] if self.noise == "point" else 1, self.noise_size
                )
                law = dist.Normal(zero, zero + 1, validate_args=False).to_event(2)
                drawn[tap.name] = pyro.sample(f"noise.{tap.name}", law)
            return values + rows.of(drawn[tap.name], 2) @ matrix.T

        return tap.changed(call[2], rows, noisy)
