"""The error bars that a finished solve is given, and whether it can be trusted."""

import torch
from torch import Tensor

from .errors import MISFIT, Check
from .newton import widened

_POOR = 0.05  # an estimated relative error that deserves a warning


def verdict(check: Check) -> tuple[Tensor, float | None, str | None]:
    """A triangular root of the covariance, the estimated error, and the trouble if there is any."""
    level, sites = check.level, check.level.sites
    root, error, trouble = level.solution.root, None, None
    if sites.physics is not None and sites.physics.learned and not sites.rests_on_data():
        root, error = check.inflation * root, check.error
        for site in sites:
            site.precision /= check.inflation**2
    if not level.solution.converged:
        trouble = "did not converge. Check that the problem has a solution, or give it a guess"
    elif sites.physics is not None and not check.resolved:
        trouble = (
            f"is unresolved: the relative residual at fresh points is {check.relative:.2g}. Check "
            "that the conditions agree, or raise inducing_points"
        )
    if trouble:
        root, error = _doubted(check, root), error and max(error, 1.0)
    elif error is not None and error > _POOR:
        trouble = (
            f"is unresolved: its estimated error is {error:.0%}. Check that the conditions "
            "determine every field, or raise inducing_points"
        )
    elif (excess := sites.excess_misfit()) > MISFIT:
        root = excess * root
        trouble = (
            f"misses the observations by {excess:.2g} times their stated noise. Check the equation "
            "and the noise, or use likelihood='pointwise' if there are outliers"
        )
    return root, error, trouble


def _doubted(check: Check, root: Tensor) -> Tensor:
    """Add a prior for each field that grows with the residual, and each parameter's own."""
    level = check.level
    share = max(min(2 * check.relative, 10), not level.solution.converged)
    parts = [
        root.new_full(
            (len(basis),), max(level.setup.units.scales[field], float(check.means[field].std()))
        )
        for field, basis in level.bases.items()
    ]
    spreads = torch.cat([share * torch.cat(parts), level.problem.priors.spread.to(root)])
    return widened(root, spreads.diag())
