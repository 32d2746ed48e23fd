"""What a problem states beside its equation."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..arrays import Array

type Residual = Callable[[Any], Any]  # from a State to a tensor, or to a tuple of them


@dataclass(frozen=True)
class Condition:
    """A residual that is zero on some faces: a boundary or an initial condition.

    Beside the names of the equation, it can read the outward normal as ``s.n_x`` and so on, and a
    derivative along it as ``s.u_n``.

    Args:
        residual: Returns a tensor, or a tuple of them.
        on: One face or several. By default, all that are not periodic.

    Example:
        >>> robin = Condition(lambda s: s.u_n + 2 * s.u - 1, on=["x_min", "x_max"])
    """

    residual: Residual
    on: str | Sequence[str] | None = None


@dataclass(frozen=True)
class Periodic:
    """Joins the two ends of an axis, for every field and as many derivatives as the equation needs.

    Example:
        >>> ring = Periodic("x")
    """

    axis: str


@dataclass(frozen=True, eq=False)
class Observations:
    """Measured values of a field or of one of its derivatives.

    Args:
        field: A name such as ``"u"`` or ``"u_x"``.
        points: ``(n, axes)``.
        values: ``(n,)``.
        noise: The standard deviation of the measurements. By default it is learned. With 0, the
            values are as exact as a condition.

    Example:
        >>> gauges = Observations("u", [[0.2], [0.7]], [1.3, 0.9], noise=0.05)
    """

    field: str
    points: Array
    values: Array
    noise: float | None = None

    def __post_init__(self) -> None:
        if self.noise is not None and np.ndim(self.noise):
            raise ValueError("noise is one number. Give each noise level its own Observations.")
        if self.noise is not None and not 0 <= self.noise < math.inf:
            raise ValueError(f"noise is a standard deviation, so it cannot be {self.noise}.")
