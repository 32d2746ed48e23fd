"""The Q-EP solver, as a Pyro model and guide."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor, nn

from ..arrays import Array
from ..infer.parameters import declare_parameters
from ..methods.prediction import LEVELS, Prediction
from ..pde import Problem
from ..pde.names import Derivative
from ..pde.terms import Placed
from ..pde.units import estimate_units
from ..solvers.base import Latents, Outcome, Solver
from .basis import KERNELS, Basis
from .distribution import MultivariateQExponential, marginal_quantiles
from .errors import Check
from .level import Level, Setup
from .likelihood import Pointwise, joint
from .refine import refine, untrained
from .settings import Settings
from .system import System, column_slices
from .verdict import verdict


class QEP(Solver):
    r"""Solves a PDE, forward or inverse, with a sparse variational q-exponential process.

    Each field is a q-exponential process, given by its whitened values at inducing points. The
    residuals, linearised at the guide's mean, are observed to be zero (Yu and Lan, 2025).
    :func:`fit` chooses whatever is left as ``None``.

    Args:
        problem: What to solve.
        q: The exponent. 2 gives a Gaussian process.
        likelihood: ``"joint"`` is one q-exponential vector. ``"pointwise"`` gives each residual its
            own tails, which for ``q < 2`` resists outliers in the data.
        kernel: ``"rbf"``, ``"matern72"`` or ``"matern52"``. By default RBF, and Matern 7/2 for an
            unknown coefficient.
        tolerance: :func:`fit` refines until the estimated relative error is below this, or its
            budget of inducing points is spent.
        inducing_points: How many each field has, in place of that budget and the tolerance.
        collocation_points: How many points enforce the equation.
        boundary_points: How many enforce each condition on each of its faces.
        lengthscale: One, or one for each axis, in the axes' units.
        amplitude: The prior scale of the fields, which then have prior mean zero.
        noise: The scale of the residuals in their own units, or a pair for the equation and for the
            conditions.

    Example:
        >>> import pyro_genuq as gq
        >>> start = gq.pde.Condition(lambda s: s.u - 1, on="t_min")
        >>> solver = QEP(gq.pde.Problem(gq.pde.Box(t=(0, 1)), lambda s: s.u_t - s.u, [start]))
        >>> history = gq.fit(solver, seed=0)
        >>> round(solver.predict([[1.0]]).mean.item(), 5)
        2.71828
    """

    shift: nn.Parameter
    log_spread: nn.Parameter
    mixing: nn.Parameter
    anchor: Tensor
    root: Tensor
    stride: Tensor  # 0 once fit has set the anchor
    powers: Tensor

    def __init__(
        self,
        problem: Problem,
        q: float = 1.0,
        *,
        likelihood: Literal["joint", "pointwise"] = "joint",
        kernel: Literal["rbf", "matern72", "matern52"] | None = None,
        tolerance: float = 1e-7,
        inducing_points: int | None = None,
        collocation_points: int | None = None,
        boundary_points: int | None = None,
        lengthscale: float | Sequence[float] | None = None,
        amplitude: float | None = None,
        noise: float | Sequence[float] | None = None,
    ) -> None:
        super().__init__(problem)
        counts = inducing_points, collocation_points, boundary_points
        self.options = Settings(
            q, likelihood, kernel, tolerance, *counts, lengthscale, amplitude, noise
        )
        self.options.check(problem)
        self.q = float(q)
        for read in {read for term in problem.terms for read in term.reads}:
            self._check_smoothness(read)
        for name in ("anchor", "root", "stride", "powers"):
            self.register_buffer(name, self.scales.new_empty(0))
        with self.sampling(seed=0):
            level, distance = untrained(self._setup())
            self._adopt(level, level.solution.root, stride=max(1.0, distance))

    @property
    def bases(self) -> dict[str, Basis]:
        """Each field's kernel and inducing points, in the unit box."""
        return dict(zip(self.problem.solved_first, self.processes, strict=True))  # type: ignore[arg-type]

    def prior(self) -> Latents:
        sites = {}
        for (field, basis), power in zip(self.bases.items(), self.powers, strict=True):
            with poutine.scale(scale=power):
                law = joint(self.anchor.new_ones(len(basis)), self.q)
                sites[f"weights.{field}"] = pyro.sample(f"weights.{field}", law)
        return sites | self._spare_sites()

    def guide(
        self, x: Tensor | None = None, y: Tensor | None = None, field: str | None = None
    ) -> Latents:
        """The Pyro guide: one q-exponential law over all the fields' weights and the parameters."""
        declare_parameters(type(self).__name__, self)
        infer: Any = {"is_auxiliary": True}
        vector = (
            self.anchor + pyro.sample("posterior", self._posterior(), infer=infer) @ self.root.T
        )
        log_density = -self.root.diagonal().abs().log().sum().expand(vector.shape[:-1])
        sites = {}
        for name, at in column_slices(self.bases).items():
            law = dist.Delta(vector[..., at], log_density, event_dim=1)
            sites[f"weights.{name}"], log_density = (
                pyro.sample(f"weights.{name}", law),
                0 * log_density,
            )
        return sites | self._spare_sites() | self.guide_parameters(vector[..., at.stop :])

    def residuals(self, latents: Latents, parameters: Tensor, placed: list[Placed]) -> list[Tensor]:
        system, mean = System(self.problem, self.bases, placed), self._mean().detach()
        weights = torch.cat([latents[f"weights.{field}"] for field in self.bases], -1)
        amplitudes = self._amplitudes()[: weights.shape[-1]]
        with torch.no_grad():
            centres = system.values(amplitudes * mean[: len(amplitudes)])
        centre, found = self.problem.priors.values(mean[system.free]), []
        for each, values, reads in zip(
            placed, system.values(amplitudes * weights), centres, strict=True
        ):
            linear = each.linearised(reads, centre)
            by_read = (linear.by_read * (values - reads)[..., None, :, :]).sum(-2)
            by_parameter = (linear.by_parameter * (parameters - centre)[..., None, :, None]).sum(-2)
            found.append(linear.residual + by_read + by_parameter)
        return found

    def residual_law(self, scale: Tensor) -> Any:
        return (Pointwise if self.options.likelihood == "pointwise" else joint)(scale, self.q)

    def evaluate(self, latents: Latents, read: Derivative, points: Tensor) -> Tensor:
        self._check_smoothness(read)
        basis, own = self.bases[read.field], self._mean()[column_slices(self.bases)[read.field]]
        mean, features = basis.expansion(read, points, own)
        spare = basis.spare_amplitude * latents[f"spare_weights.{read.field}"]
        return mean + torch.cat([latents[f"weights.{read.field}"] - own, spare], -1) @ features.T

    def predict(
        self,
        points: Array,
        num_samples: int = 1000,
        field: str | None = None,
        *,
        seed: int | None = None,
    ) -> Prediction:
        """The law of :meth:`sample` at each point, in closed form: it draws nothing.

        Args:
            points: ``(n, axes)``, in the domain.
            num_samples: Unused.
            field: A field or a derivative, such as ``"u_x"``. By default the first field.
            seed: Unused.
        """
        if isinstance(num_samples, str):
            raise TypeError(f"Name the field by keyword, as in field={num_samples!r}.")
        read, points = self.request(points, field)
        basis, at = self.bases[read.field], column_slices(self.bases)[read.field]
        with self.sampling(None):
            own, root = self._mean()[at], self.root[at]
            if self.mixing.any() or self.log_spread.any():
                root = root @ self._mixing()
            standard = points.new_tensor(marginal_quantiles(self.q, len(self.anchor), LEVELS))

            def summary(part: Tensor) -> Prediction:
                mean, features = basis.expansion(read, part, own)
                spare = basis.spare_amplitude * features[:, len(basis) :].norm(dim=1)
                std = (features[:, : len(basis)] @ root).norm(dim=1).hypot(spare)
                return Prediction(mean, std, mean + standard[:, None] * std)

            return Prediction.joined(map(summary, self.point_blocks(points, 1)), len(points))

    def solve(self, on_level: Callable[[], Any] = lambda: None) -> Outcome:
        """Train by Gauss-Newton steps, from the start. :func:`fit` calls this."""
        residuals, fresh = [], []

        def report(check: Check) -> None:
            residuals.append(check.own)
            fresh.append(check.relative)
            on_level()

        with self.sampling(None):
            check = refine(self._setup(), report)
            root, error, trouble = verdict(check)
            self._adopt(check.level, root, stride=0.0)
            self._limit_spare_amplitudes(check)
        return Outcome(residuals, fresh, error, trouble)

    def check_ready(self, read: Derivative) -> None:
        self._check_smoothness(read)
        if self.stride and not self.shift.any():
            raise RuntimeError("The solver has not been trained. Call gq.fit(solver) first.")

    def footprint(self, draws: int) -> int:
        return max(draws, *(len(basis) + len(basis.spare_points) for basis in self.bases.values()))

    def settings(self) -> dict[str, Any]:
        return dataclasses.asdict(self.options)

    def _setup(self) -> Setup:
        return Setup(
            self.problem, self.options, estimate_units(self.problem, self.device), self.device
        )

    def _check_smoothness(self, read: Derivative) -> None:
        kernel = KERNELS[self.options.kernel_of(read.field, self.problem)]()
        kernel.check_orders(read.orders, self.problem.names.spell(read))

    def _adopt(self, level: Level, root: Tensor, stride: float) -> None:
        """Make a level's Gaussian the guide. The guide's parameters then count from it."""
        sites, fitted = level.sites, not stride
        self.processes, self.collocation = nn.ModuleList(level.bases.values()), level.collocation
        self.scales.copy_(self.scales.new_tensor([level.scales[f] for f in self.problem.fields]))
        for basis, site in zip(level.bases.values(), sites.priors.values(), strict=True):
            basis.log_amplitude.fill_(site.units[0] * site.scale).log_()
            # After fit, any step of Adam in these would undo an accuracy of many digits.
            basis.requires_grad_(not fitted)
            basis.log_amplitude.requires_grad &= site.learned
            basis.kernel.raw_lengthscale.requires_grad &= self.options.lengthscale is None
        self.noise.set(
            level.row_units, [s.scale for s in sites.noises], [s.learned for s in sites.noises]
        )
        self.noise.powers.copy_(root.new_tensor([site.power for site in sites.noises]))
        amplitudes, size = self._amplitudes(), len(root)
        # New objects, so that an optimiser does not apply its old state to the new shapes.
        self.shift, self.log_spread = (nn.Parameter(root.new_zeros(size)) for _ in range(2))
        self.mixing = nn.Parameter(root.new_zeros(size, size))
        self.fill(
            anchor=level.unknowns / amplitudes,
            root=(root / amplitudes[:, None]).contiguous(),
            stride=root.new_tensor(stride),
            powers=root.new_tensor([site.power for site in sites.priors.values()]),
        )

    def _limit_spare_amplitudes(self, check: Check) -> None:
        """With points beyond the box, the Nystrom variance far exceeds a solved field's error."""
        if self.options.amplitude is None:
            for field in self.problem.solved:
                basis = self.bases[field]
                most = check.spare_amplitude(field) / float(basis.log_amplitude.exp())
                basis.spare_amplitude.fill_(min(1.0, most))

    def _amplitudes(self) -> Tensor:
        parts = [basis.log_amplitude.exp().expand(len(basis)) for basis in self.bases.values()]
        return torch.cat([*parts, self.scales.new_ones(len(self.problem.priors))])

    def _mean(self) -> Tensor:
        return self.anchor + self.root @ (self.stride.clamp_min(1) * self.shift)

    def _mixing(self) -> Tensor:
        """A root of the covariance of the site ``"posterior"``."""
        lower = self.mixing.tril(-1) / len(self.mixing) ** 0.5
        return self.log_spread.exp()[:, None] * lower.diagonal_scatter(torch.ones_like(self.shift))

    def _posterior(self) -> MultivariateQExponential:
        factor = joint(torch.ones_like(self.shift), self.q).variance_factor
        return MultivariateQExponential(
            self.stride.clamp_min(1) * self.shift,
            q=self.q,
            scale_tril=self._mixing() / factor.sqrt(),
            scaled=True,
            validate_args=False,
        )

    def _spare_sites(self) -> Latents:
        sites = {}
        for field, basis in self.bases.items():
            law = dist.Normal(0, self.anchor.new_ones(len(basis.spare_points))).to_event(1)
            sites[f"spare_weights.{field}"] = pyro.sample(f"spare_weights.{field}", law)
        return sites
