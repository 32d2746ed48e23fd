"""Length-scales for a field that only data inform: a coefficient, or a regression function."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .basis import FINEST, Basis
from .level import Level, Setup
from .newton import Gaussian
from .system import flat

USUAL_LENGTHSCALE, _SPREAD = 0.25, 0.4  # the median and log-scale of their prior, in the unit box
_LONGEST = 4.0
_COARSEST = 1e-6  # the least eigenvalue that a basis keeps, however noisy the data
_MOST_UPDATES = 8
_WORTH = 0.5  # the least gain in twice the log evidence that counts


def inferred_basis(
    setup: Setup, field: str, lengthscales: Sequence[float], least: float = _COARSEST
) -> Basis:
    """A basis for the kernel's eigenvalues down to ``least``, within the budget."""
    basis, most = setup.basis(field), setup.settings.most_inducing(setup.problem)
    wanted = setup.settings.inducing_points or 8 + round(
        1.3 * basis.rank(lengthscales, most, least)
    )
    basis.place(
        lengthscales,
        min(
            most if setup.problem.equation is None or setup.settings.inducing_points else most // 3,
            wanted,
        ),
    )
    return basis


class Search:
    """Maximises the evidence of the model, linearised at a level's solution, for one field.

    The equation's noise and the other fields' scales stay as they are.
    """

    def __init__(self, level: Level, field: str) -> None:
        self.level, self.field, system = level, field, level.system
        self.linear, self.values = system.linearised(level.unknowns), system.values(level.unknowns)
        self.first = flat([state.residual for state in self.linear])
        self.noisy = [site for site in level.sites.noises if site is not level.sites.physics]
        self.offset = level.mean(field, level.problem.domain.interior(256).to(self.first)).mean()
        self.best, self.basis, self.unknowns = math.inf, level.bases[field], level.unknowns
        self.scales = [(site.precision, site.core) for site in level.sites]

    def run(self, scan: bool) -> None:
        """Leave the level with the best basis. ``scan`` tries all sizes, not just nearby ones."""
        axes = len(self.basis.lengthscales)
        self._try(self.basis.lengthscales)
        if scan:
            self._scan(axes)
        directions = [[1] * axes, *(torch.eye(axes).tolist() if axes > 1 else [])]
        for factor in (1.6, 1.2) if scan and axes > 1 else (1.2,):
            for direction in directions[factor > 1.5 :]:  # the scan has made the long even steps
                up, down = ([step**power for power in direction] for step in (factor, 1 / factor))
                if not self._walk(up):
                    self._walk(down)
        self.level.replace(self.field, self.basis)
        self.level.unknowns = self.unknowns
        self._reset_scales()

    def _scan(self, axes: int) -> None:
        problem = self.level.problem
        data = sum(len(term.points) for term in problem.terms if term.points is not None)
        most = min(self.level.setup.settings.most_inducing(problem), 20 + 2 * data)
        scale, misses = _LONGEST / 2, 0
        while self.basis.rank([scale] * axes, most, 1e-4) < most:
            passed = scale < min(self.basis.lengthscales) and scale < USUAL_LENGTHSCALE
            misses = 0 if self._try([scale] * axes) else misses + passed
            # Fine detail looks like noise at longer scales, so regression goes on while it does.
            if misses and (problem.equation or self._noise() < 0.05):
                break
            scale *= 0.6

    def _walk(self, factors: list[float]) -> bool:
        """Scale the length-scales by ``factors`` for as long as that helps, and say if it did."""
        scales = [s * factor for s, factor in zip(self.basis.lengthscales, factors, strict=True)]
        if max(scales) > _LONGEST or not self._try(scales):
            return False
        self._walk(factors)
        return True

    def _try(self, lengthscales: list[float]) -> bool:
        level, sites = self.level, self.level.sites
        self._reset_scales()
        prior = sites.priors[self.field]
        least = min(max(1e-5 * prior.precision * self._noise() ** 2, FINEST), _COARSEST)
        basis = inferred_basis(level.setup, self.field, lengthscales, least)
        if prior.learned:
            basis.offset.copy_(self.offset)
        level.replace(self.field, basis)
        jacobian, residual = level.system.jacobian(self.linear, level.unknowns), self._residual()
        for site in self.noisy:
            if site.learned:  # from too much noise, the updates would never come down
                site.precision, site.core = 100 * site.precision, site.core / 10
        # Weak data can favour a nearly constant field by a hair, with error bars far too narrow.
        oddness = sum((math.log(s / USUAL_LENGTHSCALE) / _SPREAD) ** 2 for s in lengthscales)
        score, judged = math.inf, self.first.clone()
        for _ in range(_MOST_UPDATES):
            gaussian = Gaussian(level.system, sites, jacobian, residual, level.unknowns, judged)
            unknowns, fitted = level.unknowns + gaussian.step, residual + jacobian @ gaussian.step
            earlier = score
            score = (
                oddness + gaussian.surprise(unknowns) + sites.surprise(fitted, gaussian.row_weights)
            )
            sites.measure(gaussian, gaussian.root(), unknowns, fitted)
            sites.update_prior(prior)
            for site in self.noisy:
                sites.update_noise(site, fitted)
                judged[site.where] = fitted[site.where]
            if earlier - score < max(_WORTH / 2, (score - self.best) / 4):
                break
        if better := min(score, earlier) < self.best - _WORTH:
            self.best, self.basis, self.unknowns = min(score, earlier), basis, unknowns
            self.scales = [(site.precision, site.core) for site in sites]
        return better

    def _noise(self) -> float:
        """The least noise of any data under the best scales, as a share of the field."""
        self._reset_scales()
        return min((site.core * site.share for site in self.noisy), default=0)

    def _residual(self) -> Tensor:
        """The linearised residual at the level's present unknowns."""
        values = self.level.system.values(self.level.unknowns)
        triples = zip(self.linear, values, self.values, strict=True)
        return flat([s.residual + (s.by_read * (new - old)).sum(1) for s, new, old in triples])

    def _reset_scales(self) -> None:
        for site, scales in zip(self.level.sites, self.scales, strict=True):
            site.precision, site.core = scales
