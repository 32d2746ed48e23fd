"""The losses of several methods, in one vectorised pass where that is right and faster."""

from collections.abc import Sequence

import pyro
import torch
from torch import Tensor, nn, vmap
from torch.func import functional_call

from ..infer.batch_norm import batch_norms
from ..infer.offsets import owner
from ..infer.probing import take
from ..infer.routes import attempt
from ..seeding import seeded
from .base import Method

type Batch = tuple[Tensor, Tensor]
_SMALL = 2**18  # numbers in a member's batch, beyond which a CPU gains nothing from stacking


class Together:
    """Gives each member's loss on a batch of its own."""

    def __init__(self, members: Sequence[Method]) -> None:
        self.members = members
        self.losses = nn.ModuleList(m.loss(m.model, m.guide) for m in members)
        self._stacks: dict[tuple[int, ...], bool] = {}
        self._places: list[dict[str, tuple[nn.Module, str]]] = []

    def __call__(self, batches: Sequence[Batch]) -> Tensor:
        """``(members,)``, each summed over its examples."""
        if len(batches) > 1 and len({len(x) for x, _ in batches}) == 1 and self.stacks(*batches[0]):
            with pyro.validation_enabled(False):
                return self._stacked(batches)
        return torch.stack([loss(*b) for loss, b in zip(self.losses, batches, strict=True)])

    def stacks(self, x: Tensor, y: Tensor) -> bool:
        """Whether one pass serves, in the present training and autograd modes."""
        for member in self.members:
            if not member._ready:
                member.prepared(x)
        # A member finds its own route on its first call in a mode, which cannot be under vmap.
        first, builds = self.members[0], sum(member.builds for member in self.members)
        mode = (builds, torch.is_grad_enabled(), *(module.training for module in first.modules()))
        if mode not in self._stacks:
            self._places = [_places(loss) for loss in self.losses]
            small = len(x) * first.work(x) <= _SMALL
            worthwhile = (small or first.device.type != "cpu") and not batch_norms(first.net)
            self._stacks[mode] = worthwhile and self._agrees((take(x, 3), take(y, 3)))
        return self._stacks[mode]

    def _agrees(self, batch: Batch) -> bool:
        """Whether the stacked pass reproduces each member's own, under the same noise."""
        device, own = self.members[0].device, []
        if len({(type(m), str(m.settings()), str(m.net)) for m in self.members}) > 1:
            return False
        for loss in self.losses:
            with seeded(0, device):
                own.append(loss(*batch))
        # Whatever vmap cannot do, it fails at in its own way.
        try:
            with attempt(self.losses, device), seeded(0, device), pyro.validation_enabled(False):
                found = self._stacked([batch] * len(own))
        except Exception:
            return False
        return torch.allclose(found, torch.stack(own), rtol=2e-3)

    def _stacked(self, batches: Sequence[Batch]) -> Tensor:
        stacked = {
            name: torch.stack([getattr(*places[name]) for places in self._places])
            for name in self._places[0]
        }
        x, y = map(torch.stack, zip(*batches, strict=True))

        def one(state: dict[str, Tensor], *batch: Tensor) -> Tensor:
            return functional_call(self.losses[0], state, batch)

        # Members share their noise, which does not bias any one member's gradient.
        return vmap(one, randomness="same")(stacked, x, y)


def _places(module: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    """Where the parameters and real buffers live. Walking the modules at each step is slow."""
    names = [name for name, _ in module.named_parameters()]
    names += [name for name, buffer in module.named_buffers() if buffer.is_floating_point()]
    return {name: owner(module, name) for name in names}
