"""The likelihood-free guide."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoGuide
from pyro.poutine.runtime import get_plates
from torch import Tensor, nn

from ..seeding import forked_rng
from .energy_score import Program
from .generator import LATENT_SIZE, WIDTHS, Generator
from .layout import Latent, current_plates, find_example_plates, find_latents, prior_summary
from .parameters import declare_parameters


class HyperGuide(AutoGuide):
    r"""A guide that generates a model's latent sites from noise: :math:`\theta = g(z)`.

    It has no density, so it trains under :class:`EnergyScore` and refuses an ELBO. What it learns
    is the law of the latent variables from one example to the next, not a Bayesian posterior.

    A site inside an example plate gets a fresh draw from one shared law for each example, so the
    guide serves data of any length. Along any other plate each element has its own law. Sites in
    the same example plates are generated jointly. Two kinds of site are left to the model's
    prior: discrete ones, and per-example ones whose prior depends on the inputs or on other sites.

    The first call must include the observations. It builds the parameters, so make it before
    creating a ``torch.optim`` optimiser.

    Args:
        model: A Pyro model.
        latent_size: The dimension of the noise :math:`z`.
        widths: The generator's hidden widths.
        example_plates: The names of the example plates. By default, every plate that holds an
            observed site.
        create_plates: As for Pyro's autoguides. It saves running the start of the model in each
            call to learn the plates' sizes.

    Example:
        >>> def model(t, y=None):
        ...     with pyro.plate("data", len(t)):
        ...         rate = pyro.sample("rate", dist.LogNormal(0.0, 1.0))
        ...         pyro.sample("y", dist.Delta(torch.exp(-rate * t)), obs=y)
        >>> guide = HyperGuide(model)
        >>> guide(torch.ones(5), torch.rand(5))["rate"].shape
        torch.Size([5])
    """

    def __init__(
        self,
        model: Program,
        *,
        latent_size: int = LATENT_SIZE,
        widths: Sequence[int] = WIDTHS,
        example_plates: Collection[str] | None = None,
        create_plates: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__(model, create_plates=create_plates)
        self.latent_size, self.widths = latent_size, tuple(widths)
        self.example_plates = example_plates
        self.generators = nn.ModuleList([Generator(latent_size, widths)])
        self._groups: dict[tuple[str, ...], list[Latent]] | None = None

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Draw every generated site, given the model's arguments, and return them by name."""
        # Reading the attribute would hand the parameters over to the global param store.
        generators: Any = self._modules["generators"]
        if self._groups is None:
            with _aside(generators):
                self._groups = self._setup(generators, args, kwargs)
        declare_parameters(self._pyro_name, generators)
        plates = self._plates(generators, args, kwargs)
        values = {}
        for (names, latents), generator in zip(self._groups.items(), generators, strict=False):
            with ExitStack() as stack:
                for name in names:
                    stack.enter_context(plates[name])
                zero = generator.loc.new_zeros(self.latent_size)
                noise = pyro.sample(
                    f"_{latents[0].name}_noise",
                    dist.Normal(zero, zero + 1, validate_args=False).to_event(1),
                    infer={"is_auxiliary": True},
                )
                if not names and any(latent.free_shape for latent in latents):
                    self._check_predictive(generators, args, kwargs)
                parts = generator(noise).split([latent.size for latent in latents], -1)
                for latent, part in zip(latents, parts, strict=True):
                    values[latent.name] = _sample(latent, part, plates)
        return values

    def _setup(
        self, generators: Any, args: Any, kwargs: Any
    ) -> dict[tuple[str, ...], list[Latent]]:
        if self.example_plates is None:
            self.example_plates = find_example_plates(self.model, args, kwargs)
        found = find_latents(self.model, args, kwargs, self.example_plates)
        groups: dict[tuple[str, ...], list[Latent]] = {}
        for latent, _ in found:
            groups.setdefault(latent.example_plates, []).append(latent)
            self._prototype_frames |= {frame.name: frame for frame in latent.other_plates}
        while len(generators) < len(groups):
            generators.append(Generator(self.latent_size, self.widths))
        for plates, generator in zip(groups, generators, strict=False):
            if not len(generator.loc):
                priors = [
                    prior_summary(*pair) for pair in found if pair[0].example_plates == plates
                ]
                generator.build(*map(torch.cat, zip(*priors, strict=True)))
        return groups

    def _plates(self, generators: nn.Module, args: Any, kwargs: Any) -> dict[str, pyro.plate]:
        plates = dict(self._create_plates(*args, **kwargs))
        names = {name for group in self._groups or () for name in group}
        if self.create_plates is not None:
            names -= plates.keys()
        if names:
            # Examples share one law, so the model alone decides which of them it takes.
            with _aside(generators):
                for name, frame in current_plates(self.model, args, kwargs, names).items():
                    plates[name] = pyro.plate(name, frame.size, dim=frame.dim)
        return plates

    def _check_predictive(self, generators: nn.Module, args: Any, kwargs: Any) -> None:
        """Refuse the one case where Pyro lines a global vector's draws up with the examples."""
        outer = [frame for frame in get_plates() if frame.name == "_num_predictive_samples"]
        if not outer or not self.example_plates:
            return
        with _aside(generators):
            frames = current_plates(self.model, args, kwargs, self.example_plates).values()
        if any((frame.dim, frame.size) == (outer[0].dim, outer[0].size) for frame in frames):
            raise ValueError(
                "With a vector latent outside the data plate and num_samples equal to the number "
                "of examples, Predictive(parallel=True) mistakes draws for examples. Use "
                "parallel=False, or move the site into the data plate."
            )

    def __getstate__(self) -> dict[str, Any]:
        # AutoGuide's version drops the model, from the original as well as from the copy.
        return self.__dict__ | {"master": None}


class _Implicit(dist.Delta):
    """A draw whose density is unknown."""

    def expand(self, batch_shape: Any, _instance: Any = None) -> Any:
        return _Implicit(self.v.expand((*batch_shape, *self.event_shape)), event_dim=self.event_dim)

    def log_prob(self, x: Tensor) -> Tensor:
        raise ValueError(
            "HyperGuide has no density, so an ELBO such as Trace_ELBO is meaningless for it. "
            "Train it with pyro_genuq.EnergyScore, or with a method's own .loss."
        )


def _sample(latent: Latent, flat: Tensor, plates: dict[str, pyro.plate]) -> Tensor:
    with ExitStack() as stack:
        free = latent.arrange(flat)
        value = latent.transform(free)
        event_dim = value.ndim - (free.ndim - len(latent.free_shape))
        if latent.other_plates:
            for frame in latent.other_plates:
                stack.enter_context(plates[frame.name])
            for frame in latent.other_plates:
                if len(plates[frame.name].indices) != frame.full_size:
                    indices = plates[frame.name].indices.to(value.device)
                    value = value.index_select(frame.dim - event_dim, indices)
        return pyro.sample(latent.name, _Implicit(value, event_dim=event_dim))


@contextmanager
def _aside(module: nn.Module) -> Iterator[None]:
    """Run the model to look at it, unseen by handlers, autograd and the random stream."""
    with poutine.block(), torch.no_grad(), forked_rng(next(module.parameters()).device):
        yield
