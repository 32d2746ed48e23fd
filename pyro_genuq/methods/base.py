"""What every learning method shares: units, missing values and sampling in blocks."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor, nn

from ..arrays import as_examples, check_finite, joined
from ..infer import EnergyScore
from ..infer.offsets import flat_weights, named_weights
from ..infer.parameters import declare_parameters
from ..infer.probing import activations, evaluating, output_shape, take, widest_layer
from ..nets import MLP, Channels, ConvNet, PODDeepONet, SiteNet
from ..nets.channels import channels_first
from ..nets.mesh_net import MeshNet
from ..seeding import forked_rng
from .capacity import Capacity
from .moments import Moments
from .normalization import Normalizer
from .predictor import Predictor
from .units import grid_axes, output_units


class Method(Predictor):
    """A network wrapped as a Pyro ``model``, ``guide`` and ``loss``."""

    # fit ignores a rise in held-out loss below this share of it, or below this much per point.
    validation_tie: ClassVar[float] = 0.005
    validation_slack: ClassVar[float] = 0.0
    subsamples_points: ClassVar[bool] = True  # whether a step may score only part of a mesh
    num_examples: Tensor  # in the training data; 0 until they are known
    filler: Tensor  # the training mean of each input, for where one is missing
    spread: Tensor  # calibration's factor on the noise

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        if not isinstance(net, nn.Module):
            raise TypeError(f"net must be an instance of torch.nn.Module, not {net!r}.")
        if next(net.parameters(), None) is None:
            raise ValueError("The network has no parameters. Give one with weights to learn.")
        self.net = net
        self.inputs, self.outputs = Normalizer("x"), Normalizer("y")
        self.register_buffer("num_examples", torch.tensor(0))
        self.register_buffer("filler", torch.empty(0))
        self.register_buffer("spread", self._like().new_ones(()))
        self._ready, self.builds = False, 0  # how often prepare has run
        self._measured: dict[Any, Capacity] = {}
        self.complete_targets = False  # fit vouches for that, so that no step needs to look
        self._takes_indices = any(
            isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in net.modules()
        )

    @property
    def can_widen(self) -> bool:
        """Whether the method has noise for :meth:`set_spread` to scale."""
        return True

    @property
    def learning_rate(self) -> float | None:
        """The peak rate that suits the method under the default schedule, if not the usual one."""
        return None

    def late_parameters(self) -> list[nn.Parameter]:
        """Those that the default schedule leaves alone in its first steps."""
        return []

    def set_spread(self, factor: float) -> None:
        """Scale the noise that training left, where it enters the model. 1 undoes calibration."""
        self.spread.fill_(factor)

    def prepare(self, inputs: Tensor) -> None:
        """Build what depends on the data. It runs before the first call and after loading."""

    def footprint(self, inputs: Tensor) -> int:
        """About how many numbers one draw of one encoded example keeps in memory at a time."""
        return 3 * widest_layer(self.net, inputs)  # a layer's input, output and activation

    def draw_footprint(self, inputs: Tensor) -> int:
        """The part of :meth:`footprint` that each further draw of the example adds."""
        return self.footprint(inputs)

    def work(self, x: Tensor) -> int:
        """About how many numbers a training step computes for each example."""
        inputs = self.prepared(x[:8])
        return activations(self.net, inputs) + self.loss.num_particles * self.footprint(inputs)

    @property
    def device(self) -> torch.device:
        return self._like().device

    def normalize_batches(self, batches: Iterable[tuple[Tensor, Tensor]]) -> None:
        moments = None
        for x, y in batches:
            if moments is None:
                moments = Moments("x", x), Moments("y", y)
                self._check_output_shape(x[:2].nan_to_num(), y)
            moments[0].add(x)
            moments[1].add(y)
        if moments is None:
            raise ValueError("There are no training batches. Check the DataLoader's drop_last.")
        net, (inputs, outputs), like = self.net, moments, self._like()
        if not inputs.seen.any():
            raise ValueError("x is missing in every example. Check that it holds the right array.")
        input_grid, output_grid = grid_axes(
            net, self._unscaled(x[:2].nan_to_num()), inputs, outputs
        )
        outputs.check_seen(output_grid)
        mean, std = outputs.pooled(output_grid, borrow=True)
        if isinstance(net, MeshNet | ConvNet):
            net.check_targets(outputs.least, outputs.most, std)
        loc, scale = inputs.pooled(input_grid)
        filler = inputs.pooled(())[0].where(inputs.seen > 0, loc)
        self.fill(filler=filler.to(like.device, torch.promote_types(inputs.dtype, like.dtype)))
        # A basis takes the user's units, so that it stays right whoever fitted it.
        if not self._are_indices(x) and not any(isinstance(m, PODDeepONet) for m in net.modules()):
            self.inputs.assign(loc, scale, inputs.dtype, like)
        if isinstance(net, PODDeepONet) and not net.basis.numel():
            net.fit_basis((self.filled(u.to(like.device)) for u, _ in batches), scale)
            pairs = ((self.filled(u.to(like.device)), v.where(v == v, mean)) for u, v in batches)
            net.weigh_modes(pairs, mean, std)
        if isinstance(net, MLP) and net.bins:
            stride = 1 + outputs.count // 8192
            net.place_bins(torch.cat([self.encode(u[::stride]) for u, _ in batches]))
        units = output_units(net, self.encode(x[:4]), outputs, mean, std)
        inner = net.net if isinstance(net, Channels) else net
        if isinstance(inner, SiteNet):
            inner.take_units(scale, units[1])
            place = net.outputs if isinstance(net, Channels) else "first"
            inner.take_seen(channels_first(outputs.seen[None] > 0, place))
        self.outputs.assign(*units, outputs.dtype, like)
        self.num_examples.fill_(outputs.count)

    def sample_weights(
        self, num_samples: int = 1000, *, seed: int | None = None
    ) -> dict[str, Tensor]:
        flat = flat_weights(self.net).detach()
        positions = torch.arange(len(flat), device=flat.device)
        return named_weights(self.net, positions, flat.expand(num_samples, -1))

    def prepared(self, x: Tensor) -> Tensor:
        """:meth:`encode`, after making sure that the method has been built."""
        inputs = self.encode(x)
        self.outputs.envelope = self.net.envelope if isinstance(self.net, MeshNet) else None
        if not self._ready:
            with torch.inference_mode(False), poutine.block(), forked_rng(self.device):
                examples = take(inputs, 8)
                output_shape(self.net, examples)  # gives lazy layers their parameters
                self.prepare(examples)
            self._ready, self.builds, self._measured = True, self.builds + 1, {}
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
        y, weights = self._weighted(outputs, y, event_dim)
        unit = self.outputs.inverse_scale().double() if self.outputs.fitted else 1.0
        infer: Any = {"quadrature_weights": unit**2 * weights}
        y = None if y is None else y.nan_to_num(0, math.inf, -math.inf)
        site = dist.Delta(self.outputs.decode(outputs), event_dim=event_dim)
        return pyro.sample("y", site, obs=y, infer=infer)

    def errors(self, outputs: Tensor, y: Tensor, event_dim: int) -> Tensor:
        """What the energy score takes the norms of at the site that :meth:`observe` makes."""
        target, weights = self._weighted(outputs, y, event_dim)
        assert target is not None
        if pyro.infer.util.is_validation_enabled():
            check_finite(target, "y", missing=True)
        weights = weights * (self.outputs.scale > 0) if self.outputs.fitted else weights
        target = self.outputs.encode_any(target).nan_to_num(0)
        precision = torch.promote_types(outputs.dtype, torch.float32)
        return (outputs - target.to(precision)) * weights.to(precision).sqrt()

    def shortcut(self, loss: Any, model: Any, guide: Any) -> Callable[..., Tensor] | None:
        """A class's ``direct_loss``, if these are its own loss, model and guide, unchanged."""
        own = type(loss) is EnergyScore and (loss, model, guide) == (
            self.loss,
            self.model,
            self.guide,
        )
        return self.direct_loss if own and "direct_loss" in vars(type(self)) else None

    def direct_loss(self, x: Tensor, y: Tensor) -> Tensor:
        """The value of ``loss``, under the same noise, without the cost of Pyro's handlers."""
        raise NotImplementedError

    def _weighted(
        self, outputs: Tensor, y: Tensor | None, event_dim: int
    ) -> tuple[Tensor | None, Any]:
        """The target in use, and weights that make the norm a root mean square of what is there."""
        weights: Tensor | float = 1 / math.prod(outputs.shape[outputs.ndim - event_dim :])
        if isinstance(self.net, MeshNet):
            y = None if y is None else self.net.restricted(y)
            weights = weights * self.net.relative_weights()
        y = self.checked_target(outputs.shape[outputs.ndim - event_dim - 1 :], y)
        return y, weights if y is None else weights * ~y.isnan()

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
            as_examples(x, "x", missing=self.filler.numel() > 0)
        like = self._like()
        x = x.to(like.device)
        return x if self._are_indices(x) else self.inputs.encode(self.filled(x)).to(like.dtype)

    def filled(self, x: Tensor) -> Tensor:
        """Inputs with each NaN replaced by its point's training mean, or on another grid by its
        channel's."""
        masks = getattr(self.net, "takes_missing", False)
        if masks or not (x.is_floating_point() and self.filler.numel()):
            return x
        if x.shape[1:] == self.filler.shape:
            return x.where(~x.isnan(), self.filler)
        self.inputs.check(x.shape[1:])
        return x.where(~x.isnan(), self.inputs.loc) if self.inputs.fitted else x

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

    def rows_at_once(self, inputs: Tensor) -> int | None:
        """How many draws of an encoded example fit in one pass; None where autograd keeps all."""
        return None if torch.is_grad_enabled() else self._capacity(inputs).rows

    def block_sizes(self, x: Tensor, num_samples: int) -> tuple[int, int]:
        """How many examples, and how many draws of them, fit in one pass through the network."""
        return self._capacity(self.prepared(x[:8])).sizes(len(x), num_samples)

    def _capacity(self, inputs: Tensor) -> Capacity:
        net = self.net
        mesh = (net.output_shape, net.subset is None) if isinstance(net, MeshNet) else ()
        if (key := (inputs.shape[1:], *mesh)) not in self._measured:  # probing is slow
            sizes = self.footprint(inputs), self.draw_footprint(inputs)
            self._measured[key] = Capacity(
                *sizes, output_shape(net, inputs).numel(), inputs.is_cuda
            )
        return self._measured[key]

    def blocks(self, x: Tensor, num_samples: int) -> Iterator[Tensor]:
        examples, step = self.block_sizes(x, num_samples)
        for part in x.split(examples):
            counts = (min(step, num_samples - done) for done in range(0, num_samples, step))
            draws = joined((self.draw(part, count) for count in counts), num_samples, dim=0)
            if not self.filler.numel():  # there was nothing to fill missing inputs from
                check_finite(part, "x")
            check_finite(draws, "The network's output")
            yield draws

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
