"""The scales of the prior and of the noise, and how a solve learns them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..pde.units import rms
from .likelihood import Pointwise, joint_weight, pointwise_weights
from .system import System

if TYPE_CHECKING:
    from .newton import Gaussian

_OUTLIER = 4.0  # scales
_LOUDEST = 1e-3  # noise of a forward problem, over the amplitude
# The equation's least noise in an inverse problem, over the data's, mode for mode. It is looser
# where a whole function is open, or the discretisation would rule out some that the data allow.
_SHARPER, _SHARPER_IF_OPEN = 0.01, 0.1
_FLAT = 1e-12  # the precision of a prior that says nothing
ROUNDING = 1e-13  # the least noise, in a site's units
_CLEANEST = 1e-6  # the least noise of data, which a basis inside the box can still fit
_SMALL = 1e-8  # a residual of which rounding may be a good part
_INLIERS, _THEIR_QUANTILE = 0.8, 1.2816  # the share that sets a robust scale, and a normal's


@dataclass
class Site:
    """Residuals or weights that share a scale. While a solve runs, they act as if normal.

    Attributes:
        where: Their positions among the residuals or the unknowns.
        units: Their nominal scales.
        learned: Whether the scale is learned, or ``units`` is the one that the user gave.
        share: The relative error in a smooth field that causes a residual of one such unit.
        counts: How many of the residuals belong to each of its terms.
        precision: In those units.
        core: The size of a residual beyond which the pointwise likelihood trusts it less.
        squares: The sum of their squared means, in those units.
        typical: Their typical size, in those units.
        spent: The degrees of freedom that they determine.
    """

    where: Tensor
    units: Tensor
    learned: bool
    share: float = 1.0
    counts: Sequence[int] = ()
    precision: float = 1.0
    core: float = 1.0
    squares: float = 0.0
    spent: float = 0.0
    typical: float = 0.0

    def __len__(self) -> int:
        return len(self.where)

    def parts(self, residual: Tensor) -> Sequence[Tensor]:
        """Each of its terms' residuals, in its units."""
        return (residual[self.where] / self.units).split(list(self.counts))

    @property
    def scale(self) -> float:
        """Its scale in the Pyro model: if learned, the root of the expected mean square."""
        if not self.learned or not self.squares + self.spent:
            return self.precision**-0.5 if self.learned else 1.0
        return ((self.squares + self.spent / self.precision) / len(self)) ** 0.5

    @property
    def power(self) -> float:
        """The power of its density under which that scale pulls with this precision."""
        return self.precision * self.scale**2 if self.learned else 1.0


class Sites:
    """The sites of one system: a prior for each field, the physics, and each set of noisy data.

    Scales maximise the evidence, with one exception. Where a problem has unknowns, the evidence
    favours those whose solution is smooth and easy to resolve, by far more than the data can
    outweigh. So the fields that the equation determines get a flat prior, and the discretisation
    error counts as one datum and not as one for each point.
    """

    def __init__(
        self, system: System, priors: dict[str, Site], noises: list[Site], q: float, pointwise: bool
    ) -> None:
        self.system, self.priors, self.noises = system, priors, noises
        self.q, self.pointwise, self.robust = q, pointwise, pointwise and q < 2
        problem = system.problem
        self.solved = sum(len(priors[field]) for field in problem.solved)  # they come first
        self.physics = noises[0] if problem.equation else None
        self.inverse = self.physics is not None and not problem.is_forward
        self.floor, self._binding = 0.0, False
        self.slack = 1.0  # an inverse problem's noise in the equation, over its present residual
        self.sharp = self.physics is None  # whether it is resolved as well as the data can use
        ends = torch.tensor([each.term.rows * len(each.points) for each in system.placed])
        stated = torch.tensor([each.term.points is None for each in system.placed])
        self._stated = stated.repeat_interleave(ends).to(noises[0].where.device)
        exact = problem.is_forward and noises[0].learned
        self.negligible, self.steady = (0.3 * self.solved, 0.7) if exact else (0.02, 0.1)

    def __iter__(self) -> Iterator[Site]:
        return iter([*self.priors.values(), *self.noises])

    def is_flat(self, field: str) -> bool:
        """Whether the field has a flat prior."""
        problem = self.system.problem
        determined = self._binding and field in problem.solved and problem.is_closed
        return determined and self.priors[field].learned

    def prior_rows(self, unknowns: Tensor) -> tuple[Tensor, Tensor]:
        """The prior as one more weighted residual for each unknown: its slope, and its value."""
        free = self.system.free
        _, slope, curvature = self.system.problem.priors.linearised(unknowns[free])
        precisions = [site.precision / site.units**2 for site in self.priors.values()]
        ridge = torch.cat([*precisions, curvature]).sqrt()
        return ridge, torch.cat([unknowns[: free.start], slope / curvature]) * ridge

    def row_precisions(self, residual: Tensor) -> Tensor:
        """One for each residual."""
        found = torch.empty_like(residual)
        for site in self.noises:
            found[site.where] = site.precision / site.units**2
            if self.pointwise:
                standardised = residual[site.where] / (site.core * site.units)
                found[site.where] *= pointwise_weights(self.q, standardised)
        return found

    def outliers(self, residual: Tensor) -> Tensor:
        """The residuals that the pointwise likelihood all but disowns, and zero for the rest."""
        found = torch.zeros_like(residual)
        for site in self.noises if self.robust else []:
            own = residual[site.where]
            found[site.where] = own * (own.abs() > _OUTLIER * site.core * site.units)
        return found

    def surprise(self, residual: Tensor, row_weights: Tensor) -> float:
        """Twice the negative log-likelihood of the residuals, up to a constant."""
        total = 0.0
        for site in self.noises:
            values = residual[site.where] / site.units
            if self.pointwise and site is not self.physics:
                law = Pointwise(torch.full_like(values, site.precision**-0.5), self.q)
                # Uncapped, outliers would reward a worse fit for the larger scale that it brings.
                cap = _OUTLIER * site.precision**-0.5 if self.robust else math.inf
                total -= 2 * float(law.log_prob(values.clamp(-cap, cap)))
            else:
                squares = (row_weights * residual)[site.where].square().sum()
                total += float(squares) - len(site) * math.log(site.precision)
        return total

    def size_of(self, parts: Sequence[Tensor]) -> float:
        """The typical size of some terms' residuals. The pointwise likelihood ignores outliers.

        A whole term is never an outlier, or a solution of zero could disown the initial condition.
        """
        if self.robust:
            return max(float(part.abs().quantile(_INLIERS)) for part in parts) / _THEIR_QUANTILE
        return float(rms(torch.cat(list(parts))))

    def bound_noise(self, jacobian: Tensor, residual: Tensor) -> None:
        """In an inverse problem, keep the equation's noise above the discretisation error.

        That error is what remains of the residual when only the solved fields and the parameters
        may move, and the data do not pull at them.
        """
        site, stated, count = self.physics, self._stated, self.solved
        if not self.inverse or site is None or not site.learned:
            return
        weights = self.row_precisions(residual).sqrt()
        columns = [jacobian[:, :count], jacobian[:, self.system.free], residual[:, None]]
        rows = torch.cat(columns, 1) * weights[:, None]
        units = torch.cat([self.priors[field].units for field in self.system.problem.solved])
        ridge = rows.new_zeros(rows.shape[1])
        ridge[:count] = _FLAT**0.5 / units
        triangle = torch.linalg.qr(torch.cat([rows[stated], ridge.diag()]), mode="r").R
        floor = max(float(triangle[-1, -1].abs()) / site.precision**0.5, _SMALL)
        # An equation far more precise than the data adds nothing, and makes the steps short.
        noises = (o.core * o.share * (len(site) / len(o)) ** 0.5 for o in self.noises[1:])
        data = min(noises, default=0) / site.share
        problem = self.system.problem
        fixed = problem.is_closed and len(problem.solved) == len(problem.fields)
        least = data * (_SHARPER if fixed else _SHARPER_IF_OPEN)
        self.floor, self.sharp = max(floor, least), floor < 0.5 * data
        # While the equation is much looser than the data, a flat prior would overfit them.
        self._binding |= floor < 2 * data or not data
        for field in filter(self.is_flat, self.priors):
            self.priors[field].precision = _FLAT
        size = self.size_of(site.parts(residual))
        site.core = max(self.floor, self.slack * size)
        site.precision = site.core**-2

    def update(
        self, gaussian: "Gaussian", root: Tensor, unknowns: Tensor, residual: Tensor
    ) -> float:
        """Re-estimate every scale, and return the largest change in the log of one."""
        before = [site.precision for site in self]
        self.measure(gaussian, root, unknowns, residual)
        for field, site in self.priors.items():
            if self.is_flat(field):
                site.precision = _FLAT
            else:
                self.update_prior(site)
            if site.learned and self.system.problem.is_forward and self.noises[0].learned:
                # The evidence has a second peak that calls all of a rough forcing noise.
                site.precision = min(site.precision, self.noises[0].precision * _LOUDEST**2)
        for site in self.noises:
            if not (self.inverse and site is self.physics and site.learned):
                self.update_noise(site, residual)
        drifts = [
            abs(math.log(site.precision / old)) / 2 for site, old in zip(self, before, strict=True)
        ]
        if self.inverse and self.physics is not None and self.physics.learned:
            size = self.size_of(self.physics.parts(residual))
            drifts.append(
                abs(math.log(max(self.floor, self.slack * size) * self.physics.precision**0.5))
            )
        return max(drifts)

    def measure(
        self, gaussian: "Gaussian", root: Tensor, unknowns: Tensor, residual: Tensor
    ) -> None:
        """Record each site's sum of squares and degrees of freedom."""
        by_prior = (gaussian.ridge[:, None] * root).square().sum(1)
        for site in self.priors.values():
            site.squares = float((unknowns[site.where] / site.units).square().sum())
            site.spent = float(by_prior[site.where].sum())
        left = len(unknowns) - float(by_prior.sum())  # the degrees of freedom add up
        for site in reversed(self.noises):
            site.squares = float((residual[site.where] / site.units).square().sum())
            site.typical = self.size_of(site.parts(residual))
            if site is not self.noises[0]:
                rows = gaussian.row_weights[site.where, None] * gaussian.jacobian[site.where]
                site.spent = float((rows @ root).square().sum())
                left -= site.spent
        self.noises[0].spent = max(left, 0.0)

    def update_prior(self, site: Site) -> None:
        """Re-estimate one field's amplitude."""
        if site.learned:  # one more weight of the nominal size keeps it from collapsing to zero
            site.precision = max((len(site) - site.spent + 1) / (site.squares + 1), _FLAT)
        else:
            site.precision = joint_weight(self.q, site.squares, site.spent, len(site))

    def update_noise(self, site: Site, residual: Tensor) -> None:
        """Re-estimate one site's noise."""
        if site.learned:
            spare = max(len(site) - site.spent, 0.1) / len(site)
            site.core = max(
                self.size_of(site.parts(residual)) / spare**0.5,
                ROUNDING if site is self.physics else _CLEANEST,
            )
            site.precision = site.core**-2
        elif not self.pointwise:
            site.precision = joint_weight(self.q, site.squares, site.spent, len(site))

    def excess_misfit(self) -> float:
        """The most that any data miss the solution by, in units of the noise stated for them."""
        stated = (site for site in self.noises if site is not self.physics and not site.learned)
        return max((site.typical for site in stated), default=0.0)

    def rests_on_data(self) -> bool:
        """Whether what is known of the fields depends on data, and not on the equation alone."""
        problem = self.system.problem
        unknown = len(problem.priors) or len(problem.solved) < len(problem.fields)
        return bool(unknown) or sum(site.spent for site in self.noises[1:]) > 0.5

    def at_rounding_level(self) -> bool:
        """Whether the residuals are so small that rounding decides if a step helps."""
        return self.noises[0].squares < (10 * _SMALL) ** 2 * len(self.noises[0])
