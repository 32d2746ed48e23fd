"""What the methods with a likelihood share: noise heads, and a density in the user's units."""

import math
from collections.abc import Iterator
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor, nn
from torch.nn import functional

from ..arrays import Array, as_examples, as_pairs, check_finite, check_whole, joined
from ..infer.bound_loss import LikelihoodLoss
from ..infer.heads import HeadRunner
from ..infer.offsets import flat_weights
from ..infer.probing import output_shape, widest_layer
from ..infer.selection import select_heads
from ..seeding import seeded
from .base import Method
from .normalization import Normalizer

# In normalised units. Where data have no noise the likelihood has no maximum, and a lower floor
# makes it so stiff there that the optimiser neglects the mean and the spread everywhere else.
_LEAST_SCALE = 0.01
_HEAD_GAIN = 0.1  # the mean must learn first, or the noise grows to explain what it misses
_LEVEL_GAIN = 4.0  # lets the overall noise level cross orders of magnitude within one fit


class LikelihoodMethod(Method):
    """A network for the mean, with further heads on its body that describe the noise.

    A further head is the change in the output when the network's last layers are given learned
    offsets. So it has the output's shape, at any resolution, and costs only those layers.
    """

    subsamples_points = False
    head_positions: Tensor

    def __init__(self, net: nn.Module) -> None:
        super().__init__(net)
        self.loss = LikelihoodLoss()
        self.heads, self.level = nn.Parameter(self._like()), nn.Parameter(self._like().new_zeros(1))
        self.register_buffer("head_positions", torch.empty(0, dtype=torch.int64))

    def build_heads(self, inputs: Tensor, count: int, body: Tensor | None = None) -> None:
        """Make ``count`` further heads, unless they exist. ``body`` is as for ``HeadRunner``."""
        if not len(self.head_positions):
            positions = select_heads(self.net, inputs).to(self.device)
            own = flat_weights(self.net).detach()[positions]
            size = own.square().mean().sqrt().clamp_min(0.01)
            heads = own.new_empty(count, len(own)).normal_() * (
                0.3 / _HEAD_GAIN * size / max(1, count) ** 0.5
            )
            self.fill(head_positions=positions, heads=heads)
        self._runner = HeadRunner(self.net, self.head_positions, body)

    def fields(
        self, inputs: Tensor, heads: Tensor, body: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The mean, ``(draws, examples, *points)``, and the heads, ``(draws, examples, P, heads)``.

        P counts the points that are not constant in the training data.
        """
        body = heads.new_empty(1, 0) if body is None else body
        outputs = self._runner(inputs, functional.pad(_HEAD_GAIN * heads, (0, 0, 1, 0)), body)
        mean = outputs[:, 0]
        self.outputs.check(mean.shape[2:])
        further = self.outputs.varying(outputs[:, 1:] - mean[:, None], mean.ndim - 2)
        return mean, further.movedim(1, -1)

    def noise_scale(self, head: Tensor, level: Tensor) -> Tensor:
        """A standard deviation for each point, from one head."""
        return functional.softplus(head + _LEVEL_GAIN * level) + _LEAST_SCALE

    def observe_noisy(self, mean: Tensor, noise: Any, y: Tensor | None) -> Tensor:
        """The site ``"y"``: ``mean`` plus a draw of ``noise``, a law of the points that vary."""
        y = self.checked_target(mean.shape[len(noise.batch_shape) - 1 :], y)
        if y is not None and pyro.infer.util.is_validation_enabled():
            check_finite(y, "y", missing=True)
        return pyro.sample("y", _InUnits(mean, noise, self.outputs, self.spread), obs=y)

    def footprint(self, inputs: Tensor) -> int:
        points = output_shape(self.net, inputs).numel()
        return widest_layer(self.net, inputs) + 2 * points * len(self.heads)

    def sample_posterior(
        self, x: Array, num_samples: int, *, seed: int | None = None
    ) -> dict[str, Tensor]:
        """Draws of the latent sites that all examples share, ``(num_samples, size)`` each."""
        return {}

    def log_likelihood(self, x: Array, y: Array, posterior: dict[str, Tensor]) -> Tensor:
        """``log p(y | x)`` in the user's units, ``(draws, examples)``, for each posterior draw.

        An empty posterior counts as one draw.
        """
        x, y = as_pairs(x, y)
        with self.sampling(None):
            return self._given(posterior, x, y)

    def log_score(
        self, x: Array, y: Array, num_samples: int = 256, *, seed: int | None = None
    ) -> Tensor:
        """The negative log predictive density of each example. Lower is better.

        Missing targets, and columns that were constant in training, are left out of the density.
        """
        check_whole(num_samples, "num_samples")
        self.prepared(as_examples(x, "x", missing=True)[:8])
        step = self.draws_at_once() or num_samples
        counts = [min(step, num_samples - done) for done in range(0, num_samples, step)]
        with seeded(seed, self.device):
            parts = [self.log_likelihood(x, y, self.sample_posterior(x, n)) for n in counts]
        return log_score_of(torch.cat(parts))

    def draws_at_once(self) -> int | None:
        """How many posterior draws to hold in memory at a time, if there is a limit."""
        return None

    def sample_given(
        self, x: Tensor, posterior: dict[str, Tensor], *, seed: int | None = None
    ) -> Tensor:
        """One draw of the outputs for each posterior draw, ``(draws, examples, *points)``."""
        with self.sampling(seed):
            return self._given(posterior, x, None)

    def _given(self, posterior: dict[str, Tensor], x: Tensor, y: Tensor | None) -> Tensor:
        """Log-likelihoods of ``y`` or, without it, draws."""
        count = max((len(values) for values in posterior.values()), default=1)
        examples, step = self.block_sizes(x, count)

        def blocks(rows: slice) -> Iterator[Tensor]:
            target = None if y is None else y[rows]
            for start in range(0, count, step):
                given = {name: v[start : start + step, None] for name, v in posterior.items()}
                model: Any = poutine.trace(poutine.condition(self.model, given))
                with pyro.plate("draws", min(step, count - start), dim=-2):
                    site = model.get_trace(x[rows], target).nodes["y"]
                yield site["value"] if y is None else site["fn"].log_prob(site["value"])

        parts = (slice(start, start + examples) for start in range(0, len(x), examples))
        return joined((joined(blocks(rows), count, dim=0) for rows in parts), len(x), dim=1)


def log_score_of(log_likelihood: Tensor) -> Tensor:
    """The negative log of the mean likelihood over the first axis."""
    return math.log(len(log_likelihood)) - log_likelihood.logsumexp(0)


class _InUnits(TorchDistribution):
    """A mean plus noise, both in normalised units, as a law in the user's.

    ``noise.log_prob(residual, seen)`` is the density of the points where ``seen`` is true.
    """

    has_rsample = True

    def __init__(self, mean: Tensor, noise: Any, units: Normalizer, spread: Tensor) -> None:
        self.center, self.noise, self.units, self.spread = mean, noise, units, spread
        rank = len(noise.batch_shape)
        super().__init__(noise.batch_shape, mean.shape[rank:], validate_args=False)

    @property
    def arg_constraints(self) -> dict[str, Any]:
        return {}

    @property
    def support(self) -> Any:
        return constraints.independent(constraints.real, len(self.event_shape))

    def expand(self, batch_shape: Any, _instance: Any = None) -> Any:
        mean = self.center.expand((*batch_shape, *self.event_shape))
        return _InUnits(mean, self.noise.expand(batch_shape), self.units, self.spread)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        noise = self.spread * self.noise.rsample(sample_shape).to(self.center.dtype)
        return self.units.decode(self.center + self.units.scattered(noise, self.event_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        encoded = self.units.encode_any(value).to(self.center.dtype)
        rank = len(self.event_shape)
        seen = self.units.varying(~encoded.isnan(), rank)
        residual = self.units.varying(encoded.nan_to_num() - self.center, rank) * seen
        density = self.noise.log_prob(residual / self.spread, seen).to(self.center.dtype)
        stretch = self.units.log_volume(self.event_shape, seen) + seen.sum(-1) * self.spread.log()
        return density - stretch
