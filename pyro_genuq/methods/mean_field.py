"""Mean-field variational inference over a network's weights."""

from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import kl_divergence

from ..arrays import Array, as_examples
from ..infer.offsets import flat_weights, named_weights
from ..infer.parameters import declare_parameters
from ..infer.probing import output_shape, widest_layer
from ..infer.selection import real_size, select_trainable
from ..infer.taps import plate_shape
from ..memory import check_room
from .base import data_plate
from .gaussian import Gaussian
from .likelihood import LikelihoodMethod

_BLOCK = 2**23  # weights drawn at a time
_START = 0.1  # the length of the guide's first vector of scales, in units of the prior's


class MeanField(LikelihoodMethod):
    r"""A Bayesian network: :math:`\theta \sim N(0, \tau^2)`, :math:`y \sim N(f_\theta(x),
    \sigma_\theta(x)^2)`.

    The noise is independent from point to point, and its size comes from further heads on the
    network's body. The guide is an independent normal for each weight, centred on the network's
    own parameters.

    The model is that of whatever data it is given, so ``NUTS`` can sample it. The guide charges a
    minibatch only its share of the KL term, and an epoch's losses add up to the negative ELBO. For
    that it needs the size of the training set, which :func:`fit` and :meth:`normalize` record.

    Args:
        net: Any module that maps ``(examples, ...)`` to a tensor shaped like the targets.
        prior_scale: :math:`\tau`, for a network on normalised data. By default it is 1 for a
            vector and ``(2 / fan_in) ** 0.5`` for a matrix or kernel.
        noise: A known standard deviation in the user's units, in place of the learned one.
        num_examples: The size of the training set, for ``SVI`` on minibatches of data that are not
            normalised. Without it, each batch counts as the whole set.

    Example:
        >>> method = MeanField(nn.Linear(3, 2))
        >>> method.sample(torch.randn(5, 3), 100).shape
        torch.Size([100, 5, 2])
        >>> method.sample_weights(10)["weight"].shape
        torch.Size([10, 2, 3])
    """

    validation_slack = 0.5  # stopping early leaves the posterior too narrow, so it needs good cause
    weight_law = "Bayesian posterior"
    positions: Tensor
    prior: Tensor

    def __init__(
        self,
        net: nn.Module,
        *,
        prior_scale: float | None = None,
        noise: float | None = None,
        num_examples: int | None = None,
    ) -> None:
        super().__init__(net)
        given = {"prior_scale": prior_scale, "noise": noise, "num_examples": num_examples}
        for name, value in given.items():
            if value is not None and not value > 0:
                raise ValueError(f"{name} must be positive, but is {value}.")
        self.prior_scale, self.noise = prior_scale, noise
        self.num_examples.fill_(num_examples or 0)
        self.log_scale = nn.Parameter(self._like())
        self.register_buffer("positions", torch.empty(0, dtype=torch.int64))
        self.register_buffer("prior", self._like())
        if noise is not None:
            self.heads.requires_grad = self.level.requires_grad = False

    def model(self, x: Tensor, y: Tensor | None = None) -> Tensor:
        """The Pyro model: the latent site ``"weights"`` and the observed site ``"y"``.

        ``"weights"`` lays the trainable parameters end to end, and the noise heads after them.
        """
        with self.running(x, y, None) as inputs:
            weights = pyro.sample("weights", self._prior()).reshape(-1, len(self.prior))
            body, rest = weights.tensor_split([len(self.positions)], dim=1)
            shape = len(weights), *self.heads.shape
            offsets = body - flat_weights(self.net)[self.positions]
            step = max(1, (self.rows_at_once(inputs) or len(x) * len(weights)) // len(x))
            parts = zip(rest[:, :-1].reshape(shape).split(step), offsets.split(step), strict=True)
            blocks = [self.fields(inputs, *part) for part in parts]
            mean, heads = map(torch.cat, zip(*blocks, strict=True)) if blocks[1:] else blocks[0]
            if self.noise is None:
                # A field that changes sign, such as a derivative, can only serve through its size.
                scale = self.noise_scale(heads[..., 0], rest[:, -1:, None]).hypot(heads[..., 1])
            else:
                unit = self.outputs.inverse_scale() if self.outputs.fitted else 1.0
                scale = self.outputs.varying(self.noise * unit + 0 * mean.detach(), mean.ndim - 2)
            with data_plate(len(x)):
                draws = plate_shape()[:-1] if len(weights) > 1 else ()
                scale, mean = (v.reshape(draws + v.shape[1:]) for v in (scale, mean))
                return self.observe_noisy(mean, Gaussian(scale), y)

    def guide(self, x: Tensor, y: Tensor | None = None) -> dict[str, Tensor]:
        """The Pyro guide."""
        if not len(self.positions):
            self.prepared(x)
        declare_parameters(type(self).__name__, self)
        posterior = self._posterior()
        weights = pyro.sample("weights", posterior)
        if y is not None:
            share = len(x) / self.num_examples.clamp_min(len(x))
            refund = (share - 1) * kl_divergence(posterior, self._prior())
            pyro.factor("other_minibatches", refund, has_rsample=True)
        return {"weights": weights}

    @property
    def can_widen(self) -> bool:
        return self.noise is None

    def prepare(self, inputs: Tensor) -> None:
        if not len(self.positions):
            self.positions = select_trainable(self.net).to(self.device)
        self.build_heads(inputs, 2 if self.noise is None else 0, self.positions)
        if not len(self.prior):
            scales = torch.cat([self._prior_scales(p) for p in self.net.parameters()])
            prior = scales[self.positions]
            if self.noise is None:
                prior = torch.cat([prior, scales[self.head_positions].repeat(2), prior.new_ones(1)])
            self.fill(prior=prior, log_scale=torch.zeros_like(prior))

    def footprint(self, inputs: Tensor) -> int:
        return 2 * super().footprint(inputs)  # the body, too, runs for every draw

    def block_sizes(self, x: Tensor, num_samples: int) -> tuple[int, int]:
        examples, draws = super().block_sizes(x, num_samples)
        inputs = self.encode(x[:8])
        shared = widest_layer(self.net, inputs, set(self.net.modules()))
        if shared > self.footprint(inputs):
            # Most of the work, such as a trunk, is done once for each draw, so take many examples.
            rows, points = examples * draws, output_shape(self.net, inputs).numel()
            examples = max(examples, min(len(x), rows, 8 * _BLOCK // (num_samples * points)))
            draws = max(1, min(rows // examples, _BLOCK // (3 * shared)))
        return examples, min(draws, self.draws_at_once())

    def draws_at_once(self) -> int:
        return max(1, _BLOCK // len(self.prior))

    def sample_posterior(
        self, x: Array, num_samples: int, *, seed: int | None = None
    ) -> dict[str, Tensor]:
        with self.sampling(seed):
            self.prepared(as_examples(x, "x", missing=True)[:3])
            return {"weights": self._drawn(num_samples)}

    def sample_weights(
        self, num_samples: int = 1000, *, seed: int | None = None
    ) -> dict[str, Tensor]:
        if not len(self.prior):
            raise ValueError("The guide has not been built yet. Train the method first.")
        with self.sampling(seed):
            return self.name_weights(self._drawn(num_samples))

    def name_weights(self, weights: Tensor) -> dict[str, Tensor]:
        """Split values of the site ``"weights"`` by parameter."""
        body, rest = weights.tensor_split([len(self.positions)], dim=-1)
        named = named_weights(self.net, self.positions, body)
        return named | {"noise_heads": rest} if self.noise is None else named

    def settings(self) -> dict[str, Any]:
        return {"prior_scale": self.prior_scale, "noise": self.noise}

    def _drawn(self, count: int) -> Tensor:
        what = f"{count:,} draws of the weights"
        check_room(int(count) * self.prior.nbytes, self.device, what, "Lower num_samples.")
        return self._posterior().sample((count,))

    def _prior_scales(self, parameter: Tensor) -> Tensor:
        scale = (2 / parameter[0].numel()) ** 0.5 if parameter.ndim > 1 else 1.0
        return self._like().new_full((real_size(parameter),), self.prior_scale or scale)

    def _prior(self) -> Any:
        return dist.Normal(self.prior.new_zeros(()), self.prior, validate_args=False).to_event(1)

    def _posterior(self) -> Any:
        noise = [self.heads.flatten(), self.level] if self.noise is None else []
        loc = torch.cat([flat_weights(self.net)[self.positions], *noise])
        scale = _START / len(loc) ** 0.5 * self.prior * self.log_scale.exp()
        return dist.Normal(loc, scale, validate_args=False).to_event(1)
