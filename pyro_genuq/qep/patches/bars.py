"""The error bars of a solution on patches."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...pde.terms import Placed
from ...pde.units import rms
from ...solvers.check import UNRESOLVED, relative_residual
from .budget import Budget
from .marking import Marks, shortfall
from .partition import Partition
from .polynomials import polynomials
from .system import PatchSystem

_MODES = 24
_SLOWEST = 0.85  # the most that the finer solve's error is taken to be of this one's
_STEP_SAFETY = 1.5
_UNRESOLVED = 1 / 3  # the shortfall at which nothing is known
_ROUNDING = 1e-14


@dataclass(frozen=True)
class Bars:
    """A solution, and functions whose sum with standard weights is as large as its error.

    Attributes:
        partition: The solution.
        modes: Those functions' weights, ``(patches, fields, features, modes)``.
        scales: Of the fields.
        error: The estimated relative error of the worst field.
        converged: Whether the steps did, to something that the equation determines.
    """

    partition: Partition
    modes: Tensor
    scales: Tensor
    error: float
    converged: bool

    @classmethod
    def of(
        cls, system: PatchSystem, sizes: Tensor, budget: Budget, rival: Partition | None = None
    ) -> "Bars":
        """Measure the error by a solve with more features. No field is smaller than its ``sizes``.

        The posterior says where errors are and how they travel, but takes the residual for white
        noise, which it is not. So the step to the finer solve sets its scale, and is one more mode.
        The step to a ``rival`` solution takes its place if it is longer.
        """
        own = system.partition
        partition = own.with_degree(own.degree + (2 if own.lower.shape[1] < 3 else 1))
        converged = system.converged and _meets_equation(own, system.scales) and _is_held(system)
        finer = system.on(partition).solve(6 * converged, late=budget.is_late)
        step = finer.partition.weights - partition.weights
        ratio = min(shortfall(finer) / max(shortfall(system), 1e-300), _SLOWEST)
        if rival is not None:
            other = partition.fitted(lambda at, _: rival.values(at)).weights - partition.weights
            if other.norm() > step.norm():
                step, ratio = other, _SLOWEST
        modes = system.response(system.noise(_MODES)).nan_to_num(0, 0, 0) / _MODES**0.5
        points, owners, weights = partition.quadrature()

        def sampled(each: Tensor, of: Partition) -> Tensor:
            return replace(of, weights=each).values(points, owners).square()

        variances = torch.stack([sampled(mode, own) for mode in modes.unbind(3)]).sum(0)
        stds, errors = (weights @ variances).sqrt(), (weights @ sampled(step, partition)).sqrt()
        errors = (errors / (1 - ratio)).maximum(ratio**2 * stds)
        magnitudes = (weights @ sampled(own.weights, own)).sqrt().maximum(1e-3 * sizes)
        # Far from resolved, both solves are wrong alike. The prior is then all that is known.
        doubt = min(1, Marks.of(system).misfit / _UNRESOLVED) ** 2 if converged else 1
        doubts = 2 * doubt * sizes.maximum(system.scales) + _ROUNDING * magnitudes
        gains = (errors / stds).nan_to_num(0, 0)
        # A little of the error is everywhere, wherever the modes happen to put it.
        typical = gains * (weights @ variances.clamp_min(1e-300).log() / 2).exp()
        padding = (0, 0, 0, step.shape[2] - modes.shape[2])
        modes = torch.nn.functional.pad(gains[:, None, None] * modes, padding)
        modes += _smooth(partition, typical.hypot(doubts))
        error = float((errors.hypot(doubts) / magnitudes).nan_to_num(math.inf).max())
        modes = torch.cat([modes, _STEP_SAFETY * step[..., None]], 3)
        return cls(partition, modes, system.scales, error, converged)


def _meets_equation(partition: Partition, scales: Tensor) -> bool:
    """Whether it holds outside thin features. Small patches alone make weighted residuals small."""
    problem = partition.problem
    assert problem.equation is not None
    placed = Placed(problem.equation, problem.domain.interior(1000).to(scales))
    unit = problem.domain.to_unit(placed.points)
    values = partition.read(placed.term.reads, unit, partition.locate(unit))
    sizes = dict(zip(problem.fields, scales.tolist(), strict=True))
    return relative_residual(problem, [placed], [values], scales[:0], sizes, True) < UNRESOLVED


def _is_held(system: PatchSystem) -> bool:
    """Whether the problem fixes the solution's size. At a resonance, nothing but damping does."""
    free = replace(system.partition, weights=system.undetermined()).spreads()
    return bool((free < 0.1 * system.scales).all())


def _smooth(partition: Partition, sizes: Tensor) -> Tensor:
    """Modes that are smooth over the whole domain, and add up to ``sizes``."""
    slow = polynomials(partition.lower.shape[1], 3, sizes.device)
    draws = torch.randn(len(sizes), _MODES, len(slow), dtype=sizes.dtype, device=sizes.device)
    draws /= 1 + slow.degrees.square().sum(1)
    draws *= (sizes / rms(draws.norm(dim=2)) / _MODES**0.5)[:, None, None]
    found = partition.fitted(lambda points, _: slow.values(points) @ draws.flatten(0, 1).T)
    return found.weights.unflatten(1, draws.shape[:2]).mT
