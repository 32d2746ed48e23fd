"""A mixture of methods that were trained on different examples."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.poutine.runtime import get_plates
from torch import Tensor, nn

from ..arrays import as_pairs, check_whole, joined
from ..infer.bound_loss import SampledLoss
from ..infer.parameters import declare_parameters
from ..memory import check_room
from .base import Method, data_plate
from .prediction import Prediction
from .predictor import Predictor, Quantity, quantity_of
from .together import Together

_BLOCK = 2**23  # numbers drawn at a time


class Ensemble(Predictor):
    r"""The mixture :math:`\sum_k w_k\, p_k(y \mid x)` of its members' laws.

    :func:`fit` holds a different fold out of each member's training, so the members disagree where
    the data leave the answer open. ``predict`` reports that as ``epistemic`` variance. A draw comes
    from one member, the same for every input.

    Args:
        members: A method to copy, a function that builds one, or a list of methods. Copies of an
            untrained method start from shuffles of its trainable matrices, so give a function or a
            list to keep pretrained weights.
        size: The number of members, unless they are listed. By default 5.
        weights: Their shares :math:`w_k`. By default equal.

    Example:
        >>> import pyro_genuq as gq
        >>> ensemble = Ensemble(gq.GenUQ(gq.nets.MLP(3, 2)), 4)
        >>> p = ensemble.predict(torch.randn(5, 3))
        >>> torch.allclose(p.aleatoric + p.epistemic, p.std**2)
        True
    """

    weight_law = "the member that a draw comes from, not a Bayesian posterior"
    block_copies = 3
    weights: Tensor

    def __init__(
        self,
        members: Predictor | Callable[[], Predictor] | Sequence[Predictor],
        size: int | None = None,
        *,
        weights: Sequence[float] | None = None,
    ) -> None:
        super().__init__()
        self.members = cast(Sequence[Predictor], nn.ModuleList(_members(members, size)))
        shares = torch.tensor([1.0] * len(self.members) if weights is None else list(weights))
        if shares.shape != (len(self.members),) or not (shares.isfinite() & (shares > 0)).all():
            raise ValueError(f"Give {len(self.members)} positive weights, not {weights}.")
        self.register_buffer("weights", (shares / shares.sum()).to(self.device))
        self.loss = SampledLoss()
        self._together: Together | None = None

    @property
    def device(self) -> torch.device:
        return self.members[0].device

    def model(self, x: Tensor, y: Tensor | None = None) -> Tensor:
        """The Pyro model: the latent site ``"member"`` and the site ``"y"``.

        Given ``y``, it holds the sum of the members' own losses, as the factor ``"members"``.
        """
        if y is None:
            chosen = pyro.sample("member", dist.Categorical(self.weights))
            dim = min((frame.dim or -1 for frame in get_plates()), default=-1) - 1
            with self.sampling(None):
                draws = self._mixed(chosen.flatten(), lambda member, n: member.draw(x, n, dim))
            values, rank = draws.reshape(chosen.shape[:-1] + draws.shape[1:]), draws.ndim - 2
        else:
            if pyro.infer.util.is_validation_enabled():
                as_pairs(x, y)
            trained = [member for member in self.members if isinstance(member, Method)]
            self._together = self._together or Together(trained)
            with poutine.block():
                total = self._together([(x, y)] * len(trained)).sum()
            declare_parameters(type(self).__name__, self)
            pyro.factor("members", -total)
            values, rank = y, y.ndim - 1
        with data_plate(len(x)), poutine.mask(mask=False):
            return pyro.sample("y", dist.Delta(values, 0.0, rank, validate_args=False), obs=y)

    def normalize_batches(self, batches: Iterable[tuple[Tensor, Tensor]]) -> None:
        for member in self.members:
            member.normalize_batches(batches)

    def sample_weights(
        self, num_samples: int = 1000, *, seed: int | None = None
    ) -> dict[str, Tensor]:
        """Draw members. Each of ``members`` has weights of its own."""
        with self.sampling(seed):
            return {"member": self._chosen(num_samples)}

    def blocks(self, x: Tensor, num_samples: int) -> Iterator[Tensor]:
        return self._blocks(x, self._chosen(num_samples))

    def summaries(
        self, x: Tensor, num_samples: int, quantity: Quantity | None
    ) -> Iterator[Prediction]:
        chosen = self._chosen(num_samples)
        for draws in self._blocks(x, chosen):
            values = quantity_of(draws, quantity).to(draws.dtype)
            whole = Prediction.from_draws(values)
            yield replace(whole, epistemic=_share_between(values, chosen, whole) * whole.std**2)

    def settings(self) -> dict[str, Any]:
        return {}

    def _chosen(self, count: int) -> Tensor:
        check_whole(count, "num_samples")
        check_room(8 * int(count), self.device, f"{count:,} draws", "Lower num_samples.")
        return torch.multinomial(self.weights, count, replacement=True)

    def _blocks(self, x: Tensor, chosen: Tensor) -> Iterator[Tensor]:
        points = next(self.members[0].blocks(x[:1], 1)).numel()
        for part in x.split(max(1, _BLOCK // (len(chosen) * points))):
            yield self._mixed(chosen, partial(_in_blocks, part))

    def _mixed(self, chosen: Tensor, draw: Callable[[Predictor, int], Tensor]) -> Tensor:
        """One draw from each of the chosen members."""
        mixed = None
        for index in chosen.unique().tolist():
            places = (chosen == index).nonzero()[:, 0]
            part = draw(self.members[index], len(places))
            mixed = part.new_empty(len(chosen), *part.shape[1:]) if mixed is None else mixed
            mixed = mixed.to(torch.promote_types(mixed.dtype, part.dtype))
            mixed.index_copy_(0, places, part.to(mixed.dtype))
        assert mixed is not None
        return mixed

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_together": None}


def _in_blocks(x: Tensor, member: Predictor, count: int) -> Tensor:
    return joined(member.blocks(x, count), len(x), dim=1)


def _members(given: Any, size: int | None) -> list[Predictor]:
    if isinstance(given, Sequence):
        if size not in (None, len(given)):
            raise ValueError(f"size is {size}, but {len(given)} members are listed. Leave it out.")
        members = list(given)
    else:
        check_whole(size := 5 if size is None else size, "size", least=2)
        copies = isinstance(given, nn.Module) or not callable(given)
        members = [_fresh_copy(given) if copies else given() for _ in range(size)]
    if len(members) < 2 or not all(
        isinstance(member, Predictor) and not isinstance(member, Ensemble) for member in members
    ):
        raise TypeError(
            "An ensemble takes two or more methods, as in Ensemble(GenUQ(net)), that are not "
            f"ensembles themselves. It was given {[type(m).__name__ for m in members]}."
        )
    trainable = [id(p) for member in members for p in member.parameters() if p.requires_grad]
    if len(set(trainable)) < len(trainable):
        raise ValueError("Members share trainable weights. Build a new network for each.")
    return members


@torch.no_grad()
def _fresh_copy(method: Any) -> Any:
    """A copy from another start. Shuffling keeps whatever law the network drew its weights from."""
    twin = copy.deepcopy(method)
    if isinstance(twin, Method) and not twin.outputs.fitted:
        for p in twin.net.parameters():
            if p.requires_grad and not nn.parameter.is_lazy(p) and p.ndim > 1:
                p.copy_(p[torch.randperm(len(p))][:, torch.randperm(p.shape[1])])
    return twin


def _share_between(values: Tensor, chosen: Tensor, whole: Prediction) -> Tensor:
    """The share of the variance that lies between the members, less what chance puts there."""
    scaled = (values - whole.mean).div_(whole.std).masked_fill_(whole.std == 0, 0)
    used, index, counts = chosen.unique(return_inverse=True, return_counts=True)
    sums = scaled.new_zeros(len(used), *scaled.shape[1:]).index_add_(0, index, scaled)
    between = (sums.movedim(0, -1).square() / counts).sum(-1)
    within = (len(chosen) - 1 - between) / max(1, len(chosen) - len(used))
    return (1 - within).clamp(0, 1)
