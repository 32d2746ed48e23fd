"""What a user calls on anything trained on examples: draws and their summaries."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import pyro
import torch
from pyro import poutine
from torch import Tensor

from ..arrays import (
    Array,
    MissingValueWarning,
    as_examples,
    as_pairs,
    as_tensor,
    check_whole,
    joined,
)
from ..infer.probing import evaluating
from ..infer.sampling import values_only
from ..memory import check_room
from ..resizable import Resizable
from .normalization import Normalizer
from .prediction import NUMBERS_KEPT, Prediction

type Quantity = Callable[[Tensor], Array]
_PROBED = 2**18  # draws × numbers in x, from which one more draw costs next to nothing


class Predictor(Resizable, ABC):
    """A Pyro ``model``, ``guide`` and ``loss`` that draw outputs for inputs."""

    kinds: ClassVar[dict[str, Any]] = {}  # by class name, for model files
    weight_law: ClassVar[str] = "point estimate, not a Bayesian posterior"
    block_copies: ClassVar[int] = 1  # of a block of draws, that are in memory while it is made
    known_examples: Tensor
    spared_examples: Tensor
    loss: Any  # a Pyro ELBO that also binds into a module

    def __init_subclass__(cls) -> None:
        Predictor.kinds.setdefault(cls.__name__, cls)

    def __init__(self) -> None:
        super().__init__()
        self.notes: dict[str, Any] = {}  # JSON values that a model file keeps
        # Hashes of the examples that fit was given, and of those among them that it held out.
        for name in ("known_examples", "spared_examples"):
            self.register_buffer(name, torch.empty(0, dtype=torch.int64))

    @abstractmethod
    def model(self, x: Tensor, y: Tensor | None = None) -> Tensor:
        """The Pyro model. Its observed site is ``"y"``, in a plate ``"data"``."""

    def guide(self, x: Tensor, y: Tensor | None = None) -> Any:
        """The Pyro guide. It is empty where the model has no latent site with a learned law."""
        return {}

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """The constructor's keyword arguments, as JSON values."""

    @property
    @abstractmethod
    def device(self) -> torch.device:
        """The network's device."""

    def output_scale(self) -> Tensor:
        """The training outputs' standard deviation, broadcastable to one output; 1 if unknown."""
        units = next(m for m in self.modules() if isinstance(m, Normalizer) and m.name == "y")
        return units.scale if units.fitted else torch.ones((), device=self.device)

    @abstractmethod
    def normalize_batches(self, batches: Iterable[tuple[Tensor, Tensor]]) -> None:
        """:meth:`normalize` for ``(x, y)`` batches that can be gone through more than once."""

    @abstractmethod
    def blocks(self, x: Tensor, num_samples: int) -> Iterator[Tensor]:
        """All the draws of a few examples at a time. Call it within :meth:`sampling`."""

    @abstractmethod
    def sample_weights(
        self, num_samples: int = 1000, *, seed: int | None = None
    ) -> dict[str, Tensor]:
        """Draw the network's weights, by parameter name. ``weight_law`` says what they mean.

        Each tensor is ``(num_samples, *shape)``, or ``(num_samples, entries)`` where only some
        entries of a parameter vary.
        """

    def normalize(self, x: Array, y: Array) -> None:
        """Fit the change of units to training data. Call it once, before training with ``SVI``.

        A field gets one mean and scale per channel, and a table one per column. :func:`fit` does
        this itself, unless it has been done.
        """
        self.normalize_batches([as_pairs(x, y)])

    def sample(
        self,
        x: Array,
        num_samples: int = 1000,
        *,
        quantity: Quantity | None = None,
        seed: int | None = None,
    ) -> Tensor:
        """Draw outputs. Their noise is independent from input to input.

        Beyond the result, it holds the draws of only a few inputs at a time. A request that cannot
        fit in memory raises ``ValueError`` at once.

        Args:
            x: ``(examples, ...)``.
            num_samples: Draws per input.
            quantity: A function to keep in place of each draw, such as its peak or its integral.
                It maps a batch ``(count, *points)`` to ``(count, ...)``.
            seed: Fixes the draws. By default they follow torch's global generator.

        Returns:
            ``(num_samples, examples, *points)``, in the user's units.
        """
        x = _checked_request(x, num_samples, least=1)
        self._check_room(x, num_samples, kept=0 if quantity else num_samples)
        with self.sampling(seed):
            blocks = (quantity_of(draws, quantity) for draws in self.blocks(x, num_samples))
            return joined(blocks, len(x), dim=1)

    def predict(
        self,
        x: Array,
        num_samples: int = 1000,
        *,
        quantity: Quantity | None = None,
        seed: int | None = None,
    ) -> Prediction:
        """Summarise the draws of :meth:`sample` point by point, without keeping them."""
        x = _checked_request(x, num_samples, least=2)
        self._check_room(x, num_samples, kept=0 if quantity else NUMBERS_KEPT)
        with self.sampling(seed):
            return Prediction.joined(self.summaries(x, num_samples, quantity), len(x))

    def probability(
        self, x: Array, event: Quantity, num_samples: int = 1000, *, seed: int | None = None
    ) -> Tensor:
        """The share of each input's draws in which ``event`` happens, ``(examples, ...)``.

        ``event`` maps a batch of outputs, ``(count, *points)``, to booleans, ``(count, ...)``.
        The standard error is at most ``0.5 / num_samples ** 0.5``.

        Example:
            >>> import pyro_genuq as gq
            >>> method = gq.GenUQ(gq.nets.MLP(3, 24))
            >>> method.probability(torch.randn(2, 3), lambda v: v.amax(1) > 1000)
            tensor([0., 0.])
        """

        def share(draws: Tensor) -> Tensor:
            happens = quantity_of(draws, event)
            if happens.dtype != torch.bool:
                raise TypeError(
                    f"event must return booleans, as lambda v: v.amax(1) > 5 does, not "
                    f"{happens.dtype}. For the law of a number, use predict(x, quantity=...)."
                )
            return happens.to(draws.dtype).mean(0)

        x = _checked_request(x, num_samples, least=1)
        self._check_room(x, num_samples, kept=0)
        with self.sampling(seed):
            return joined(map(share, self.blocks(x, num_samples)), len(x), dim=0)

    def _check_room(self, x: Tensor, num_samples: int, kept: int) -> None:
        """Refuse draws that cannot fit, if ``kept`` numbers are to be kept for each point.

        ``joined`` would refuse them too, but only once the first block is drawn.
        """
        count = int(num_samples)  # NumPy's integers overflow
        if count * x.numel() >= _PROBED:
            with self.sampling(seed=0):  # leaves the caller's stream as it is
                size = next(self.blocks(x[:1], 1)).nbytes
            # Each further copy comes with a few indices for each draw.
            block = count * (size + (self.block_copies - 1) * (size + 16))
            what = f"{count:,} draws for each of {len(x):,} input(s)"
            check_room(max(block, int(kept) * len(x) * size), self.device, what)

    def summaries(
        self, x: Tensor, num_samples: int, quantity: Quantity | None
    ) -> Iterator[Prediction]:
        """:meth:`predict` for a few examples at a time."""
        for draws in self.blocks(x, num_samples):
            values = quantity_of(draws, quantity)
            yield Prediction.from_draws(values if values.is_floating_point() else values.to(draws))

    def draw(self, x: Tensor, count: int, dim: int = -2) -> Tensor:
        """``count`` runs of the guide and the model at once, in a plate at ``dim``."""
        with pyro.plate("draws", count, dim=dim):
            trace = poutine.trace(self.guide).get_trace(x)
            return poutine.replay(self.model, trace=trace)(x).flatten(0, -dim - 2)

    @contextmanager
    def sampling(self, seed: int | None) -> Iterator[None]:
        """Run the model for its values alone, unseen by the caller's handlers."""
        with evaluating(self), values_only(seed, self.device):
            yield

    def check_target(self, predicted: torch.Size, y: Tensor) -> None:
        """Refuse targets that are not shaped like the network's output, ``(examples, *points)``."""
        if y.shape[:1] != predicted[:1]:
            as_pairs(torch.zeros(predicted[0]), y)  # raises, naming the lengths
        if y.shape != predicted:
            raise ValueError(
                f"The network's output has shape {tuple(predicted[1:])} for each example, but the "
                f"target has shape {tuple(y.shape[1:])}. They are never broadcast: reshape one."
            )


def quantity_of(draws: Tensor, quantity: Quantity | None) -> Tensor:
    """A user's function of each of ``(draws, examples, *points)``."""
    if quantity is None:
        return draws
    batch = draws.flatten(0, 1)
    values = as_tensor(quantity(batch), "The function's result")
    if values.shape[:1] != batch.shape[:1]:
        raise ValueError(
            f"The function was given outputs of shape {tuple(batch.shape)} and returned shape "
            f"{tuple(values.shape)}. Keep the first axis, as lambda v: v.amax(1) does."
        )
    return values.unflatten(0, draws.shape[:2])


def _checked_request(x: Array, num_samples: int, least: int) -> Tensor:
    check_whole(num_samples, "num_samples", least)
    x = as_examples(x, "x", missing=True)
    if x.detach().sum().isnan() and x.isnan().any():
        warnings.warn(
            f"x has {int(x.isnan().sum())} missing values, which are filled with means. "
            "The draws do not widen for that, beyond what the training data taught.",
            MissingValueWarning,
            stacklevel=3,
        )
    return x
