"""Physics-informed neural networks, plain and Bayesian."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

from ..arrays import check_whole
from ..infer.parameters import declare_parameters
from ..pde import Problem
from ..pde.collocation import Collocation
from ..pde.names import Derivative
from ..pde.terms import Placed
from ..pde.units import estimate_units, rms, row_units
from .base import Latents, Solver
from .check import relative_residual
from .network import FieldNetwork

_FIRST_NOISE = 0.1  # where it is learned, as a relative error in the fields
_NOISE = 1e-3  # where it is not
_FIRST_SPREAD = 1e-3  # of each weight under the guide


class NeuralSolver(Solver):
    """A network's weights under a standard normal prior, with normal residuals."""

    centre: Tensor
    spread: Tensor

    def __init__(
        self, problem: Problem, hidden: Sequence[int], collocation_points: int, noise: float | None
    ) -> None:
        super().__init__(problem)
        for name, value in (
            ("collocation_points", collocation_points),
            ("hidden", min(hidden, default=0)),
        ):
            check_whole(value, name)
        self.hidden, self.collocation_points = tuple(hidden), collocation_points
        units = estimate_units(problem, self.device)
        self.net = FieldNetwork(problem, units, hidden)
        self.scales.copy_(self.net.scales)
        self.free = nn.Parameter(torch.zeros_like(problem.priors.centre), bool(len(problem.priors)))
        self.register_buffer("centre", problem.priors.centre.clone())
        self.register_buffer("spread", problem.priors.spread.clone())
        pairs = zip(problem.terms, units.linear, strict=True)
        fixed = [
            1.0 if first.noise else None if first.noise is None else noise
            for first, *_ in problem.noise_groups
        ]
        self.noise.set(
            [row_units(term, state, units.wavenumbers, units.scales) for term, state in pairs],
            [scale or _FIRST_NOISE for scale in fixed],
            [scale is None for scale in fixed],
        )
        self.draw_points(self.collocation)
        with torch.no_grad():
            for each, values in zip(*self._at_mean(self.collocation), strict=True):
                each.check_finite(each.residual(values, problem.priors.values(self.centre)))

    def draw_points(self, collocation: Collocation) -> None:
        """Fill ``collocation`` with fresh points."""
        axes = len(self.problem.domain.axes)
        per_face = math.ceil(2 * self.collocation_points ** (1 - 1 / axes))
        collocation.draw(self.collocation_points, [per_face] * axes)

    @torch.no_grad()
    def misfit(self, collocation: Collocation) -> float:
        """The relative residual of the network's own weights at these points."""
        parameters = self.problem.priors.values(self.centre + self.spread * self.free)
        scales = dict(zip(self.problem.fields, self.scales.tolist(), strict=True))
        return relative_residual(self.problem, *self._at_mean(collocation), parameters, scales)

    @torch.no_grad()
    def excess_misfit(self) -> float:
        """The most that any data miss the network by, in units of the noise stated for them."""
        parameters = self.problem.priors.values(self.centre + self.spread * self.free)
        pairs = zip(*self._at_mean(self.collocation), strict=True)
        misses = [
            float(rms(p.residual(v, parameters))) / p.term.noise for p, v in pairs if p.term.noise
        ]
        return max(misses, default=0.0)

    def anneal(self, progress: float) -> None:
        """Adapt the model to the share of a fit that is done. At 1 it is the true model."""

    def distrust(self) -> None:
        """Widen the error bars, if there are any, after a solve that failed."""

    def prior(self) -> Latents:
        zeros = self.scales.new_zeros(sum(layer.numel() for layer in self.net.layers))
        return {"weights": pyro.sample("weights", self.residual_law(zeros + 1))}

    def evaluate(self, latents: Latents, read: Derivative, points: Tensor) -> Tensor:
        values: Tensor = self.net(latents["weights"], [read], points)
        return values[..., 0, :]

    def residuals(self, latents: Latents, parameters: Tensor, placed: list[Placed]) -> list[Tensor]:
        shape, found = latents["weights"].shape[:-1], []
        rows = parameters.expand(*shape, -1).reshape(math.prod(shape), parameters.shape[-1])
        for each in placed:
            reads = self.net(latents["weights"], each.term.reads, each.points)
            pairs = zip(reads.reshape(-1, *reads.shape[-2:]), rows, strict=True)
            stacked = torch.stack([each.residual(*pair) for pair in pairs])
            found.append(stacked.reshape(shape + stacked.shape[1:]))
        return found

    def residual_law(self, scale: Tensor) -> Any:
        return dist.Normal(scale.new_zeros(()), scale, validate_args=False).to_event(1)

    def footprint(self, draws: int) -> int:
        return draws * sum(self.hidden)

    def settings(self) -> dict[str, Any]:
        return {"hidden": self.hidden, "collocation_points": self.collocation_points}

    def _mean(self) -> Tensor:
        return torch.cat([self.net.weights(), self.free])

    def _sites(self, vector: Tensor, log_density: Tensor | float = 0.0) -> Latents:
        weights, free = vector.tensor_split([vector.shape[-1] - len(self.free)], -1)
        law = dist.Delta(weights, log_density, event_dim=1)
        sites = {"weights": pyro.sample("weights", law)}
        return sites | self.guide_parameters(self.centre + self.spread * free)

    def _at_mean(self, collocation: Collocation) -> tuple[list[Placed], list[Tensor]]:
        placed = collocation.placed()
        return placed, [self.net(self.net.weights(), p.term.reads, p.points) for p in placed]


class PINN(NeuralSolver):
    """A physics-informed neural network (Raissi et al., 2019): one estimate, with no error bars.

    Args:
        problem: What to solve.
        hidden: The widths of the hidden layers.
        collocation_points: How many points enforce the equation.

    Example:
        >>> from pyro_genuq import pde
        >>> decay = pde.Problem(pde.Box(t=(0, 1)), lambda s: s.u_t + s.u)
        >>> PINN(decay).sample([[0.5]], 3).shape
        torch.Size([3, 1])
    """

    weight_law = "point estimate, not a Bayesian posterior"

    def __init__(
        self,
        problem: Problem,
        *,
        hidden: Sequence[int] = (32, 32, 32),
        collocation_points: int = 1000,
    ) -> None:
        super().__init__(problem, hidden, collocation_points, None)

    def guide(
        self, x: Tensor | None = None, y: Tensor | None = None, field: str | None = None
    ) -> Latents:
        """The Pyro guide: a point mass."""
        declare_parameters(type(self).__name__, self)
        return self._sites(self._mean())

    def evaluate(self, latents: Latents, read: Derivative, points: Tensor) -> Tensor:
        weights = latents["weights"]
        if weights.ndim == 2 and not weights.stride(0):  # one draw, repeated
            return super().evaluate({"weights": weights[0]}, read, points).expand(len(weights), -1)
        return super().evaluate(latents, read, points)


class BayesianPINN(NeuralSolver):
    """A PINN with a variational posterior over its weights (Yang, Meng and Karniadakis, 2021).

    Args:
        problem: What to solve.
        guide: ``"mean_field"`` is an independent normal for each weight. ``"flow"`` passes those
            through a zuko coupling flow, which can correlate them.
        noise: The scale of the residuals, as a relative error in the fields. It is not learned,
            since the ELBO of so many weights would rather call the whole forcing noise. By
            default 0.001, times the root of ``collocation_points`` in an inverse problem.
        hidden: The widths of the hidden layers.
        collocation_points: How many points enforce the equation.

    Example:
        >>> from pyro_genuq import pde
        >>> decay = pde.Problem(pde.Box(t=(0, 1)), lambda s: s.u_t + s.u)
        >>> BayesianPINN(decay, guide="flow").predict([[0.5]]).std.shape
        torch.Size([1])
    """

    def __init__(
        self,
        problem: Problem,
        *,
        guide: Literal["mean_field", "flow"] = "mean_field",
        noise: float | None = None,
        hidden: Sequence[int] = (32, 32, 32),
        collocation_points: int = 1000,
    ) -> None:
        if guide not in ("mean_field", "flow"):
            raise ValueError(f"Unknown guide {guide!r}. Choose 'mean_field' or 'flow'.")
        if noise is None:
            # With unknowns, all the residuals together must not outvote the data.
            noise = _NOISE * (1 if problem.is_forward else max(1, collocation_points) ** 0.5)
        if not 0 < noise < math.inf:
            raise ValueError(f"noise must be a positive number, not {noise}.")
        super().__init__(problem, hidden, collocation_points, noise)
        self.relative_noise = noise
        self.log_spread = nn.Parameter(torch.zeros_like(self._mean()))
        self.flow = _coupling_flow(len(self.log_spread)) if guide == "flow" else None

    def guide(
        self, x: Tensor | None = None, y: Tensor | None = None, field: str | None = None
    ) -> Latents:
        """The Pyro guide."""
        declare_parameters(type(self).__name__, self)
        infer: Any = {"is_auxiliary": True}
        white = pyro.sample(
            "posterior", self.residual_law(torch.ones_like(self.log_spread)), infer=infer
        )
        log_spread = self.log_spread + math.log(_FIRST_SPREAD)
        log_slope = log_spread.sum() + self.spread.log().sum()
        if self.flow is not None:
            white, bend = self.flow().call_and_ladj(white)
            log_slope = log_slope + bend
        vector = self._mean() + log_spread.exp() * white
        return self._sites(vector, -log_slope.expand(vector.shape[:-1]))

    @torch.no_grad()
    def anneal(self, progress: float) -> None:
        # Under a small noise from the start, the data could not move the parameters.
        if self.problem.noise_groups[0][0].noise == 0:
            excess = max(0, 1 - 2 * progress) * max(0, math.log(_FIRST_NOISE / self.relative_noise))
            self.noise.log_scales[0].fill_(math.log(self.relative_noise) + excess)

    @torch.no_grad()
    def distrust(self) -> None:
        end = len(self.log_spread) - len(self.free)
        self.log_spread[end - self.net.layers[-1].numel() :].clamp_min_(-math.log(_FIRST_SPREAD))

    def settings(self) -> dict[str, Any]:
        guide = "mean_field" if self.flow is None else "flow"
        return super().settings() | {"guide": guide, "noise": self.relative_noise}


def _coupling_flow(size: int) -> nn.Module:
    import zuko  # slow to import, and only this guide needs it

    flow = zuko.flows.NICE(size, transforms=2, hidden_features=(16,), activation=nn.Tanh).transform
    for layer in flow.transforms:  # start near the identity
        for parameter in layer.hyper[-1].parameters():
            parameter.data *= 0.01
    double: nn.Module = flow.double()
    return double
