"""Running any network with different weights for every draw of every example.

No single way is both fast and general. The routes below are tried in order of speed, and the
first that reproduces the plain definition on a few examples is kept.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import dropwhile

import torch
from pyro.ops.provenance import detach_provenance, get_provenance, track_provenance
from torch import Tensor, nn, vmap
from torch.nn.modules.batchnorm import _BatchNorm

from ..distances import full_precision
from ..seeding import forked_rng
from .batch_norm import batch_norms, noiseless_statistics
from .broadcast import Broadcast
from .offsets import call_with_offsets, find_slots, is_sparse, replaced_forward, slots_by_layer
from .probing import evaluating, layer_calls, take, trial, widest_downstream, widest_layer

type Route = Callable[[Tensor, Tensor], Tensor]


class OffsetRunner:
    """Computes ``net(x[i])`` with ``offsets[k, i]`` added to the weights at ``positions``.

    In training mode the draws of an example share the network's own noise, such as its dropout
    masks. That noise is gone at prediction time, so it must not pass for predictive spread.
    BatchNorm behind a generated weight takes its statistics from a further pass without offsets.
    """

    def __init__(self, net: nn.Module, positions: Tensor, x: Tensor) -> None:
        self.net, self.positions = net, positions
        self.slots = find_slots(net, positions)
        self.layers = slots_by_layer(net, self.slots)
        calls = layer_calls(net, x)
        self.axes = {call.layer: call.example_axis for call in calls}
        self._broadcast = Broadcast.of(net, self.slots, calls)
        self._norms = [module for module in net.modules() if isinstance(module, _BatchNorm)]
        self._reached = self._reached_layers()
        self._modules = list(net.modules())
        self._routes: dict[tuple[int, ...], Route] = {}

    def __call__(self, x: Tensor, offsets: Tensor, independent: bool = True) -> Tensor:
        """Map ``(examples, ...)`` and ``(draws, examples, size)`` to ``(draws, examples, ...)``.

        Without ``independent``, the slowest route may give every example the first one's offsets.
        A score of each example alone has the same expectation either way.
        """
        if len(x) == 1:  # a batch of one breaks BatchNorm and squeeze()
            return self(torch.cat([x, x]), offsets.expand(-1, 2, -1), independent=False)[:, :1]
        route = self.route(x)
        if route == self._one_by_one and (not independent or offsets.stride(1) == 0):
            route = self._shared_by_batch
        # vmap drops the marks by which render_model follows a site's value.
        outputs = self._run(route, x, detach_provenance(offsets))
        return track_provenance(outputs, get_provenance(offsets))

    def route(self, x: Tensor) -> Route:
        """The fastest route that is right in the present training and autograd modes."""
        direct = self._broadcast if self._broadcast and self._broadcast.applies() else None
        lowered = torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu")
        modes = (module.training for module in self._modules)
        if (
            mode := (x.ndim, not direct, lowered, torch.is_grad_enabled(), *modes)
        ) not in self._routes:
            self._routes[mode] = self._choose(take(x, 3), direct)
        return self._routes[mode]

    def footprint(self, x: Tensor) -> int:
        """About how many numbers one draw of one example keeps in memory at a time."""
        copies = sum(
            self.net.get_parameter(slot.names[0]).numel()
            for slot in self.slots
            if not is_sparse(self.net, slot)
        )
        return copies + widest_layer(self.net, x, self._reached)

    def shared_footprint(self, x: Tensor) -> int:
        """The part of :meth:`footprint` that no offset reaches, which all draws of it share."""
        widest = widest_layer(self.net, x, self._reached)
        varied = widest_downstream(self.net, x, [slot.names[0] for slot in self.slots])
        # Steps between layers go unseen, so allow for some.
        return widest - min(widest, max(3 * varied, widest // 16))

    def _reached_layers(self) -> set[nn.Module]:
        """The layers that may see an offset: all but those that return before the first one."""
        leaves = all(layer in self.axes and not list(layer.children()) for layer in self.layers)
        return set(dropwhile(lambda layer: leaves and layer not in self.layers, self.axes))

    def _leaks(self) -> bool:
        return bool(self._norms) and not self._reached.isdisjoint(batch_norms(self.net))

    def _run(self, route: Route, x: Tensor, offsets: Tensor) -> Tensor:
        with noiseless_statistics(self.net, x) if self._leaks() else nullcontext():
            return route(x, offsets)

    def _choose(self, x: Tensor, direct: Broadcast | None) -> Route:
        routes: list[Route] = [
            partial(self._whole_net, linear=True),
            partial(self._whole_net, linear=False),
            partial(self._each_layer, vectorized=True),
            partial(self._each_layer, vectorized=False),
        ]
        if batch_norms(self.net) and not self._leaks():
            del routes[:2]
        if direct:
            routes.insert(0, direct)
        with attempt(self.net, x.device):
            real = next(self.net.parameters()).real
            offsets = 0.1 * torch.randn(2, len(x), len(self.positions)).to(real)
            with torch.no_grad(), evaluating(self.net), full_precision(x):
                plain = self.net(x.clone())
                rows = [
                    self._run(self._shared_by_batch, x, offsets[:, i:])[:, i] for i in range(len(x))
                ]
            truth = torch.stack(rows, 1)
            tolerance = 0.01 * (truth - plain).abs().max() + 1e-5 * plain.abs().max()
            for route in routes:
                # Whatever a route cannot do, it fails at in its own way.
                try:
                    with evaluating(self.net), full_precision(x):
                        found = self._run(route, x, offsets)
                    if found.shape == truth.shape and (found - truth).abs().max() <= tolerance:
                        self._run(route, x, offsets)
                        return route
                except Exception:
                    continue
        return self._one_by_one

    def _whole_net(self, x: Tensor, offsets: Tensor, linear: bool) -> Tensor:
        """Map the network over examples and draws. What no offset reaches is computed once."""

        def one(example: Tensor, own: Tensor) -> Tensor:
            return call_with_offsets(
                self.net, self.slots, own, example[None].clone(), linear=linear
            )[0]

        draws = vmap(one, in_dims=(None, 0), randomness="same")
        return vmap(draws, in_dims=(0, 1), out_dims=1, randomness="different")(x, offsets)

    def _each_layer(self, x: Tensor, offsets: Tensor, vectorized: bool) -> Tensor:
        """Run the whole batch, as BatchNorm and LSTM need, and map only the generated layers."""

        def draw(own: Tensor) -> Tensor:
            with ExitStack() as stack:
                for layer in self.layers:
                    forward = partial(self._layer_forward, layer, own)
                    stack.enter_context(replaced_forward(layer, forward))
                return self.net(x.clone())

        return (
            vmap(draw, randomness="same")(offsets)
            if vectorized
            else looped(self.net, draw, offsets)
        )

    def _layer_forward(self, layer: nn.Module, offsets: Tensor, given: Tensor) -> Tensor:
        def one(example: Tensor, own: Tensor) -> Tensor:
            return call_with_offsets(layer, self.layers[layer], own, example, linear=True)

        axis = self.axes[layer]
        if axis is None:
            raise LookupError("The layer's input has no axis of examples.")
        # The examples may be folded together with other axes, as by x.reshape(-1, channels).
        examples = given.unflatten(axis, (len(offsets), -1))
        with replaced_forward(layer, None):
            return vmap(one, (axis, 0), axis)(examples, offsets).flatten(axis, axis + 1)

    def _shared_by_batch(self, x: Tensor, offsets: Tensor) -> Tensor:
        """One call a draw, under the first example's offsets."""
        return looped(
            self.net,
            lambda own: call_with_offsets(self.net, self.slots, own[0], x.clone()),
            offsets,
        )

    def _one_by_one(self, x: Tensor, offsets: Tensor) -> Tensor:
        """One call for each draw of each example. It always works."""
        return torch.stack(
            [self._shared_by_batch(x[[i, i]], offsets[:, i:])[:, 0] for i in range(len(x))], 1
        )


def looped(net: nn.Module, draw: Callable[[Tensor], Tensor], offsets: Tensor) -> Tensor:
    """``vmap(draw, randomness="same")(offsets)`` as a plain loop."""
    outputs = []
    for own in offsets[:-1]:
        with forked_rng(offsets.device) if net.training else nullcontext():
            outputs.append(draw(own))
    return torch.stack([*outputs, draw(offsets[-1])])


@contextmanager
def attempt(net: nn.Module, device: torch.device) -> Iterator[None]:
    """A :func:`trial` in which ``vmap`` raises where it would fall back on a slow loop."""
    with trial(net, device), warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*performance drop")
        yield
