"""Residuals in the one form that solvers use, with Jacobians by automatic differentiation."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from .names import Derivative, Names, State
from .statements import Residual


@dataclass(eq=False)
class Term:
    """The equation, a condition or a set of observations."""

    name: str
    function: Residual
    names: Names
    faces: tuple[str, ...] = ()
    points: Tensor | None = None  # of observations; solvers choose the others
    noise: float | None = 0.0  # None if it has to be learned
    reads: list[Derivative] = field(default_factory=list)
    rows: int = 0  # residuals at each point

    @property
    def is_equation(self) -> bool:
        """Whether it holds inside the domain."""
        return self.points is None and not self.faces


class Linear(NamedTuple):
    """A residual, ``(rows, n)``, and its slopes, ``(rows, reads or parameters, n)``."""

    residual: Tensor
    by_read: Tensor
    by_parameter: Tensor


@dataclass(frozen=True, eq=False)
class Placed:
    """A term at its points."""

    term: Term
    points: Tensor
    normals: Tensor | None = None

    def __getitem__(self, at: Tensor | slice) -> "Placed":
        return Placed(
            self.term, self.points[at], None if self.normals is None else self.normals[at]
        )

    def residual(self, values: Tensor, parameters: Tensor) -> Tensor:
        """``(rows, n)``, from the reads, ``(reads, n)``, and ``(parameters,)``."""
        return self._call(self._reader(values), self._spread(parameters))

    def linearised(self, values: Tensor, parameters: Tensor) -> Linear:
        """:meth:`residual` and its slopes, as constants."""
        with torch.inference_mode(False), torch.enable_grad():
            leaves = [
                v.detach().clone().requires_grad_() for v in (values, self._spread(parameters))
            ]
            residual = self._call(self._reader(leaves[0]), leaves[1])
            # Each point's residual depends on that point alone, so one pass serves them all.
            slopes = [
                torch.autograd.grad(row.sum(), leaves, retain_graph=True, materialize_grads=True)
                for row in residual
            ]
        # A norm has no slope at zero, where a solve often starts.
        by_read, by_parameter = (
            torch.stack(s).nan_to_num(0, 0, 0) for s in zip(*slopes, strict=True)
        )
        return Linear(residual.detach(), by_read, by_parameter)

    def check_finite(self, residual: Tensor) -> None:
        """Refuse a residual that cannot be evaluated where a solve starts."""
        bad = ~residual.isfinite().all(0)
        if bad.any():
            raise ValueError(
                f"The residual of the {self.term.name} is NaN or infinite at {int(bad.sum())} of "
                f"{len(bad)} points, the first at {self.points[bad][0].tolist()}. Check its "
                "formula. If it is undefined where the fields start, give the Problem a guess."
            )

    def discover(self, parameters: Tensor) -> None:
        """Record what the term reads and how many rows it has, and refuse what is not a PDE."""
        values: dict[Derivative, Tensor] = {}

        def read(derivative: Derivative) -> Tensor:
            start = torch.linspace(0.4, 0.6, len(self.points), dtype=torch.float64)
            return values.setdefault(derivative, start.requires_grad_()).clone()

        with torch.inference_mode(False), torch.enable_grad():
            residual = self._call(read, self._spread(parameters))
            if not residual.requires_grad:
                raise ValueError(
                    f"The {self.term.name} does not depend on any field. Write it as a residual "
                    "that should be zero, such as s.u - 1, with torch functions."
                )
            slopes = torch.autograd.grad(
                residual[:, 0].sum(), list(values.values()), materialize_grads=True
            )
        if any(slope[1:].nan_to_num(0, 0, 0).any() for slope in slopes):
            raise ValueError(
                f"The {self.term.name} mixes values at different points, as a sum or a mean does. "
                "A residual must act on each point alone."
            )
        self.term.reads, self.term.rows = list(values), len(residual)

    def _reader(self, values: Tensor) -> Callable[[Derivative], Tensor]:
        return lambda derivative: values[self.term.reads.index(derivative)].clone()

    def _spread(self, parameters: Tensor) -> Tensor:
        return parameters[:, None].expand(-1, len(self.points))

    def _call(self, read: Callable[[Derivative], Tensor], parameters: Tensor) -> Tensor:
        term = self.term
        try:
            result = term.function(State(term.names, self.points, self.normals, read, parameters))
        except (RuntimeError, TypeError, ValueError) as error:
            error.add_note(
                f"This is from the {term.name}. It is given tensors of many points, so use "
                "torch.sin and torch.where in place of math, NumPy and if."
            )
            raise
        rows = result if isinstance(result, tuple | list) and result else [result]
        for row in rows:
            if not isinstance(row, Tensor) or row.shape != (len(self.points),):
                found = f"shape {tuple(row.shape)}" if isinstance(row, Tensor) else repr(row)[:40]
                raise ValueError(
                    f"The residual of the {term.name} has the wrong shape: it gave {found} for "
                    f"{len(self.points)} points. Return a tensor with one value for each, "
                    "or a tuple of them for a system."
                )
            if not row.is_floating_point():
                raise TypeError(
                    f"The residual of the {term.name} is {row.dtype}, and must be real. Write "
                    "a = b as a - b, and a complex field as two real ones."
                )
        return torch.stack(list(rows)).to(self.points.dtype)
