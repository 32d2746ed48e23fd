"""The problem at one resolution: bases, points, scales, and the solution there."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ..pde import Problem
from ..pde.collocation import Collocation
from ..pde.names import Derivative
from ..pde.terms import Linear
from ..pde.units import Units, per_point, row_units
from . import newton
from .basis import Basis, coefficients, whitened
from .settings import Settings, most_held, numbers
from .sites import ROUNDING, Site, Sites
from .streaming import polish
from .system import System, flat

_POINTS = 2.5  # collocation points for each inducing point
_HOPE = 0.03  # the noise of a level's first step, over the residual that it starts from


@dataclass(frozen=True)
class Setup:
    """What all levels of one solve share."""

    problem: Problem
    settings: Settings
    units: Units
    device: torch.device

    @property
    def fixed_lengthscales(self) -> list[float] | None:
        """The user's length-scales, in the unit box."""
        lengths = self.problem.domain.lengths.tolist()
        given = numbers(self.settings.lengthscale, len(lengths))
        return given and [scale / length for scale, length in zip(given, lengths, strict=True)]

    def basis(self, field: str) -> Basis:
        """A basis without points yet."""
        basis = Basis(self.problem.domain, self.settings.kernel_of(field, self.problem)).to(
            self.device
        )
        basis.offset.fill_(0 if self.settings.amplitude else self.units.offsets[field])
        return basis

    def collocation(
        self, bases: dict[str, Basis], count: int, per_face: float | None = None, times: float = 1
    ) -> Collocation:
        """Fresh points, ``times`` as many as the counts say.

        By default a face gets more of them where the axes along it are finely resolved.
        """
        along = self.finest(bases).resolution()
        density = 1.5 * (count / math.prod(along)) ** (1 - 1 / len(along))
        counts = [per_face or density * math.prod(along) / n for n in along]
        collocation = Collocation(self.problem).to(self.device)
        collocation.draw(round(times * count), [math.ceil(times * n) for n in counts])
        return collocation

    def points(self, bases: dict[str, Basis]) -> tuple[Collocation, Collocation]:
        """All of a level's points, and those whose matrices it holds: fewer, if they are many."""
        size, settings = len(self.finest(bases)), self.settings
        count = settings.collocation_points or round(_POINTS * size) + 20
        if count <= (most := most_held(size)):
            return (self.collocation(bases, count, settings.boundary_points),) * 2
        held, times = most // 2, count / (most // 2)
        per_face = settings.boundary_points and settings.boundary_points / times
        return self.collocation(bases, held, per_face, times), self.collocation(bases, held)

    def finest(self, bases: dict[str, Basis]) -> Basis:
        """The basis that sets how many points are needed."""
        return max((bases[field] for field in self.problem.solved or bases), key=len)


class Level:
    """A system with its scales and its present solution.

    It starts from the coarser level's solution where that fits, and else from the guesses.
    """

    solution: newton.Solution

    def __init__(self, setup: Setup, bases: dict[str, Basis], coarser: "Level | None") -> None:
        self.setup, self.problem, self.bases = setup, setup.problem, bases
        self.collocation, self._held = setup.points(bases)
        self.system = System(self.problem, bases, self._held.placed())
        self.scales = dict(setup.units.scales)
        self.unknowns = self.fitted(self.guess, self.problem.priors.centre.to(setup.device))
        residuals = self.system.residuals(self.unknowns)
        for each, residual in zip(self.system.placed, residuals, strict=True):
            each.check_finite(residual)
        self._make_sites(setup.units.linear)
        if coarser is not None and not self._inherit(coarser, residuals):
            coarser = None
        self.start_scales(self.system, coarser)

    def solve(self) -> None:
        """Take Gauss-Newton steps from the present unknowns."""
        # A fine level starts near its solution, and its steps are costly.
        most_steps = min(60, 10 + 15_000 // len(self.unknowns))
        self.solution = newton.solve(self.system, self.sites, self.unknowns, most_steps)
        self.unknowns = self.solution.unknowns
        if self._held is not self.collocation:
            polish(self)

    @property
    def dilution(self) -> float:
        """The weight of each point. A learned noise stands for an error that more points share."""
        learned = self.sites.noises[0].learned and self._held is not self.collocation
        return len(self._held.points) / len(self.collocation.points) if learned else 1.0

    def mean(self, name: str | Derivative, points: Tensor, weights: Tensor | None = None) -> Tensor:
        """A read of the present solution or, given ``weights``, of other functions in its basis."""
        read = self.problem.names.derivative(name) if isinstance(name, str) else name
        basis, root = self.bases[read.field], self.system.roots[read.field]
        own = self.unknowns[self.system.columns[read.field]] if weights is None else weights
        return basis.combine(read, basis.covariances([read], points)[0], coefficients(root, own))

    def std(self, field: str, points: Tensor) -> Tensor:
        """The posterior standard deviation of a field, without the spare points' share."""
        (covariance,) = self.bases[field].covariances(
            [self.problem.names.derivative(field)], points
        )
        features = whitened(self.system.roots[field], covariance)
        return (features @ self.solution.root[self.system.columns[field]]).norm(dim=1)

    def scaled(self, residuals: list[Tensor]) -> list[Tensor]:
        """The exact terms' residuals at any points, in this level's units."""
        triples = zip(self.problem.terms, residuals, self.row_units, strict=True)
        return [
            (r / units[:, None]).flatten().nan_to_num(math.inf)
            for term, r, units in triples
            if term.noise == 0
        ]

    def misfit(self, residuals: list[Tensor]) -> float:
        """The typical size of :meth:`scaled`."""
        return self.sites.size_of(self.scaled(residuals))

    def replace(self, field: str, basis: Basis) -> None:
        """Give one field another basis, with all its weights zero."""
        parts = {name: self.unknowns[at] for name, at in self.system.columns.items()}
        parts[field], free = basis.offset.new_zeros(len(basis)), self.unknowns[self.system.free]
        self.bases[field], self.unknowns = basis, torch.cat([*parts.values(), free])
        self.system.refresh(field)
        for name, site in self.sites.priors.items():
            fresh = self._prior(name)
            site.where, site.units = fresh.where, fresh.units

    def guess(self, field: str, points: Tensor) -> Tensor:
        """Where a field starts."""
        if field in self.problem.guess:
            return self.problem.guessed(field, points)
        return torch.full_like(points[:, 0], self.setup.units.offsets[field])

    def fitted(self, function: Callable[[str, Tensor], Tensor], free: Tensor) -> Tensor:
        """Unknowns whose fields follow ``function`` in the domain."""
        parts = [basis.fitted(partial(function, field)) for field, basis in self.bases.items()]
        return torch.cat([*parts, free])

    def _inherit(self, coarser: "Level", cold: list[Tensor]) -> bool:
        unknowns = self.fitted(coarser.mean, coarser.unknowns[coarser.system.free])
        linear = self.system.linearised(unknowns)
        residuals = [state.residual for state in linear]
        if not flat(residuals).isfinite().all():
            return False
        if self.problem.is_forward and self.misfit(residuals) > 3 * self.misfit(cold):
            return False
        self.unknowns, points = unknowns, self.problem.domain.interior(256).to(unknowns)
        for field in self.problem.solved:
            spread = float(coarser.mean(field, points).std())
            self.scales[field] = max(spread, 1e-4 * self.scales[field])
        self._make_sites(linear)
        return True

    def start_scales(self, system: System, coarser: "Level | None" = None) -> None:
        """Set the sites' scales for a first step."""
        residual = flat(system.residuals(self.unknowns))
        for site, old in zip(self.sites, coarser.sites if coarser else self.sites, strict=True):
            ratio = float(site.units[0] / old.units[0])
            site.precision, site.core = old.precision * ratio**2, old.core / ratio
        for site in self.sites.noises:
            if site.learned and (coarser is None or site is self.sites.physics):
                site.core = max(self.sites.size_of(site.parts(residual)), ROUNDING)
                site.precision = (_HOPE * site.core) ** -2
        for field, site in self.sites.priors.items():
            # The evidence has a second peak that calls everything noise. Start far from it.
            lost = (
                coarser is None or coarser.sites.priors[field].spent > len(coarser.bases[field]) / 2
            )
            if site.learned and self.problem.is_forward and lost:
                site.precision = min(site.precision, (3e-6 / self.sites.noises[0].core) ** 2)

    def start_boldly(self) -> None:
        """Let the first step meet the equations at almost any cost in amplitude."""
        for site in self.sites:
            if site.learned:
                site.precision *= 1e6 if site is self.sites.physics else 1e-6

    def _prior(self, field: str) -> Site:
        at, given = self.system.columns[field], self.setup.settings.amplitude
        where = torch.arange(at.start, at.stop, device=self.setup.device)
        units = self.unknowns.new_full((len(where),), given or self.scales[field])
        return Site(where, units, learned=given is None)

    def _make_sites(self, linear: list[Linear]) -> None:
        problem, settings = self.problem, self.setup.settings
        lengths, given = problem.domain.lengths.tolist(), numbers(settings.noise, 2)
        waves = {
            field: [2 * n / length for n, length in zip(basis.resolution(), lengths, strict=True)]
            for field, basis in self.bases.items()
        }
        self.row_units = []
        for term, state in zip(problem.terms, linear, strict=True):
            own = row_units(term, state, waves, self.scales)
            self.row_units.append(
                own.fill_(given[not term.is_equation]) if given and term.noise == 0 else own
            )
        parts = per_point(self.row_units, self.system.placed)
        units = torch.cat(parts)
        positions = torch.arange(len(units), device=units.device).split([len(p) for p in parts])
        rows, noises = dict(zip(problem.terms, positions, strict=True)), []
        for group in problem.noise_groups:
            where, noise = torch.cat([rows[term] for term in group]), group[0].noise
            first = problem.terms.index(group[0])
            smooth = row_units(
                group[0], linear[first], self.setup.units.wavenumbers, self.scales, stated=False
            )
            share = float((self.row_units[first] / smooth).max())
            noises.append(
                Site(
                    where,
                    units[where],
                    noise is None or not (noise or given),
                    share,
                    [len(rows[term]) for term in group],
                )
            )
        priors = {field: self._prior(field) for field in self.bases}
        self.sites = Sites(
            self.system, priors, noises, settings.q, settings.likelihood == "pointwise"
        )
