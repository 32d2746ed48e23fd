"""How many inducing points each level has, and with which length-scales."""

import torch
from torch import Tensor

from ..pde.names import Derivative
from ..pde.units import rms
from .basis import FINEST, Basis
from .evidence import USUAL_LENGTHSCALE, inferred_basis
from .level import Level, Setup

_GROWTH = 1.7  # of the inducing points from level to level
_SVI_POINTS = 256
_TAME = 1e-7  # a least eigenvalue whose feature is of use at a modest amplitude


def sizes(setup: Setup) -> list[int]:
    """The inducing points of each solved field, level by level."""
    most = setup.settings.most_inducing(setup.problem)
    if setup.problem.equation is None:
        return [most]
    found = [most, max(1, round(most / _GROWTH))]
    while found[-1] / _GROWTH >= min(9 * 3 ** (len(setup.problem.domain.axes) - 1), 80):
        found.append(round(found[-1] / _GROWTH))
    return found[::-1]


def svi_bases(setup: Setup) -> dict[str, Basis]:
    """Bases of the paper's size, whose kernel matrices are far enough from singular for Adam."""
    axes, bases = len(setup.problem.domain.axes), {}
    size = setup.settings.inducing_points or (_SVI_POINTS if axes > 1 else _SVI_POINTS // 8)
    for field in setup.problem.solved_first:
        bases[field] = basis = setup.basis(field)
        basis.place(setup.fixed_lengthscales or basis.longest([1.0] * axes, size, _TAME), size)
    return bases


def next_bases(setup: Setup, size: int, coarser: Level | None) -> dict[str, Basis]:
    """Finer bases for the solved fields. The others keep theirs."""
    problem, bases = setup.problem, {}
    first = setup.fixed_lengthscales or [USUAL_LENGTHSCALE] * len(problem.domain.axes)
    for field in problem.solved_first:
        if field in problem.solved:
            bases[field] = _refined(setup, field, size, coarser)
        else:
            bases[field] = coarser.bases[field] if coarser else inferred_basis(setup, field, first)
    return bases


def _refined(setup: Setup, field: str, size: int, coarser: Level | None) -> Basis:
    basis, scales = setup.basis(field), setup.fixed_lengthscales
    learned = setup.settings.amplitude is None
    if scales is None:
        shape = _shape(coarser, field) if coarser else [1.0] * len(basis.lengthscales)
        # A large amplitude means that the solution is rough for its kernel. It then does better
        # with shorter length-scales, whose last features are further from rounding.
        amplitude = coarser.sites.priors[field].scale if coarser else 100
        least = FINEST * min(max(1, amplitude / 2) ** 2, 1e3) if learned else _TAME
        scales = basis.longest(shape, size, least)
    if coarser and learned:
        basis.offset.copy_(coarser.mean(field, basis.domain.landmarks(5).to(basis.offset)).mean())
    basis.place(scales, size, beyond=learned)
    return basis


def _shape(level: Level, field: str) -> list[float]:
    """Length-scales in proportion, shorter along the axes that the level resolves worst.

    The last features hold what the first ones could not. Where that part varies faster along an
    axis than those features usually do, the axis lacks resolution.
    """
    weights: Tensor = level.unknowns[level.system.columns[field]]
    points = level.problem.domain.interior(200).to(weights)
    tail = torch.cat(
        [weights[None], torch.randn(16, len(weights), dtype=weights.dtype).to(weights)]
    )
    tail[:, : int(0.6 * len(weights))] = 0
    excess, axes = [], range(points.shape[1])
    for axis in axes:
        slopes = level.mean(Derivative(field, tuple(int(a == axis) for a in axes)), points, tail)
        excess.append(float(rms(slopes[0]) / rms(slopes[1:].flatten())) + 1e-300)
    pairs = zip(level.bases[field].lengthscales, excess, strict=True)
    # The measure is noisy, so each level also forgets a little of the earlier ones' choices.
    return [scale**0.95 / max(each / max(excess), 0.5) ** 0.7 for scale, each in pairs]
