"""What the user may fix about the solver, checked."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..arrays import check_whole
from ..pde import Problem
from .basis import KERNELS
from .distribution import check_q

MOST_INDUCING_POINTS = 6000  # over all fields
MOST_ENTRIES = 3e8  # in the matrices of one solve, which is 2.4 GB


@dataclass(frozen=True)
class Settings:
    """The keyword arguments of :class:`QEP`, which describes them."""

    q: float = 1.0
    likelihood: str = "joint"
    kernel: str | None = None
    tolerance: float = 1e-7
    inducing_points: int | None = None
    collocation_points: int | None = None
    boundary_points: int | None = None
    lengthscale: float | Sequence[float] | None = None
    amplitude: float | None = None
    noise: float | Sequence[float] | None = None

    def check(self, problem: Problem) -> None:
        """Refuse values that make no sense, alone or for this problem."""
        check_q(self.q)
        for name, options in (("likelihood", ("joint", "pointwise")), ("kernel", (*KERNELS, None))):
            if getattr(self, name) not in options:
                raise ValueError(f"Unknown {name} {getattr(self, name)!r}. Choose from {options}.")
        for name in ("inducing_points", "collocation_points", "boundary_points"):
            if getattr(self, name) is not None:
                check_whole(getattr(self, name), name)
        lengths = {
            "tolerance": 1,
            "amplitude": 1,
            "noise": 2,
            "lengthscale": len(problem.domain.axes),
        }
        for name, length in lengths.items():
            values = numbers(getattr(self, name), length)
            if values is not None and not (
                len(values) == length and all(0 < v < math.inf for v in values)
            ):
                many = f", or {length} of them" if length > 1 else ""
                raise ValueError(
                    f"{name} must be a positive number{many}, not {getattr(self, name)}."
                )
        if (self.inducing_points or 0) * len(problem.fields) > MOST_INDUCING_POINTS:
            raise ValueError(
                f"The limit is {MOST_INDUCING_POINTS} inducing points over all fields. "
                "Lower inducing_points."
            )
        reads, rows = (len(eq.reads), eq.rows) if (eq := problem.equation) else (0, 0)
        most, fields = self.budget(problem), len(problem.fields)
        points = (self.collocation_points or 3 * most) * (reads + 3 * rows * fields)
        for term in problem.terms:
            count = (
                len(term.faces) * (self.boundary_points or 0)
                if term.points is None
                else len(term.points)
            )
            points += count * (len(term.reads) + 3 * term.rows * fields)
        if points * most > MOST_ENTRIES:
            raise ValueError(
                f"With {most} inducing points, the solve would need {8e-9 * points * most:.1f} GB, "
                f"and the limit is {8e-9 * MOST_ENTRIES:.1f}. Lower inducing_points, or use fewer "
                "collocation_points or observations."
            )

    def kernel_of(self, field: str, problem: Problem) -> str:
        """A field's kernel. A coefficient is seldom smooth, and data hardly show its roughness."""
        orders = [max(d.orders) for term in problem.terms for d in term.reads if d.field == field]
        rough = problem.equation is not None and field not in problem.solved and max(orders) <= 3
        return self.kernel or ("matern72" if rough else "rbf")

    def budget(self, problem: Problem) -> int:
        """The most inducing points for one field."""
        total = {1: 400, 2: 1400}.get(len(problem.domain.axes), 2000)
        return self.inducing_points or round(total / max(1, len(problem.solved)) ** 0.6)


def numbers(given: float | Sequence[float] | None, length: int) -> list[float] | None:
    """A list, from one number for all or from one for each."""
    if given is None:
        return None
    values = torch.as_tensor(given, dtype=torch.float64)
    return list((values.flatten() if values.ndim else values.expand(length)).tolist())
