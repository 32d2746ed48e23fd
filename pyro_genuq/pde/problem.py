"""A PDE with its conditions, data and unknowns."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from ..arrays import as_examples
from ..seeding import seeded
from .domain import Box, Domain
from .names import Derivative, Names, State
from .priors import Priors
from .statements import Condition, Observations, Periodic, Residual
from .terms import Placed, Term

type Guess = float | Callable[[Any], Tensor]


class Problem:
    """A forward or inverse problem, for any of the solvers.

    A residual is a function of one argument, ``s``, that is zero where the statement holds. It
    reads axes (``s.x``), fields (``s.u``), derivatives (``s.u_xx``, ``s.u_xt``) and parameters
    (``s.nu``). Each is a float64 tensor with a value for each point, for use with torch functions.

    Args:
        domain: Where the fields live.
        equation: A residual, which returns a tuple for a system. Without one, the problem is
            regression on the observations.
        conditions: Any :class:`Condition` and :class:`Periodic`.
        fields: The unknown functions. Those that have no equation of their own are coefficients.
        observations: Any :class:`Observations`.
        parameters: A prior for each unknown scalar, by name.
        guess: Where a field starts: a number, or a function of ``s`` that reads only axes. It picks
            among several solutions, and keeps a solve away from where the residual is undefined.

    Example:
        >>> burgers = Problem(
        ...     Box(x=(-1, 1), t=(0, 1)),
        ...     equation=lambda s: s.u_t + s.u * s.u_x - 0.1 * s.u_xx,
        ...     conditions=[
        ...         Condition(lambda s: s.u + torch.sin(torch.pi * s.x), on="t_min"),
        ...         Condition(lambda s: s.u, on=["x_min", "x_max"]),
        ...     ],
        ... )
    """

    def __init__(
        self,
        domain: Domain,
        equation: Residual | None = None,
        conditions: Sequence[Condition | Periodic] = (),
        *,
        fields: str | Sequence[str] = ("u",),
        observations: Sequence[Observations] = (),
        parameters: Mapping[str, Distribution] | None = None,
        guess: Mapping[str, Guess] | None = None,
    ) -> None:
        if not isinstance(domain, Domain):
            raise TypeError(
                f"The domain must be a pde.Box or a pde.Mesh(...), not a {type(domain).__name__}."
            )
        self.domain, self.priors = domain, Priors(parameters or {})
        self.fields = (fields,) if isinstance(fields, str) else tuple(fields)
        self.names = Names(domain.axes, self.fields, tuple(self.priors.laws))
        self.guess = dict(guess or {})
        if unknown := set(self.guess) - set(self.fields):
            raise ValueError(f"guess has unknown fields {sorted(unknown)}. Use {self.fields}.")
        conditions = _listed(conditions, (Condition, Periodic), "conditions")
        rings = (self._axis(each.axis) for each in conditions if isinstance(each, Periodic))
        self.rings = tuple(dict.fromkeys(rings))  # the periodic axes
        self.terms: list[Term] = []
        if equation is not None:
            self._add(Term("equation", equation, self.names))
        for index, each in enumerate(conditions):
            if isinstance(each, Condition):
                faces = self._faces(each.on)
                name = f"condition {index} (on {', '.join(faces)})"
                self._add(Term(name, each.residual, self.names, faces))
        for axis in self.rings:
            self._add(self._ring(axis))
        for index, data in enumerate(_listed(observations, (Observations,), "observations")):
            self._add(self._observed(data, index))
        self._check_unknowns()

    @property
    def equation(self) -> Term | None:
        """The term that holds inside the domain."""
        return next((term for term in self.terms if term.is_equation), None)

    @property
    def solved(self) -> tuple[str, ...]:
        """The fields that the equation is solved for, one for each of its rows.

        They are those that it differentiates most often and, among equals, that have conditions.
        """
        if (equation := self.equation) is None:
            return ()

        def rank(field: str) -> tuple[int, ...]:
            order = max((sum(d.orders) for d in equation.reads if d.field == field), default=-1)
            uses = [term for term in self.terms[1:] if any(d.field == field for d in term.reads)]
            return order, any(term.faces for term in uses), len(uses)

        return tuple(sorted(self.fields, key=rank, reverse=True)[: equation.rows])

    @property
    def solved_first(self) -> tuple[str, ...]:
        """All the fields, starting with :attr:`solved`."""
        return tuple(dict.fromkeys((*self.solved, *self.fields)))

    @property
    def is_forward(self) -> bool:
        """Whether there is nothing to infer: no coefficient, no parameter and no noisy data."""
        exact = all(term.noise == 0 for term in self.terms)
        return exact and not len(self.priors) and len(self.solved) == len(self.fields)

    @property
    def is_closed(self) -> bool:
        """Whether the ends of each axis have about as many conditions as the equation's order."""
        reads = self.equation.reads if self.equation else []
        orders = [
            sum(max([0, *(d.orders[axis] for d in reads if d.field == f)]) for f in self.solved)
            for axis in range(len(self.domain.axes))
        ]
        given = {f: sum(t.rows * t.faces.count(f) for t in self.terms) for f in self.domain.faces}
        # A flow's pressure needs no condition of its own.
        return bool(reads) and self.domain.is_enclosed(given, [0.8 * order for order in orders])

    @property
    def lacks_conditions(self) -> bool:
        """Whether part of a mesh's boundary has no condition, under an equation that needs one."""
        reads, axes = self.equation.reads if self.equation else [], range(len(self.domain.axes))
        elliptic = all(any(read.orders[axis] > 1 for read in reads) for axis in axes)
        stated = all(term.points is None for term in self.terms)
        return elliptic and stated and not (isinstance(self.domain, Box) or self.is_closed)

    @property
    def time_axis(self) -> int | None:
        """The axis with conditions at its start and none at its end, or the last of several."""
        faces = {face for term in self.terms for face in term.faces}
        axes = [
            index
            for index, axis in enumerate(self.domain.axes)
            if f"{axis}_min" in faces and f"{axis}_max" not in faces and index not in self.rings
        ]
        return axes[-1] if axes and isinstance(self.domain, Box) else None

    def continuous(self, axis: int) -> list[Derivative]:
        """What must not jump across an axis: each field, and the derivatives below its highest."""
        reads = self.equation.reads if self.equation else []
        return [
            Derivative(field, tuple(n * (a == axis) for a in range(len(self.domain.axes))))
            for field in self.fields
            for n in range(max([1, *(d.orders[axis] for d in reads if d.field == field)]))
        ]

    @property
    def noise_groups(self) -> list[list[Term]]:
        """The terms that share a noise scale: all that are exact, then each set of noisy data."""
        groups = [[term for term in self.terms if term.noise == 0]]
        groups += [[term] for term in self.terms if term.noise != 0]
        return [group for group in groups if group]

    def guessed(self, field: str, points: Tensor) -> Tensor:
        """The guess for a field at ``points``."""
        guess, names = self.guess[field], Names(self.domain.axes, (), ())
        empty = points.new_empty(0, len(points))
        value = (
            guess(State(names, points, None, lambda _: empty, empty)) if callable(guess) else guess
        )
        return as_examples(value + 0 * points[:, 0], f"The guess for {field}")

    def probe(self, term: Term) -> Placed:
        """A term at a few points that are the same in every release."""
        if term.points is not None:
            return Placed(term, term.points)
        return Placed(term, *self.domain.probes(*term.faces[:1]))

    def _add(self, term: Term) -> None:
        if not callable(term.function):
            raise TypeError(f"The {term.name} must be a function of s, such as lambda s: s.u_xx.")
        with seeded(0, torch.device("cpu")):
            self.probe(term).discover(self.priors.values(self.priors.centre))
        self.terms.append(term)

    def _axis(self, name: str) -> int:
        if not isinstance(self.domain, Box):
            raise ValueError("Only an axis of a pde.Box can be Periodic, not one of a Mesh.")
        if name not in self.domain.axes:
            raise ValueError(f"Unknown axis {name!r}. The axes are {self.domain.axes}.")
        return self.domain.axes.index(name)

    def _faces(self, on: str | Sequence[str] | None) -> tuple[str, ...]:
        every = self.domain.faces
        if on is None:
            on = [face for i, face in enumerate(self.domain.whole) if i // 2 not in self.rings]
        faces = (on,) if isinstance(on, str) else tuple(dict.fromkeys(on))
        if not faces:
            raise ValueError("A condition is on no face. Name one with on=, or leave it out.")
        for face in faces:
            if face not in every:
                raise ValueError(f"Unknown boundary {face!r}. The faces are {every}.")
        return faces

    def _ring(self, axis: int) -> Term:
        matched = self.continuous(axis)

        def jumps(s: State) -> list[Tensor]:
            return [s._read(each) - s._read(each._replace(across=axis)) for each in matched]

        name = f"periodic condition along {self.domain.axes[axis]}"
        return Term(name, jumps, self.names, (self.domain.faces[2 * axis],))

    def _observed(self, data: Observations, index: int) -> Term:
        derivative = self.names.derivative(data.field)
        points = self.domain.checked(data.points, f"observed points of {data.field}")
        values = as_examples(data.values, f"The observed values of {data.field}").double()
        if values.shape not in ((len(points),), (len(points), 1)):
            raise ValueError(
                f"The observed values of {data.field} have shape {tuple(values.shape)}. Give "
                f"({len(points)},), one for each point."
            )
        values = values.detach().flatten().clone()

        def misfit(s: State) -> Tensor:
            read = s._read(derivative)
            return read - values.to(read)

        name = f"observations {index} (of {data.field})"
        noise = None if data.noise is None else float(data.noise)
        return Term(name, misfit, self.names, (), points.detach().cpu().clone(), noise)

    def _check_unknowns(self) -> None:
        if self.equation is None and all(term.points is None for term in self.terms):
            raise ValueError("The problem has neither an equation nor observations. Give one.")
        used = {read.field for term in self.terms for read in term.reads}
        if unused := [field for field in self.fields if field not in used]:
            raise ValueError(f"Nothing reads the fields {unused}. Use them, or leave them out.")
        if not self.fields:
            raise ValueError("The problem has no field. Name at least one, as in fields=('u',).")


def _listed(items: Any, kinds: tuple[type, ...], name: str) -> list[Any]:
    items = list(items) if isinstance(items, list | tuple) else [items]
    for item in items:
        if not isinstance(item, kinds):
            options = " or ".join(f"pde.{kind.__name__}(...)" for kind in kinds)
            raise TypeError(f"Each of the {name} must be a {options}, not a {type(item).__name__}.")
    return items
