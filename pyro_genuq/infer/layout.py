"""Reading a Pyro model: which latent sites a guide can generate, and in which plates."""

import math
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from pyro.poutine.indep_messenger import CondIndepStackFrame as Frame
from pyro.poutine.messenger import Messenger, unwrap
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import Transform, biject_to

from .energy_score import Program, Site, is_observation, sample_sites


@dataclass(frozen=True)
class Latent:
    """One generated site, as seen by a single example."""

    name: str
    example_plates: tuple[str, ...]
    other_plates: tuple[Frame, ...]
    batch_shape: tuple[int, ...]  # 1 along the example plates, full size along the others
    free_shape: tuple[int, ...]  # of one unconstrained event
    transform: Transform

    @property
    def size(self) -> int:
        return math.prod(self.batch_shape + self.free_shape)

    def arrange(self, flat: Tensor) -> Tensor:
        """Turn ``(*plates, size)`` into the site's unconstrained shape, plate by plate."""
        if math.prod(self.batch_shape) == 1 and flat.ndim > len(self.batch_shape):
            return flat.reshape(flat.shape[:-1] + self.free_shape)
        rank = max(flat.ndim - 1, len(self.batch_shape))
        outer, own = (
            (1,) * (rank - len(s)) + tuple(s) for s in (flat.shape[:-1], self.batch_shape)
        )
        order = [axis + half for axis in range(rank) for half in (0, rank)]
        woven = flat.reshape(*outer, *own, -1).permute(*order, -1)
        return woven.reshape(
            tuple(a * b for a, b in zip(outer, own, strict=True)) + self.free_shape
        )


def find_example_plates(model: Program, args: Any, kwargs: Any) -> set[str]:
    """The plates that hold an observed site."""
    for program in (model, unwrap(model)):  # poutine.block(expose=...) hides the observations
        observed = [s for s in sample_sites(program, args, kwargs).values() if is_observation(s)]
        if observed:
            return {frame.name for site in observed for frame in _frames(site)}
    raise ValueError(
        "HyperGuide found no observed site, so it cannot tell data from latent variables. "
        "Make its first call with the observations, as in training."
    )


def find_latents(
    model: Program, args: Any, kwargs: Any, example_plates: Collection[str]
) -> list[tuple[Latent, Site]]:
    """The sites to generate, each with its record from one run of the model."""
    first, second = (sample_sites(model, args, kwargs) for _ in range(2))
    found = []
    for name, site in first.items():
        if site["is_observed"] or site_is_subsample(site) or site["fn"].support.is_discrete:
            continue
        local = [frame for frame in _frames(site) if frame.name in example_plates]
        if local and _is_conditional(site, second.get(name, site), local):
            continue
        others = tuple(frame for frame in _frames(site) if frame not in local)
        batch_shape = list(site["fn"].batch_shape)
        for frame in _frames(site):
            batch_shape[frame.dim] = 1 if frame in local else frame.full_size
        transform = biject_to(site["fn"].support)
        free_shape = tuple(transform.inverse_shape(site["fn"].event_shape))
        plates = tuple(sorted(frame.name for frame in local))
        found.append(
            (Latent(name, plates, others, tuple(batch_shape), free_shape, transform), site)
        )
    return found


def prior_summary(latent: Latent, site: Site) -> tuple[Tensor, Tensor]:
    """The prior's centre and a step size for each unconstrained entry of a site."""
    draws = latent.transform.inv(site["fn"].sample((max(32, 2**12 // site["value"].numel()),)))
    for axis, size in enumerate(latent.batch_shape, start=1):
        if draws.shape[axis] != size:  # examples, or a subsample: all alike
            draws = draws.narrow(axis, 0, 1)
    ordered = draws.sort(0).values
    low, loc, high = (ordered[int(len(draws) * level)] for level in (0.16, 0.5, 0.84))
    # A vague prior says nothing about the size of a useful step, and would make it huge.
    scale = torch.minimum((high - low) / 2, loc.abs().clamp_min(1))
    shape = latent.batch_shape + latent.free_shape
    return loc.expand(shape).flatten(), scale.expand(shape).flatten()


def current_plates(
    model: Program, args: Any, kwargs: Any, names: Collection[str]
) -> dict[str, Frame]:
    """The named plates for these arguments. The model stops as soon as it has shown them all."""
    with suppress(_Seen), _PlateWatcher(names) as watcher:
        model(*args, **kwargs)
    return watcher.frames


class _Seen(Exception):
    pass


class _PlateWatcher(Messenger):
    def __init__(self, names: Collection[str]) -> None:
        super().__init__()
        self.names = names
        self.frames: dict[str, Frame] = {}

    def _pyro_sample(self, msg: Site) -> None:
        self.frames |= {frame.name: frame for frame in _frames(msg) if frame.name in self.names}
        if len(self.frames) == len(self.names):
            raise _Seen


def _frames(site: Site) -> list[Any]:
    return [frame for frame in site["cond_indep_stack"] if frame.vectorized]


def _is_conditional(site: Site, again: Site, frames: list[Any]) -> bool:
    """Whether a prior differs between examples, or between two runs of the model."""
    value, event_dims = site["value"], len(site["fn"].event_shape)
    for frame in frames:
        value = value.narrow(frame.dim - event_dims, 0, 1)
    try:
        densities = torch.stack([site["fn"].log_prob(value), again["fn"].log_prob(value)])
    except ValueError:  # outside another example's support
        return True
    first = densities[:1]
    for frame in frames:
        first = first.narrow(frame.dim, 0, 1)
    return not torch.allclose(densities, first)
