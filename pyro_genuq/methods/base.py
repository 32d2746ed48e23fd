"""What every learning method shares: units, sampling and summaries."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any, ClassVar

import pyro
import torch
from pyro import poutine
from torch import Tensor, nn

from ..arrays import Array, as_examples, as_pairs, check_finite
from ..infer.parameters import undeclared
from ..infer.probing import evaluating, output_shape
from ..seeding import seeded
from .normalization import Moments, Normalizer
from .prediction import LEVELS, Prediction

_BLOCK = 2**23  # numbers that one pass through the network may hold in a tensor


class Method(nn.Module, ABC):
    """A network wrapped as a Pyro ``model``, ``guide`` and ``loss``."""

    kinds: ClassVar[dict[str, type["Method"]]] = {}  # by class name, for model files
    loss: Any  # a Pyro ELBO that also binds into a module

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
        self._takes_indices = any(
            isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in net.modules()
        )

    @abstractmethod
    def model(self, x: Tensor, y: Tensor | None = None) -> Tensor:
        """The Pyro model. Its observed site is ``"y"``, in a plate ``"data"``."""

    @abstractmethod
    def guide(self, x: Tensor, y: Tensor | None = None) -> Any:
        """The Pyro guide."""

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """The constructor's keyword arguments, as JSON values."""

    @abstractmethod
    def footprint(self, x: Tensor) -> int:
        """About how many numbers one draw of one example of ``x`` keeps in memory at a time."""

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
        """:meth:`normalize` for data that come as ``(x, y)`` batches."""
        moments = None
        for x, y in batches:
            if moments is None:
                moments = Moments("x", x), Moments("y", y)
                self._check_output_shape(x[:2], y)
            moments[0].add(x)
            moments[1].add(y)
        if moments is None:
            raise ValueError("There are no training batches. Check the DataLoader's drop_last.")
        grid_dims = getattr(self.net, "grid_dims", None)
        if not self._are_indices(x):
            self.inputs.fit(moments[0], grid_dims, self._like())
        self.outputs.fit(moments[1], grid_dims, self._like())

    def sample(self, x: Array, num_samples: int = 1000, *, seed: int | None = None) -> Tensor:
        """Draw outputs, independently for each input.

        Beyond the result, memory stays bounded however many draws and inputs there are.

        Args:
            x: ``(examples, ...)``.
            num_samples: Draws per input.
            seed: Fixes the draws. By default they follow torch's global generator.

        Returns:
            ``(num_samples, examples, *points)``, in the user's units.
        """
        x = self._checked_request(x, num_samples, least=1)
        with self._sampling(seed):
            return _joined(self._blocks(x, num_samples), len(x), dim=1)

    def predict(self, x: Array, num_samples: int = 1000, *, seed: int | None = None) -> Prediction:
        """Summarise the draws of :meth:`sample` point by point, without keeping them."""
        x = self._checked_request(x, num_samples, least=2)
        with self._sampling(seed):
            parts = (Prediction.from_draws(draws) for draws in self._blocks(x, num_samples))
            rows = (torch.cat([p.mean[None], p.std[None], p.quantiles]) for p in parts)
            mean, std, quantiles = _joined(rows, len(x), dim=1).split([1, 1, len(LEVELS)])
        return Prediction(mean[0].clone(), std[0].clone(), quantiles)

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

    def _check_output_shape(self, x: Tensor, y: Tensor) -> None:
        like = self._like()
        x = x.to(like.device) if self._are_indices(x) else x.to(like)
        self.check_target(y.shape[:1] + output_shape(self.net, x), y)

    def _like(self) -> Tensor:
        first = next(self.net.parameters())
        return torch.empty(0, dtype=first.dtype.to_real(), device=first.device)

    def _are_indices(self, x: Tensor) -> bool:
        return self._takes_indices and x.dtype in (torch.int32, torch.int64)

    def _checked_request(self, x: Array, num_samples: int, least: int) -> Tensor:
        if num_samples < least:
            raise ValueError(f"num_samples must be at least {least}, but is {num_samples}.")
        return as_examples(x, "x")

    @contextmanager
    def _sampling(self, seed: int | None) -> Iterator[None]:
        with (
            poutine.block(),
            undeclared(),
            pyro.validation_enabled(False),
            torch.no_grad(),
            evaluating(self.net),
            seeded(seed, self.device),
        ):
            yield

    def _blocks(self, x: Tensor, num_samples: int) -> Iterator[Tensor]:
        """All the draws of a few examples at a time."""
        rows = max(1, _BLOCK // self.footprint(x))
        # Work that precedes the noise is repeated for each block of draws, so keep those long.
        examples = max(1, rows // min(num_samples, 256))
        for part in x.split(examples):
            step = max(1, rows // len(part))
            counts = (min(step, num_samples - done) for done in range(0, num_samples, step))
            draws = _joined((self._draw(part, count) for count in counts), num_samples, dim=0)
            check_finite(draws, "The network's output")
            yield draws

    def _draw(self, x: Tensor, count: int) -> Tensor:
        with pyro.plate("draws", count, dim=-2):
            return poutine.replay(self.model, trace=poutine.trace(self.guide).get_trace(x))(x)


def _joined(blocks: Iterable[Tensor], length: int, dim: int) -> Tensor:
    """``torch.cat`` that holds one block at a time."""
    remaining = iter(blocks)
    first = next(remaining)
    if first.shape[dim] == length:
        return first.contiguous()
    whole = first.new_empty(*first.shape[:dim], length, *first.shape[dim + 1 :])
    done = 0
    for block in chain([first], remaining):
        whole.narrow(dim, done, block.shape[dim]).copy_(block)
        done += block.shape[dim]
    return whole
