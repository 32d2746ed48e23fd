"""What every PDE solver shares: the frame of its Pyro model, sampling and summaries."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor

from ..arrays import Array, as_examples, check_whole, joined
from ..infer.bound_loss import SampledLoss
from ..infer.parameters import declare_parameters
from ..infer.sampling import values_only
from ..memory import check_room
from ..methods.base import data_plate
from ..methods.prediction import NUMBERS_KEPT, Prediction
from ..pde import Problem
from ..pde.collocation import Collocation
from ..pde.names import Derivative
from ..pde.terms import Placed
from ..resizable import Resizable
from .noise import ResidualNoise

type Latents = dict[str, Tensor]  # by site
_BLOCK = 2**22  # numbers in one tensor
_DRAWS = 1024  # at a time
_SITES = {"y", "data", "draws", "draw", "chain", "residuals", "weights", "posterior"}


@dataclass(frozen=True)
class Outcome:
    """How a solve went.

    Attributes:
        residuals: The relative residual at the collocation points, stage by stage.
        fresh: The same at points that the solve has not seen.
        error: The estimated relative error of the solution, where the solver has one.
        trouble: Why the solution is not to be trusted, if it is not.
        tolerance_met: Whether ``error`` is within the tolerance.
    """

    residuals: list[float]
    fresh: list[float]
    error: float | None = None
    trouble: str | None = None
    tolerance_met: bool | None = None


class Solver(Resizable, ABC):
    """A :class:`pde.Problem` as a Pyro ``model``, ``guide`` and ``loss``, in float64."""

    kinds: ClassVar[dict[str, type["Solver"]]] = {}  # by class name, for model files
    weight_law: ClassVar[str] = "Bayesian posterior"
    elastic = True
    scales: Tensor  # of each field

    def __init_subclass__(cls) -> None:
        Solver.kinds.setdefault(cls.__name__, cls)

    def __init__(self, problem: Problem) -> None:
        super().__init__()
        if not isinstance(problem, Problem):
            raise TypeError(f"A solver takes a pde.Problem, not a {type(problem).__name__}.")
        if taken := _SITES & set(problem.priors.laws):
            raise ValueError(f"Pyro or ArviZ already use the name {taken}. Rename the parameter.")
        self.problem, self.loss = problem, SampledLoss()
        self.collocation, self.noise = Collocation(problem), ResidualNoise(problem)
        self.register_buffer("scales", torch.ones(len(problem.fields), dtype=torch.float64))

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """The constructor's keyword arguments, as JSON values."""

    @abstractmethod
    def guide(
        self, x: Tensor | None = None, y: Tensor | None = None, field: str | None = None
    ) -> Latents:
        """The Pyro guide."""

    @abstractmethod
    def prior(self) -> Latents:
        """The latent sites that describe the fields."""

    @abstractmethod
    def evaluate(self, latents: Latents, read: Derivative, points: Tensor) -> Tensor:
        """A field or its derivative, ``(..., n)``, for latents ``(..., size)``."""

    @abstractmethod
    def residuals(self, latents: Latents, parameters: Tensor, placed: list[Placed]) -> list[Tensor]:
        """Each term's residual, ``(..., rows, n)``, given ``(..., parameters)``."""

    @abstractmethod
    def residual_law(self, scale: Tensor) -> Any:
        """The law of a vector of residuals."""

    @abstractmethod
    def footprint(self, draws: int) -> int:
        """About how many numbers :meth:`evaluate` keeps in a tensor for each point."""

    def check_ready(self, read: Derivative) -> None:
        """Refuse a request that the solver cannot answer."""

    @property
    def device(self) -> torch.device:
        """Where the solver's tensors are."""
        if self.scales.dtype != torch.float64:
            raise TypeError("A solver needs float64. Build it again, and do not cast it.")
        return self.scales.device

    def model(
        self, x: Tensor | None = None, y: Tensor | None = None, field: str | None = None
    ) -> Tensor | None:
        """The Pyro model. The problem brings all its data, so ``SVI`` needs no arguments.

        Given points ``x``, the site ``"y"`` in a plate ``"data"`` is ``field`` there. Given ``y``
        too, it is observed, with a noise of 1% of the field's size.
        """
        declare_parameters(type(self).__name__, self)
        latents = self.prior()
        values = [pyro.sample(name, law) for name, law in self.problem.priors.laws.items()]
        if poutine.get_mask() is not False:  # Predictive has no use for the likelihood
            empty = self.scales.new_empty(0)
            parameters = torch.stack([v.to(empty) for v in values], -1) if values else empty
            self.observe(latents, parameters)
        if x is None:
            return None
        read, points = self.problem.names.derivative(field), self.checked(x)
        mean = (self.evaluate if torch.is_grad_enabled() else self.at)(latents, read, points)
        mean = mean.squeeze(-2) if mean.ndim > 1 else mean  # the plate's own axis
        with data_plate(len(points)):
            if y is None:
                return pyro.sample("y", dist.Delta(mean))
            size = self.scales[self.problem.fields.index(read.field)]
            size = size / math.prod(map(pow, self.problem.domain.lengths.tolist(), read.orders))
            return pyro.sample(
                "y", dist.Normal(mean, size / 100), obs=self.checked_values(y, points)
            )

    def observe(self, latents: Latents, parameters: Tensor) -> None:
        """The model's observed sites."""
        placed = self.collocation.placed()
        self.noise.observe(placed, self.residuals(latents, parameters, placed), self.residual_law)

    def sample(
        self,
        points: Array,
        num_samples: int = 1000,
        field: str | None = None,
        *,
        seed: int | None = None,
    ) -> Tensor:
        """Draw whole functions, and evaluate each at all the points.

        Args:
            points: ``(n, axes)``, in the domain.
            num_samples: The number of functions.
            field: A field or a derivative, such as ``"u_x"``. By default the first field.
            seed: Fixes the functions. With the same seed and count, the draws of all fields,
                derivatives and parameters belong together.

        Returns:
            ``(num_samples, n)``.
        """
        read, points = self.request(points, field)
        check_whole(num_samples, "num_samples")
        self.check_result(num_samples, points)
        with self.sampling(seed):
            parts = (self.at(each, read, points) for each in self._latent_blocks(num_samples))
            return joined(parts, num_samples, dim=0)

    def predict(
        self,
        points: Array,
        num_samples: int = 1000,
        field: str | None = None,
        *,
        seed: int | None = None,
    ) -> Prediction:
        """Summarise the draws of :meth:`sample` point by point, without keeping them."""
        read, points = self.request(points, field)
        check_whole(num_samples, "num_samples", 2)
        self.check_result(NUMBERS_KEPT, points)
        with self.sampling(seed):
            latents = self._held_latents(num_samples, copies=1)
            blocks = (
                torch.cat([self.at(each, read, part) for each in latents])
                for part in points.split(max(1, _BLOCK // num_samples))
            )
            return Prediction.joined(map(Prediction.from_draws, blocks), len(points))

    def sample_parameters(self, num_samples: int = 1000, *, seed: int | None = None) -> Latents:
        """Draws of the problem's unknown scalars by name, ``(num_samples,)`` each."""
        latents = self.sample_latents(num_samples, seed=seed)
        return {name: latents[name].to(self.device) for name in self.problem.priors.laws}

    def sample_latents(self, num_samples: int = 1000, *, seed: int | None = None) -> Latents:
        """Draws of all the model's latent sites, draws first."""
        self.check_ready(self.problem.names.derivative(None))
        with self.sampling(seed):
            blocks = self._held_latents(num_samples, copies=2)
        return {name: torch.cat([block[name] for block in blocks]) for name in blocks[0]}

    def at(self, latents: Latents, read: Derivative, points: Tensor) -> Tensor:
        """:meth:`evaluate`, a few points at a time."""
        draws = next(iter(latents.values())).shape[:-1]
        blocks = self.point_blocks(points, math.prod(draws))  # Pyro's inspection gives a tuple
        parts = (self.evaluate(latents, read, part) for part in blocks)
        return joined(parts, len(points), dim=len(draws))

    def point_blocks(self, points: Tensor, draws: int) -> tuple[Tensor, ...]:
        """``points`` in parts that keep memory bounded."""
        return points.split(max(1, _BLOCK // self.footprint(draws)))

    def request(self, points: Array, field: str | None) -> tuple[Derivative, Tensor]:
        """What the user asks for, checked."""
        read, points = self.problem.names.derivative(field), self.checked(points)
        self.check_ready(read)
        return read, points

    def check_result(self, count: int, points: Tensor) -> None:
        """Refuse a result of ``count`` numbers for each point, if it cannot fit in memory."""
        what = f"{count:,} numbers for each of {len(points):,} point(s)"
        check_room(8 * int(count) * len(points), self.device, what)

    def checked(self, points: Array) -> Tensor:
        """Points of the domain, on the solver's device."""
        return self.problem.domain.checked(points).to(self.device)

    def checked_values(self, y: Array, points: Tensor) -> Tensor:
        """One value for each point, on the solver's device."""
        values = as_examples(y, "y")
        if values.shape != points.shape[:1]:
            raise ValueError(
                f"Mismatched shapes: y has {tuple(values.shape)}, and needs ({len(points)},), one "
                "value for each point. They are never broadcast."
            )
        return values.to(points)

    def guide_parameters(self, free: Tensor) -> Latents:
        """The guide's sites for the problem's scalars, from their free coordinates."""
        sites = {}
        for name, (value, log_slope) in self.problem.priors.constrained(free).items():
            # A point estimate is the mode in free coordinates, so it too takes the slope.
            sites[name] = pyro.sample(name, dist.Delta(value, log_density=-log_slope))
        return sites

    @contextmanager
    def sampling(self, seed: int | None) -> Iterator[None]:
        """Run the guide for its values alone, unseen by the caller's handlers."""
        with values_only(seed, self.device):
            yield

    def _held_latents(self, count: int, copies: int) -> list[Latents]:
        """All the blocks at once, if so many copies of them fit in memory."""
        blocks = self._latent_blocks(count)
        first = next(blocks)
        size = copies * int(count) * sum(site[0].nbytes for site in first.values())
        check_room(size, self.device, f"The weights of {count:,} draws", "Lower num_samples.")
        return [first, *blocks]

    def _latent_blocks(self, count: int) -> Iterator[Latents]:
        check_whole(count, "num_samples")
        for done in range(0, count, _DRAWS):
            with pyro.plate("draws", min(_DRAWS, count - done), dim=-1):
                latents = self.guide()
            yield latents
