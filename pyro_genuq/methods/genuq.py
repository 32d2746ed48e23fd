"""GenUQ: a network some of whose weights come from a generator."""

import copy
from collections.abc import Sequence
from typing import Any, cast

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

from ..arrays import Array, as_examples
from ..distances import energy
from ..infer import EnergyScore, HyperGuide
from ..infer.generator import LATENT_SIZE, WIDTHS, Generator
from ..infer.offsets import find_slots, flat_weights, named_weights
from ..infer.probing import call_on_batch
from ..infer.routes import OffsetRunner
from ..infer.selection import select_auto, select_named, select_random
from ..memory import check_room
from .base import Method, data_plate

_STEP = 64  # on small data the spread must grow as fast as the network overfits


class GenUQ(Method):
    r"""A stochastic operator :math:`y = f_{\theta + g(z)}(x)`, trained by the energy score.

    The generator :math:`g` turns normal noise :math:`z` into offsets for a few of the network's
    weights :math:`\theta` (Yen, Jones and Patel, "GenUQ: Predictive Uncertainty Estimates via
    Generative Hyper-Networks"). It learns the randomness of the process. For the uncertainty that
    comes from having few data, :func:`fit` widens its draws, and an :class:`Ensemble` estimates it.

    Args:
        net: Any module that maps ``(examples, ...)`` to a tensor shaped like the targets. It is
            trained in place.
        weights: Which weights to generate. ``"auto"`` takes the names in ``net.genuq_weights`` or
            else finds the output heads and nearby biases. ``"random"`` takes a share of all
            entries, as the paper does. Otherwise, names of parameters or submodules, with ``*``
            as a wildcard.
        fraction: That share, for ``weights="random"``. By default 0.004.
        latent_size: The dimension of :math:`z`.
        widths: The generator's hidden widths. The paper's are ``(10, 20, 30, 40)``.
        num_particles: Draws per example in a training step.
        beta: The energy score's exponent, in (0, 2). The paper's is 1; a smaller one gives sharper
            draws of a field in the same number of steps. By default ``net.genuq_beta``, which is 1
            for an ``MLP``, or else 0.5.

    Example:
        >>> method = GenUQ(nn.Sequential(nn.Linear(3, 16), nn.GELU(), nn.Linear(16, 2)))
        >>> method.sample(torch.randn(5, 3), 100).shape
        torch.Size([100, 5, 2])
        >>> method.generated_weights
        {'0.bias': 16, '2.weight': 32, '2.bias': 2}
    """

    weight_law = "the law of the weights from one example to the next, not a Bayesian posterior"
    positions: Tensor

    def __init__(
        self,
        net: nn.Module,
        *,
        weights: str | Sequence[str] = "auto",
        fraction: float | None = None,
        latent_size: int = LATENT_SIZE,
        widths: Sequence[int] = WIDTHS,
        num_particles: int = 16,
        beta: float | None = None,
    ) -> None:
        super().__init__(net)
        if fraction is not None and (weights != "random" or not 0 < fraction <= 1):
            raise ValueError(
                f"fraction is a share in (0, 1] that goes with weights='random', but it is "
                f"{fraction} and weights is {weights!r}."
            )
        self.weights = weights if isinstance(weights, str) else list(weights)
        self.fraction = fraction
        beta = getattr(net, "genuq_beta", 0.5) if beta is None else beta
        self.loss: EnergyScore = EnergyScore(
            num_particles, beta=beta, vectorize_particles=True, max_plate_nesting=1
        )
        self.hyper = HyperGuide(
            self._prior,
            latent_size=latent_size,
            widths=widths,
            example_plates=["data"],
            create_plates=data_plate,
        )
        self.hyper.generators[0] = Generator(latent_size, widths, learn_loc=False)
        self.register_buffer("positions", torch.empty(0, dtype=torch.int64))
        if not any(map(nn.parameter.is_lazy, net.parameters())):
            self._select(None)

    @property
    def generated_weights(self) -> dict[str, int]:
        """How many real numbers are generated in each parameter.

        With ``weights="auto"`` around a user's network it is empty until the method sees inputs.
        """
        slots = find_slots(self.net, self.positions)
        return {slot.names[0]: slot.span.stop - slot.span.start for slot in slots}

    @property
    def learning_rate(self) -> float | None:
        return getattr(self.net, "genuq_rate", None)

    def model(self, x: Tensor, y: Tensor | None = None) -> Tensor:
        """The Pyro model: latent site ``"weight_offsets"`` and observed site ``"y"``."""
        with self.running(x, y, self.net) as inputs, data_plate(len(x)):
            offsets = self._offsets()
            outputs = self._runner(inputs, offsets.reshape(-1, *offsets.shape[-2:]), y is None)
            return self.observe(
                outputs.reshape(offsets.shape[:-2] + outputs.shape[1:]), y, outputs.ndim - 2
            )

    def guide(self, x: Tensor, y: Tensor | None = None) -> dict[str, Tensor]:
        """The Pyro guide: a :class:`HyperGuide` with fresh noise for each example."""
        if not len(self.positions):
            self.prepared(x)
        return self.hyper(len(x))

    def direct_loss(self, x: Tensor, y: Tensor) -> Tensor:
        noise = self._like().new_empty(self.loss.num_particles, len(x), self.hyper.latent_size)
        noise.normal_()
        with self.running(x, y, None) as inputs:
            outputs = self._runner(inputs, self._generator(noise), independent=False)
            return energy(self.errors(outputs, y, outputs.ndim - 2), self.loss.beta).sum()

    def sample_weights(
        self, num_samples: int = 1000, *, seed: int | None = None
    ) -> dict[str, Tensor]:
        """Draw the generated weights. Their law is the same for every input."""
        each = 3 * (len(self.positions) + max(self.hyper.widths)) * self._like().element_size()
        what = f"{num_samples:,} draws of the weights"
        check_room(int(num_samples) * each, self.device, what, "Lower num_samples.")
        values = flat_weights(self.net).detach()[self.positions] + self._drawn(num_samples, seed)
        return named_weights(self.net, self.positions, values)

    def sample_operator(self, *, seed: int | None = None) -> "Operator":
        """Draw one set of weights, as a deterministic function to apply to any inputs.

        Example:
            >>> operator = GenUQ(nn.Linear(3, 2), weights="bias").sample_operator(seed=0)
            >>> x = torch.randn(5, 3)
            >>> torch.equal(operator(x), operator(x))
            True
        """
        return Operator(self, self._drawn(1, seed)[0])

    def late_parameters(self) -> list[nn.Parameter]:
        # Two heads may multiply each other, so that negating both gives the same function. Noise
        # that grows before the mean is learned can span both signs, and its draws then keep a
        # bridge of near-zero outputs between them.
        slots = [slot for slot in find_slots(self.net, self.positions) if slot.entries is None]
        heads = sum(self.net.get_parameter(slot.names[0]).ndim > 1 for slot in slots)
        return list(self._generator.parameters()) if heads > 1 else []

    def set_spread(self, factor: float) -> None:
        super().set_spread(factor)
        generator = self._generator
        generator.loc.zero_()
        generator.scale.fill_(_STEP)
        if factor != 1:
            # The generator holds the factor, so that every use of the guide is calibrated.
            centre = self._drawn(4096, seed=0).mean(0)
            generator.loc.copy_((1 - factor) * centre)
            generator.scale.mul_(factor)

    def prepare(self, inputs: Tensor) -> None:
        if not len(self.positions):
            self._select(inputs)
        self._runner = OffsetRunner(self.net, self.positions, inputs)

    def footprint(self, inputs: Tensor) -> int:
        return self._runner.footprint(inputs) + len(self.positions) + max(self.hyper.widths)

    def draw_footprint(self, inputs: Tensor) -> int:
        return self.footprint(inputs) - self._runner.shared_footprint(inputs)

    def settings(self) -> dict[str, Any]:
        return {
            "weights": self.weights,
            "fraction": self.fraction,
            "latent_size": self.hyper.latent_size,
            "widths": list(self.hyper.widths),
            "num_particles": self.loss.num_particles,
            "beta": self.loss.beta,
        }

    @property
    def _generator(self) -> Generator:
        # Reading the guide's attribute would hand its parameters to the global param store.
        return cast(Any, self.hyper._modules["generators"])[0]

    def _prior(self, count: int) -> None:
        with data_plate(count):
            self._offsets()

    def _offsets(self) -> Tensor:
        # The energy score ignores this prior. It serves where the model runs without the guide.
        zero = self._like().new_zeros(len(self.positions))
        prior = dist.Normal(zero, zero + 0.1, validate_args=False).to_event(1)
        return pyro.sample("weight_offsets", prior)

    def _drawn(self, count: int, seed: int | None) -> Tensor:
        if not len(self.positions):
            raise ValueError("No weights have been chosen yet. Train the method first.")
        with self.sampling(seed):
            return self.hyper(count)["weight_offsets"]

    def _select(self, inputs: Tensor | None) -> None:
        """Choose the weights and build the generator, if that is possible with what is known."""
        names = getattr(self.net, "genuq_weights", None) if self.weights == "auto" else self.weights
        if names == "random":
            positions = select_random(self.net, self.fraction or 0.004)
        elif names is not None:
            positions = select_named(self.net, [names] if isinstance(names, str) else names)
        elif inputs is not None:
            positions = select_auto(self.net, inputs)
        else:
            return
        self.positions = positions.to(self.device)
        zero = self._like().new_zeros(len(positions))
        self._generator.build(zero, zero + _STEP, spread=0.06 / _STEP)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_runner": None}


class Operator:
    """One draw of a :class:`GenUQ`'s weights. Later training does not change it."""

    def __init__(self, method: GenUQ, offsets: Tensor) -> None:
        self._method = copy.deepcopy(method).eval().requires_grad_(False)
        net = self._method.net
        for slot in find_slots(net, method.positions):
            parameter = net.get_parameter(slot.names[0])
            parameter.copy_(slot.added(parameter, offsets[slot.span]))

    def __call__(self, x: Array) -> Tensor:
        """Map ``(examples, ...)`` to ``(examples, *points)``, differentiably in ``x``."""
        inputs = self._method.encode(as_examples(x, "x", missing=True))
        return self._method.outputs.decode(call_on_batch(self._method.net, inputs))
