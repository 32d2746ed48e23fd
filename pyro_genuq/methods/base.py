"""What every learning method shares: units, sampling and summaries."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor, nn

from ..arrays import Array, as_examples, as_pairs, check_finite, check_whole, joined
from ..infer.offsets import flat_weights, named_weights
from ..infer.parameters import declare_parameters
from ..infer.probing import evaluating, output_shape, take, widest_layer
from ..infer.sampling import values_only
from ..nets import ConvNet, PODDeepONet
from ..nets.mesh_net import MeshNet
from ..resizable import Resizable
from ..seeding import forked_rng
from .moments import Moments
from .normalization import Normalizer
from .prediction import Prediction
from .units import grid_axes, output_units

_BLOCK = 2**23  # numbers that one pass through the network may hold in a tensor


class Method(Resizable, ABC):
    """A network wrapped as a Pyro ``model``, ``guide`` and ``loss``."""

    kinds: ClassVar[dict[str, type["Method"]]] = {}  # by class name, for model files
    # fit ignores a rise in held-out loss below this share of it, or below this much per point.
    validation_tie: ClassVar[float] = 0.005
    validation_slack: ClassVar[float] = 0.0
    weight_law: ClassVar[str] = "point estimate, not a Bayesian posterior"
    subsamples_points: ClassVar[bool] = True  # whether a step may score only part of a mesh
    loss: Any  # a Pyro ELBO that also binds into a module
    num_examples: Tensor  # in the training data; 0 until they are known

    def __init_subclass__(cls) -> None:
        Method.kinds.setdefault(cls.__name__, cls)

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        if not isinstance(net, nn.Module):
            raise TypeError(f"net must be an instance of torch.nn.Module, not {net!r}.")
        if next(net.parameters(), None) is None:
            raise ValueError("The network has no parameters. Give one with weights to learn.")
        self.net = net
        self.inputs, self.outputs = Normalizer("x"), Normalizer("y")
        self.register_buffer("num_examples", torch.tensor(0))
        self._ready = False
        self._takes_indices = any(
            isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in net.modules()
        )

    @abstractmethod
    def model(self, x: Tensor, y: Tensor | None = None) -> Tensor:
        """The Pyro model. Its observed site is ``"y"``, in a plate ``"data"``."""

    def guide(self, x: Tensor, y: Tensor | None = None) -> Any:
        """The Pyro guide. It is empty where the model has no latent site with a learned law."""
        return {}

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """The constructor's keyword arguments, as JSON values."""

    def prepare(self, inputs: Tensor) -> None:
        """Build what depends on the data. It runs before the first call and after loading."""

    def footprint(self, inputs: Tensor) -> int:
        """About how many numbers one draw of one encoded example keeps in memory at a time."""
        return 3 * widest_layer(self.net, inputs)  # a layer's input, output and activation

    @property
    def device(self) -> torch.device:
        """The network's device."""
        return self._like().device

    def normalize(self, x: Array, y: Array) -> None:
        """Fit the change of units to training data. Call it once, before training with ``SVI``.

        A field gets one mean and scale per channel, and a table one per column. :func:`fit` does
        this itself, unless it has been done.
        """
        self.normalize_batches([as_pairs(x, y)])

    def normalize_batches(self, batches: Iterable[tuple[Tensor, Tensor]]) -> None:
        """:meth:`normalize` for ``(x, y)`` batches that can be gone through more than once."""
        moments = None
        for x, y in batches:
            if moments is None:
                moments = Moments("x", x), Moments("y", y)
                self._check_output_shape(x[:2], y)
            moments[0].add(x)
            moments[1].add(y)
        if moments is None:
            raise ValueError("There are no training batches. Check the DataLoader's drop_last.")
        net, (inputs, outputs), like = self.net, moments, self._like()
        input_grid, output_grid = grid_axes(net, self._unscaled(x[:2]), inputs, outputs)
        mean, std = outputs.pooled(output_grid)
        if isinstance(net, MeshNet | ConvNet):
            net.check_targets(outputs.least, outputs.most, std)
        loc, scale = inputs.pooled(input_grid)
        # A basis takes the user's units, so that it stays right whoever fitted it.
        if not self._are_indices(x) and not any(isinstance(m, PODDeepONet) for m in net.modules()):
            self.inputs.assign(loc, scale, inputs.dtype, like)
        if isinstance(net, PODDeepONet) and not net.basis.numel():
            net.fit_basis((u for u, _ in batches), scale)
            net.weigh_modes(batches, mean, std)
        units = output_units(net, self.encode(x[:4]), outputs, mean, std)
        self.outputs.assign(*units, outputs.dtype, like)
        self.num_examples.fill_(outputs.count)

    def sample(self, x: Array, num_samples: int = 1000, *, seed: int | None = None) -> Tensor:
        """Draw outputs. Their noise is independent from input to input.

        Beyond the result, memory stays bounded however many draws and inputs there are.

        Args:
            x: ``(examples, ...)``.
            num_samples: Draws per input.
            seed: Fixes the draws. By default they follow torch's global generator.

        Returns:
            ``(num_samples, examples, *points)``, in the user's units.
        """
        x = self._checked_request(x, num_samples, least=1)
        with self.sampling(seed):
            return joined(self.blocks(x, num_samples), len(x), dim=1)

    def predict(self, x: Array, num_samples: int = 1000, *, seed: int | None = None) -> Prediction:
        """Summarise the draws of :meth:`sample` point by point, without keeping them."""
        x = self._checked_request(x, num_samples, least=2)
        with self.sampling(seed):
            return Prediction.joined(
                map(Prediction.from_draws, self.blocks(x, num_samples)), len(x)
            )

    def sample_weights(
        self, num_samples: int = 1000, *, seed: int | None = None
    ) -> dict[str, Tensor]:
        """Draw the network's weights, by parameter name. ``weight_law`` says what they mean.

        Each tensor is ``(num_samples, *shape)``, or ``(num_samples, entries)`` where only some
        entries of a parameter vary.
        """
        flat = flat_weights(self.net).detach()
        positions = torch.arange(len(flat), device=flat.device)
        return named_weights(self.net, positions, flat.expand(num_samples, -1))

    def prepared(self, x: Tensor) -> Tensor:
        """:meth:`encode`, after making sure that the method has been built."""
        inputs = self.encode(x)
        self.outputs.pinned = self.net.pinned if isinstance(self.net, MeshNet) else None
        if not self._ready:
            with torch.inference_mode(False), poutine.block(), forked_rng(self.device):
                examples = take(inputs, 8)
                output_shape(self.net, examples)  # gives lazy layers their parameters
                self.prepare(examples)
            self._ready = True
        return inputs

    @contextmanager
    def running(self, x: Tensor, y: Tensor | None, trained: nn.Module | None) -> Iterator[Tensor]:
        """The frame of a model: it yields the encoded inputs, with the network in the right mode.

        ``trained`` holds the parameters to show to Pyro's optimisers.
        """
        inputs = self.prepared(x)
        if trained is not None:
            declare_parameters(type(self).__name__, trained)
        training = y is not None and torch.is_grad_enabled()
        with ExitStack() as stack:
            if not training:
                stack.enter_context(evaluating(self.net))
            if y is not None and self.subsamples_points and isinstance(self.net, MeshNet):
                self.check_target(x.shape[:1] + self.net.output_shape, y)
                stack.enter_context(self.net.subsampled())
            yield inputs

    def observe(self, outputs: Tensor, y: Tensor | None, event_dim: int) -> Tensor:
        """The site ``"y"`` for draws with no likelihood, ``(..., examples, *points)``."""
        points = outputs.shape[outputs.ndim - event_dim :]
        weights: Tensor | float = 1 / math.prod(points)
        if isinstance(self.net, MeshNet):
            y = None if y is None else self.net.restricted(y)
            weights = weights * self.net.relative_weights()
        y = self.checked_target(outputs.shape[outputs.ndim - event_dim - 1 :], y)
        # The norm is a root mean square in normalised units.
        unit = self.outputs.inverse_scale().double() if self.outputs.fitted else 1.0
        infer: Any = {"quadrature_weights": unit**2 * weights}
        site = dist.Delta(self.outputs.decode(outputs), event_dim=event_dim)
        return pyro.sample("y", site, obs=y, infer=infer)

    def checked_target(self, predicted: torch.Size, y: Tensor | None) -> Tensor | None:
        """``y`` on the method's device, if it and the units fit outputs of that shape."""
        if y is not None:
            self.check_target(predicted, y)
        self.outputs.check(predicted[1:])
        return None if y is None else y.to(self._like() if y.dtype == torch.bool else self.device)

    def encode(self, x: Tensor) -> Tensor:
        """Inputs as the network takes them: normalised, in its precision and on its device."""
        if not isinstance(x, Tensor):
            raise TypeError("model and guide take tensors. Convert with torch.as_tensor.")
        if pyro.infer.util.is_validation_enabled():
            as_examples(x, "x")
        like = self._like()
        x = x.to(like.device)
        return x if self._are_indices(x) else self.inputs.encode(x).to(like.dtype)

    def check_target(self, predicted: torch.Size, y: Tensor) -> None:
        """Refuse targets that are not shaped like the network's output, ``(examples, *points)``."""
        if y.shape[:1] != predicted[:1]:
            as_pairs(torch.zeros(predicted[0]), y)  # raises, naming the lengths
        if y.shape != predicted:
            raise ValueError(
                f"The network's output has shape {tuple(predicted[1:])} for each example, but the "
                f"target has shape {tuple(y.shape[1:])}. They are never broadcast: reshape one."
            )

    def _unscaled(self, x: Tensor) -> Tensor:
        return x.to(self.device) if self._are_indices(x) else x.to(self._like())

    def _check_output_shape(self, x: Tensor, y: Tensor) -> None:
        net = self.net
        shape = (
            net.output_shape if isinstance(net, MeshNet) else output_shape(net, self._unscaled(x))
        )
        self.check_target(y.shape[:1] + shape, y)

    def _like(self) -> Tensor:
        first = next(self.net.parameters())
        return torch.empty(0, dtype=first.dtype.to_real(), device=first.device)

    def _are_indices(self, x: Tensor) -> bool:
        return self._takes_indices and x.dtype in (torch.int32, torch.int64)

    def _checked_request(self, x: Array, num_samples: int, least: int) -> Tensor:
        check_whole(num_samples, "num_samples", least)
        return as_examples(x, "x")

    @contextmanager
    def sampling(self, seed: int | None) -> Iterator[None]:
        """Run the model for its values alone, unseen by the caller's handlers."""
        with evaluating(self.net), values_only(seed, self.device):
            yield

    def block_sizes(self, x: Tensor, num_samples: int) -> tuple[int, int]:
        """How many examples, and how many draws of them, fit in one pass through the network."""
        rows = max(1, _BLOCK // self.footprint(self.prepared(x[:8])))
        # Work that precedes the noise is repeated for each block of draws, so keep those long.
        examples = min(len(x), max(1, rows // min(num_samples, 256)))
        return examples, max(1, rows // examples)

    def blocks(self, x: Tensor, num_samples: int) -> Iterator[Tensor]:
        """All the draws of a few examples at a time. Call it within :meth:`sampling`."""
        examples, step = self.block_sizes(x, num_samples)
        for part in x.split(examples):
            counts = (min(step, num_samples - done) for done in range(0, num_samples, step))
            draws = joined((self._draw(part, count) for count in counts), num_samples, dim=0)
            check_finite(draws, "The network's output")
            yield draws

    def _draw(self, x: Tensor, count: int) -> Tensor:
        with pyro.plate("draws", count, dim=-2):
            return poutine.replay(self.model, trace=poutine.trace(self.guide).get_trace(x))(x)

    def _load_from_state_dict(self, *args: Any) -> None:
        self._ready = False
        super()._load_from_state_dict(*args)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._ready = False  # what prepare keeps may sit on the old device
        return super()._apply(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_ready": False}


def data_plate(count: int) -> pyro.plate:
    """The plate of the examples."""
    return pyro.plate("data", count, dim=-1)
