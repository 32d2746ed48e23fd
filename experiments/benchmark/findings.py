"""What a part of the benchmark is given, and what it yields."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import pandas
import torch

from ..runs import Scores


@dataclass(frozen=True)
class Options:
    """The command's options."""

    device: torch.device
    repeats: int = 3
    seeds: Sequence[int] = (0, 1, 2)
    data: Path | None = None


@dataclass(frozen=True)
class Table:
    """Figures by row and column."""

    title: str
    rows: dict[str, Scores]

    def __str__(self) -> str:
        frame = pandas.DataFrame(list(self.rows.values()), list(self.rows))
        return f"\n{self.title}\n{frame.to_string(float_format=_shown, na_rep='-')}\n"

    def record(self) -> dict[str, Any]:
        """The figures as JSON values."""
        return {name: {k: _finite(v) for k, v in row.items()} for name, row in self.rows.items()}


@dataclass(frozen=True)
class Target:
    """A figure and the bound that it should keep. It is not finite if a race was never finished."""

    title: str
    value: float
    relation: Literal[">=", "<="]
    bound: float

    @property
    def goal(self) -> str:
        return f"{self.relation} {self.bound:.3g}"

    @property
    def met(self) -> bool:
        return self.value >= self.bound if self.relation == ">=" else self.value <= self.bound

    def __str__(self) -> str:
        if not math.isfinite(self.value):
            return f"{'':6} {self.title}: not reached (target {self.goal})"
        verdict = "met" if self.met else "MISSED"
        return f"{verdict:6} {self.title}: {_shown(self.value)} (target {self.goal})"

    def record(self) -> dict[str, Any]:
        """The figure, its target and the verdict, as JSON values."""
        return {"value": _finite(self.value), "target": self.goal, "met": self.met}


type Findings = Iterator[Table | Target | str]  # a string is a note


def absence(peer: str) -> str | None:
    """A note that the peer's package is not installed, or None if it is."""
    return None if find_spec(peer) else f"Skipped {peer}: install it with pip install '.[peers]'."


def _shown(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
