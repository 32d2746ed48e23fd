"""How wrong a level is, from residuals at fresh points and from the level before it."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..pde.terms import Linear, Placed
from ..pde.units import rms
from ..solvers.check import MISFIT, UNRESOLVED, relative_residual, without_outliers
from .level import Level
from .system import System

_FRESH = 1000  # points
_SAFETY, _SAFETY_NEAR_ROUNDING = 2.0, 2.5
_MISSED = 100
_ROUGH = 0.02  # a relative residual
_LEAP = 0.075  # one level's residual over the last one's
_SLOWEST = 0.85  # the most that one level's error is taken to be of the last one's


@dataclass
class Check:
    """A solved level, as seen at points that played no part in it.

    Attributes:
        level: The level.
        fresh: Its terms at fresh points.
        residuals: Their residuals.
        relative: The worst relative residual there.
        own: The equation's at the level's own points, outliers included.
        means: Each field at the test points, and the free parameters under ``""``.
        stds: Their posterior standard deviations.
        inflation: The factor by which those must grow to cover the discretisation error.
        error: The estimated relative error of the solved fields.
        stalled: Whether the residuals are no smaller than the coarser level's.
        missed: Where the level has overlooked a narrow feature, if it has.
    """

    level: Level
    fresh: System
    residuals: list[Tensor]
    relative: float
    own: float
    means: dict[str, Tensor]
    stds: dict[str, Tensor]
    inflation: float = 1.0
    error: float = math.inf
    stalled: bool = False
    missed: list[float] | None = None

    @classmethod
    def of(cls, level: Level, points: Tensor) -> "Check":
        """Check a level, with ``points`` for comparing it with others."""
        problem, unknowns, free = level.problem, level.unknowns, level.system.free
        fresh = System(problem, level.bases, level.setup.collocation(level.bases, _FRESH).placed())
        parameters = problem.priors.values(unknowns[free])
        robust, residuals = level.sites.robust, fresh.residuals(unknowns)
        relative = relative_residual(
            problem, fresh.placed, fresh.values(unknowns), parameters, level.scales, robust
        )
        own = relative_residual(
            problem,
            level.system.placed[:1],
            level.system.values(unknowns)[:1],
            parameters,
            level.scales,
        )
        if robust:
            pairs = zip(fresh.placed, residuals, strict=True)
            residuals = [
                without_outliers(*pair, problem) if pair[0].term.noise == 0 else pair[1]
                for pair in pairs
            ]
        means = {field: level.mean(field, points) for field in level.bases}
        stds = {field: level.std(field, points) for field in level.bases}
        if len(parameters):
            means[""], stds[""] = unknowns[free], level.solution.root[free].norm(dim=1)
        return cls(level, fresh, residuals, relative, own, means, stds)

    @property
    def resolved(self) -> bool:
        """Whether the steps converged, to something that roughly meets the equation."""
        physics = self.level.sites.physics
        as_stated = (
            physics is not None and not physics.learned and self._size(self.residuals) < MISFIT
        )
        meets = (self.relative < UNRESOLVED or as_stated) and self.missed is None
        return self.level.solution.converged and meets

    def inspect(self, spots: list[Placed]) -> None:
        """Note a spot whose residual is far beyond all of its term's at the fresh points."""
        level = self.level
        for each in [] if level.sites.robust else spots:  # to which such a spot is an outlier
            (found,) = System(level.problem, level.bases, [each]).residuals(level.unknowns)
            index = level.problem.terms.index(each.term)
            usual = self.residuals[index].abs().amax(1) + 1e-12 * level.row_units[index]
            excess, at = (found.abs() / usual[:, None]).amax(0).max(0)
            if excess > _MISSED:
                self.missed = each.points[at].tolist()

    def calibrate(self, coarser: "Check | None") -> None:
        """Set the inflation of the error bars, and estimate the error."""
        # Where one mode dominates, the step between levels is a single draw and can be small by
        # luck. Only residuals that crowd into a few places, such as corners, justify narrow bars.
        needed = max(self._needed(coarser) if coarser else 1, 0.6 * self.evenness, 0.03)
        needed *= self._overfit()
        self.error = needed * max(
            self._relative(self.stds[f], f) for f in self.level.problem.solved
        )
        self.inflation = needed * (_SAFETY if self.error > 3e-7 else _SAFETY_NEAR_ROUNDING)
        self.stalled = coarser is not None and self.gain_over(coarser) > _SLOWEST

    @property
    def evenness(self) -> float:
        """1 if the residuals are spread like white noise, and near 0 if a few stand out."""
        middle = float(torch.cat(self.level.scaled(self.residuals)).abs().median()) / 0.6745
        return min(1, middle / max(self._size(self.residuals), 1e-300))

    def _needed(self, coarser: "Check") -> float:
        """The factor by which the coarser level's error bars were off.

        The posterior takes the residual for white noise, which it is not. The step between two
        levels shows the coarser one's true error.
        """
        fields, ratio = self.level.problem.solved, min(self.gain_over(coarser), _SLOWEST)
        # A field that the conditions leave free, such as a pressure, says nothing about the others.
        fixed = [field for field in fields if field not in self.floating()] or fields
        steps = ((self.means[f] - coarser.means[f]).abs() / coarser.stds[f] for f in fixed)
        needed = max(float(step.quantile(0.9)) for step in steps) / (1.645 * coarser._overfit())
        # While the residual is large, both levels err alike, and the step shows only part of it.
        needed /= 1 - ratio * min(1, self.relative / _ROUGH)
        if ratio > _LEAP:
            return needed
        # After a leap in accuracy the coarser level says little, least of all if it was rough.
        return max(
            0.7,
            needed ** (0.25 + 0.75 * ratio / _LEAP) if coarser.relative > _ROUGH / 10 else needed,
        )

    def floating(self, pinned: bool = True) -> list[str]:
        """The solved fields that can take any constant, with observations or without."""
        pairs = list(
            zip(self.fresh.placed, self.fresh.linearised(self.level.unknowns), strict=True)
        )

        def notices(field: str, each: Placed, state: Linear) -> bool:
            plain = [read.field == field and not any(read.orders) for read in each.term.reads]
            counts = pinned or each.term.points is None
            return counts and bool(state.by_read[:, plain].sum(1).any())

        solved = self.level.problem.solved
        return [field for field in solved if not any(notices(field, *pair) for pair in pairs)]

    def gain_over(self, other: "Check") -> float:
        """The size of the fresh residuals, as a share of another level's."""
        return self._size(self.residuals) / max(self._size(other.residuals), 1e-300)

    def agrees_with(self, coarser: "Check") -> bool:
        """Whether the data, and no longer the resolution, limit what is known."""
        return self.level.sites.excess_misfit() < MISFIT / 2 and all(
            rms(self.means[name] - coarser.means[name]) < 0.5 * rms(std)
            and rms(std) > 0.8 * rms(coarser.stds[name])
            for name, std in self.stds.items()
        )

    def spare_amplitude(self, field: str) -> float:
        """The spare weights' scale at which they would cause no more residual than there is."""
        level, basis, most = self.level, self.level.bases[field], math.inf
        variances = {}
        for each, state, units in zip(
            self.fresh.placed, self.fresh.linearised(level.unknowns), level.row_units, strict=True
        ):
            some = slice(None, None, math.ceil(len(each.points) / 100))
            own = [i for i, read in enumerate(each.term.reads) if read.field == field]
            features = basis.spare_features([each.term.reads[i] for i in own], each.points[some])
            if own:
                slopes = state.by_read[:, own, some] / units[:, None, None]
                rows = torch.einsum(
                    "rkn,knm->rnm", slopes, torch.stack(features)[..., len(basis) :]
                )
                variances[each.term] = rows.square().sum(-1).flatten()
        for group, site in zip(level.problem.noise_groups, level.sites.noises, strict=True):
            parts = [variances[term] for term in group if term in variances]
            if parts and (caused := float(torch.cat(parts).mean().sqrt())):
                most = min(most, site.core / caused)
        return most

    def _size(self, residuals: list[Tensor]) -> float:
        return float(rms(torch.cat(self.level.scaled(residuals))))

    def _overfit(self) -> float:
        """How far the fresh residuals exceed what the level's noise allows for."""
        return max(1, self._size(self.residuals) / (2 * self.level.sites.noises[0].core))

    def _relative(self, std: Tensor, field: str) -> float:
        return float(rms(std)) / max(float(rms(self.means[field])), self.level.scales[field])
