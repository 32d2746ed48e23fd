"""The Q-EP solver, as a Pyro model and guide."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..arrays import Array
from ..infer.parameters import declare_parameters
from ..methods.prediction import LEVELS, NUMBERS_KEPT, Prediction
from ..pde import Problem
from ..pde.names import Derivative
from ..pde.survey import narrow_spots
from ..pde.terms import Placed
from ..pde.units import estimate_units
from ..solvers.base import Latents, Outcome, Solver
from .basis import KERNELS
from .distribution import MultivariateQExponential, marginal_quantiles
from .errors import Check
from .level import Level, Setup
from .likelihood import Pointwise, joint
from .patches.adapt import adapted
from .patches.bars import Bars
from .patches.patchwork import Patchwork
from .refine import needs_patches, refine, untrained
from .settings import Settings
from .streaming import blocks
from .system import System, column_slices
from .verdict import inaccuracy, unconverged, verdict


class QEP(Solver):
    r"""Solves a PDE, forward or inverse, with a sparse variational q-exponential process.

    Each field is a q-exponential process, given by its whitened values at inducing points. The
    residuals, linearised at the guide's mean, are observed to be zero (Yu and Lan, 2025).
    :func:`fit` chooses whatever is left as ``None``. Where one kernel cannot resolve a forward
    problem, it goes on to patches that it refines by itself, unless you fix the kernel, a scale or
    a count of points.

    Args:
        problem: What to solve.
        q: The exponent. 2 gives a Gaussian process.
        likelihood: ``"joint"`` is one q-exponential vector. ``"pointwise"`` gives each residual its
            own tails, which for ``q < 2`` resists outliers in the data.
        kernel: ``"rbf"``, ``"matern72"`` or ``"matern52"``. By default RBF, and Matern 7/2 for an
            unknown coefficient.
        tolerance: :func:`fit` refines until the estimated relative error is below this, and warns
            if the budget runs out first. By default it aims at 1e-7 for as long as that pays.
        budget: The most weights, over all fields. By default 20,000 for one axis, 80,000 for two
            and 16,000 for more.
        time_limit: About the most seconds for which :func:`fit` refines.
        inducing_points: How many each field has, in place of the budget and the tolerance.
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
        tolerance: float | None = None,
        budget: int | None = None,
        time_limit: float = 300.0,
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
            q,
            likelihood,
            kernel,
            tolerance,
            *counts,
            lengthscale,
            amplitude,
            noise,
            budget,
            time_limit,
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
    def patchwork(self) -> Patchwork | None:
        """The patches, if :func:`fit` went on to them."""
        return own if isinstance(own := self.processes[0], Patchwork) else None

    @property
    def bases(self) -> dict[str, Any]:
        """Each field's kernel and inducing points or, under ``"patches"``, what they all share."""
        names = ["patches"] if self.patchwork else self.problem.solved_first
        return dict(zip(names, self.processes, strict=True))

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

    def observe(self, latents: Latents, parameters: Tensor) -> None:
        if not self.patchwork:  # whose prior is already the posterior given the equation
            super().observe(latents, parameters)

    def residuals(self, latents: Latents, parameters: Tensor, placed: list[Placed]) -> list[Tensor]:
        weights = torch.cat([latents[f"weights.{field}"] for field in self.bases], -1)
        parts = [list(blocks(each, weights.shape[-1])) for each in placed]
        if all(len(own) == 1 for own in parts):
            return self._linearised(weights, parameters, placed)
        # Each block's matrices are made again for the gradient, and never held together.
        run = partial(checkpoint, self._linearised, weights, parameters, use_reentrant=False)
        return [torch.cat([run([each])[0] for each in own], -1) for own in parts]

    def residual_law(self, scale: Tensor) -> Any:
        return (Pointwise if self.options.likelihood == "pointwise" else joint)(scale, self.q)

    def evaluate(self, latents: Latents, read: Derivative, points: Tensor) -> Tensor:
        self._check_smoothness(read)
        name, basis, at = self._process(read.field)
        mean, features = basis.expansion(read, points, own := self._mean()[at])
        offsets = [latents[f"weights.{name}"] - own]
        if len(basis.spare_points):
            offsets.append(basis.spare_amplitude * latents[f"spare_weights.{name}"])
        return mean + torch.cat(offsets, -1) @ features.T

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
        self.check_result(NUMBERS_KEPT, points)
        _, basis, at = self._process(read.field)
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
        residuals, fresh, started = [], [], time.perf_counter()

        def report(own: float, unseen: float) -> None:
            residuals.append(own)
            fresh.append(unseen)
            on_level()

        with self.sampling(None):
            check = refine(self._setup(), started, lambda check: report(check.own, check.relative))
            check.inspect(spots := narrow_spots(self.problem, check.level.setup.units, self.device))
            bars = adapted(check.level, spots, started, report) if needs_patches(check) else None
            root, error, trouble = verdict(check, bars is not None and not bars.converged)
            if bars and error is not None and bars.error < error:
                self._adopt_patches(bars)
                error, trouble = bars.error, inaccuracy(bars.error, self.options, self.problem)
                trouble = trouble if bars.converged else unconverged(self.options, self.problem)
            else:
                self._adopt(check.level, root, stride=0.0)
                self._limit_spare_amplitudes(check)
        met = None if error is None else error <= self.options.goal
        return Outcome(residuals, fresh, error, trouble, met)

    def check_ready(self, read: Derivative) -> None:
        self._check_smoothness(read)
        if self.stride and not self.shift.any():
            raise RuntimeError("The solver has not been trained. Call gq.fit(solver) first.")

    def footprint(self, draws: int) -> int:
        if self.patchwork:
            return max(draws, 4 * self.patchwork.table.shape[2])
        return max(draws, *(len(basis) + len(basis.spare_points) for basis in self.bases.values()))

    def settings(self) -> dict[str, Any]:
        return dataclasses.asdict(self.options)

    def _linearised(
        self, weights: Tensor, parameters: Tensor, placed: list[Placed]
    ) -> list[Tensor]:
        system, mean = System(self.problem, self.bases, placed), self._mean().detach()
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

    def _process(self, field: str) -> tuple[str, Any, slice]:
        """The name of a field's sites, its basis, and where its weights lie among all."""
        name = "patches" if self.patchwork else field
        return name, self.bases[name], column_slices(self.bases)[name]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        patched = f"{prefix}processes.0.table" in state_dict
        if patched != (self.patchwork is not None):
            fields, setup = self.problem.solved_first, self._setup()
            own = [Patchwork(self.problem)] if patched else map(setup.basis, fields)
            self.processes = nn.ModuleList(own).to(self.device)
        super()._load_from_state_dict(state_dict, prefix, *args)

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
        self.noise.powers[0] *= level.dilution
        amplitudes, powers = self._amplitudes(), [site.power for site in sites.priors.values()]
        self._anchor(level.unknowns / amplitudes, root / amplitudes[:, None], stride, powers)

    def _adopt_patches(self, bars: Bars) -> None:
        patchwork = Patchwork(self.problem, bars).to(self.device)
        self.processes, ones = nn.ModuleList([patchwork]), self.scales.new_ones(len(patchwork))
        self.scales.copy_(bars.scales)
        self.noise.requires_grad_(False)
        self._anchor(0 * ones, ones.diag(), 0.0, [1.0])

    def _anchor(self, mean: Tensor, root: Tensor, stride: float, powers: list[float]) -> None:
        # New objects, so that an optimiser does not apply its old state to the new shapes.
        self.shift, self.log_spread = (nn.Parameter(torch.zeros_like(mean)) for _ in range(2))
        self.mixing = nn.Parameter(root.new_zeros(root.shape))
        self.fill(
            anchor=mean,
            root=root.contiguous(),
            stride=root.new_tensor(stride),
            powers=root.new_tensor(powers),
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
            if len(basis.spare_points):
                law = dist.Normal(0, self.anchor.new_ones(len(basis.spare_points))).to_event(1)
                sites[f"spare_weights.{field}"] = pyro.sample(f"spare_weights.{field}", law)
        return sites
