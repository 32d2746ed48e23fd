"""What the user may fix about the solver, checked."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real

import torch

from ..arrays import check_whole
from ..memory import check_room
from ..pde import Problem
from .basis import KERNELS
from .distribution import check_q

MOST_INDUCING_POINTS = 6000  # over all fields
MOST_POINTS = 10**7
MOST_ENTRIES = 3e8  # in the matrices of one solve, which is 2.4 GB


@dataclass(frozen=True)
class Settings:
    """The keyword arguments of :class:`QEP`, which describes them."""

    q: float = 1.0
    likelihood: str = "joint"
    kernel: str | None = None
    tolerance: float | None = None
    inducing_points: int | None = None
    collocation_points: int | None = None
    boundary_points: int | None = None
    lengthscale: float | Sequence[float] | None = None
    amplitude: float | None = None
    noise: float | Sequence[float] | None = None
    budget: int | None = None
    time_limit: float = 300.0

    def check(self, problem: Problem) -> None:
        """Refuse values that make no sense, alone or for this problem."""
        check_q(self.q)
        for name, options in (("likelihood", ("joint", "pointwise")), ("kernel", (*KERNELS, None))):
            if getattr(self, name) not in options:
                raise ValueError(f"Unknown {name} {getattr(self, name)!r}. Choose from {options}.")
        for name in ("inducing_points", "collocation_points", "boundary_points", "budget"):
            if getattr(self, name) is not None:
                check_whole(getattr(self, name), name)
        lengths = {
            "tolerance": 1,
            "time_limit": 1,
            "amplitude": 1,
            "noise": 2,
            "lengthscale": len(problem.domain.axes),
        }
        for name, length in lengths.items():
            given = getattr(self, name)
            if given is None and name != "time_limit":
                continue
            listed = length > 1 or name == "lengthscale"
            plain = isinstance(given, Real | torch.Tensor) or (
                listed and not isinstance(given, str)
            )
            values = (plain and numbers(given, length)) or []
            if len(values) != length or not all(0 < v < math.inf for v in values):
                many = f", or {length} of them" if length > 1 else ""
                raise ValueError(f"{name} must be a positive number{many}, not {given!r}.")
        if (self.inducing_points or 0) * len(problem.fields) > MOST_INDUCING_POINTS:
            raise ValueError(
                f"The limit is {MOST_INDUCING_POINTS} inducing points over all fields. "
                "Lower inducing_points."
            )
        if (self.collocation_points or 0) > MOST_POINTS:
            raise ValueError(f"The limit is {MOST_POINTS:,} points. Lower collocation_points.")
        if self.budget and self.inducing_points:
            raise ValueError("inducing_points takes the place of budget. Give only one of them.")
        reads, rows = (len(eq.reads), eq.rows) if (eq := problem.equation) else (0, 0)
        most, fields = self.most_inducing(problem), len(problem.fields)
        points = min(self.collocation_points or 3 * most, most_held(most)) * (
            reads + 3 * rows * fields
        )
        for term in problem.terms:
            count = (
                len(term.faces) * (self.boundary_points or 0)
                if term.points is None
                else len(term.points)
            )
            points += count * (len(term.reads) + 3 * term.rows * fields)
        remedy = "Lower inducing_points, or use fewer boundary_points or observations."
        if points * most > MOST_ENTRIES:
            raise ValueError(
                f"With {most} inducing points, the solve would need {8e-9 * points * most:.1f} GB, "
                f"and the limit is {8e-9 * MOST_ENTRIES:.1f}. {remedy}"
            )
        if self.inducing_points:  # otherwise refinement may well end long before that size
            what = f"A solve with {most} inducing points"
            check_room(8 * points * most, torch.device("cpu"), what, remedy)

    def kernel_of(self, field: str, problem: Problem) -> str:
        """A field's kernel. A coefficient is seldom smooth, and data hardly show its roughness."""
        orders = [max(d.orders) for term in problem.terms for d in term.reads if d.field == field]
        rough = problem.equation is not None and field not in problem.solved and max(orders) <= 3
        return self.kernel or ("matern72" if rough else "rbf")

    @property
    def goal(self) -> float:
        """The relative error at which refinement ends."""
        return self.tolerance or 1e-7

    def kernel_goal(self, problem: Problem) -> float:
        """The error above which patches take over. They cost far more with each further axis."""
        return self.tolerance or {3: 1e-4, 4: 1e-3}.get(len(problem.domain.axes), self.goal)

    def most_inducing(self, problem: Problem) -> int:
        """The most inducing points for one field."""
        total = {1: 400, 2: 1400}.get(len(problem.domain.axes), 2000)
        usual = round(total / max(1, len(problem.solved)) ** 0.6)
        share = self.most_weights(problem) // len(problem.fields)
        return self.inducing_points or max(1, min(usual, share))

    def most_weights(self, problem: Problem) -> int:
        """The most weights on patches, over all fields."""
        return self.budget or {1: 20_000, 2: 80_000}.get(len(problem.domain.axes), 16_000)

    def allows_patches(self, problem: Problem) -> bool:
        """Whether the problem is a forward one, and the user has left its process free."""
        counts = self.inducing_points, self.collocation_points, self.boundary_points
        fixed = (self.kernel, *counts, self.lengthscale, self.amplitude, self.noise)
        free = all(each is None for each in fixed) and self.likelihood == "joint"
        return free and problem.is_forward


def most_held(inducing_points: int) -> int:
    """The most collocation points whose matrices are held at once."""
    return max(8 * inducing_points, 2000)


def numbers(given: float | Sequence[float] | None, length: int) -> list[float] | None:
    """A list, from one number for all or from one for each."""
    if given is None:
        return None
    values = torch.as_tensor(given, dtype=torch.float64)
    return list((values.flatten() if values.ndim else values.expand(length)).tolist())
