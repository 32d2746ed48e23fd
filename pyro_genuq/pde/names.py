"""Names such as ``u_xt``, and the object through which a residual reads them."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


class Derivative(NamedTuple):
    """A field differentiated ``orders[a]`` times along each axis ``a``."""

    field: str
    orders: tuple[int, ...]
    across: int | None = None  # if set, it is read at the far end of this axis


@dataclass(frozen=True)
class Names:
    """All that a problem has named."""

    axes: tuple[str, ...]
    fields: tuple[str, ...]
    parameters: tuple[str, ...]

    def __post_init__(self) -> None:
        names = (*self.axes, *self.fields, *self.parameters)
        for name, count in Counter(names).items():
            if not isinstance(name, str) or not name.isidentifier() or name.startswith("_"):
                raise ValueError(f"{name!r} cannot be a name. Use one like 'u' or 'kappa'.")
            if count > 1 or (self._split(name) or (name,))[0] != name:
                raise ValueError(
                    f"{name!r} would mean two things among the axes, the fields, their derivatives "
                    "and the parameters. Rename one."
                )

    def find(self, name: str) -> Derivative | None:
        """What ``name`` stands for, if it is a field or a derivative of one."""
        if split := self._split(name):
            return Derivative(split[0], tuple(split[1].count(axis) for axis in self.axes))
        return None

    def derivative(self, name: str | None) -> Derivative:
        """:meth:`find`, or an error. ``None`` is the first field."""
        found = self.find(self.fields[0] if name is None else name)
        if found is None:
            raise ValueError(f"Unknown field {name!r}. {self.advice()}")
        return found

    def spell(self, derivative: Derivative) -> str:
        """The inverse of :meth:`find`."""
        along = "".join(axis * n for axis, n in zip(self.axes, derivative.orders, strict=True))
        return f"{derivative.field}_{along}" if along else derivative.field

    def advice(self) -> str:
        """What the valid names are."""
        example = f"{self.fields[0]}_{self.axes[0]}{self.axes[-1]}"
        known = f", and the parameters are {self.parameters}" if self.parameters else ""
        return (
            f"The fields are {self.fields}, with derivatives such as {example} along the axes "
            f"{self.axes}{known}."
        )

    def _split(self, name: str) -> tuple[str, list[str]] | None:
        axis = "|".join(sorted(self.axes, key=len, reverse=True))
        for field in self.fields:
            if match := re.fullmatch(f"{field}_((?:{axis})+)", str(name)):
                return field, re.findall(axis, match[1])
        return (name, []) if name in self.fields else None


class State:
    """What a residual is given. Each attribute is a tensor with one value for each point."""

    def __init__(
        self,
        names: Names,
        points: Tensor,
        normals: Tensor | None,
        read: Callable[[Derivative], Tensor],
        parameters: Tensor,
    ) -> None:
        self._names, self._normals, self._read = names, normals, read
        self._points = points
        # Copies, since a residual may well work in place.
        self.__dict__ |= zip(names.axes, points.T.clone(), strict=True)
        self.__dict__ |= zip(names.parameters, parameters.clone(), strict=True)

    def __getattr__(self, name: str) -> Tensor:
        if name.startswith("_"):
            raise AttributeError(name)
        names = self._names
        if derivative := names.find(name):
            return self._read(derivative)
        stem, _, last = name.partition("_")
        component, slope = stem == "n" and last in names.axes, names.find(name.removesuffix("_n"))
        if not (component or slope):
            raise ValueError(f"Unknown name s.{name}. {names.advice()}")
        if self._normals is None:
            raise ValueError(f"s.{name} needs the outward normal, which only a Condition has.")
        if slope is None:
            return self._normals[:, names.axes.index(last)].clone()
        total = 0 * self._normals[:, 0]
        for axis, normal in enumerate(self._normals.T):
            orders = tuple(n + (a == axis) for a, n in enumerate(slope.orders))
            total = total + normal * self._read(Derivative(slope.field, orders))
        return total
