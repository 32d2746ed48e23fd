"""What a model file records of a PDE, to tell whether it is loaded with the same one."""

import math
from typing import Any

import torch
from torch import Tensor

from ..pde import Problem
from ..pde.terms import Term
from ..seeding import seeded

type Part = dict[str, Any]  # "form" must be equal, and each list in "probes" nearly so


def describe(problem: Problem) -> dict[str, Part]:
    """Each part of the problem by name: its form, and what it gives at a few fixed states."""
    domain, free = problem.domain, torch.tensor([-1.0, 0.5], dtype=torch.float64)
    parts: dict[str, Part] = {
        "domain": {"form": list(domain.axes), "probes": domain.outline()},
        "names": {"form": [list(problem.fields), list(problem.names.parameters)], "probes": []},
    }
    states = free[:, None].expand(-1, len(problem.priors))
    for name, (values, _) in problem.priors.constrained(states).items():
        densities = problem.priors.laws[name].log_prob(values)
        parts[f"prior of {name}"] = {"form": [], "probes": [values.tolist(), densities.tolist()]}
    return parts | {term.name: _term(problem, term) for term in problem.terms}


def check_same(problem: Problem, saved: dict[str, Part]) -> None:
    """Refuse another problem than the one that was saved."""
    own = describe(problem)
    if differences := [name for name in own | saved if not _alike(own.get(name), saved.get(name))]:
        raise ValueError(
            "problem is not the one that was saved. It differs in the "
            f"{' and the '.join(differences)}. Build it as it was, or solve the new one."
        )


def _term(problem: Problem, term: Term) -> Part:
    each, names = problem.probe(term), problem.names
    steps = torch.arange(len(each.points), dtype=torch.float64)
    # By name, so that the order in which a formula reads them does not matter.
    reads = [names.spell(read) + "'" * (read.across is not None) for read in term.reads]
    values = torch.stack([0.5 + 0.3 * torch.sin(steps + sorted(reads).index(r)) for r in reads])
    values *= term.points is None  # at zero, the residual of observations is the data
    with seeded(0, values.device), torch.no_grad():
        residual = each.residual(values, values.new_full((len(names.parameters),), 0.5))
    return {
        "form": [sorted(reads), len(steps), term.noise],
        "probes": [_sketch(row) for row in (*residual.nan_to_num(0, 0, 0), *each.points.T)],
    }


def _sketch(values: Tensor) -> list[float]:
    """Three sums, of which a change to any value or to their order changes at least one."""
    steps = torch.arange(1, len(values) + 1, dtype=torch.float64)
    return [float(torch.sin(wave * steps) @ values) for wave in (1, 2, 3)]


def _alike(here: Part | None, there: Part | None) -> bool:
    if (
        not here
        or not there
        or here["form"] != there["form"]
        or len(here["probes"]) != len(there["probes"])
    ):
        return False
    pairs = zip(here["probes"], there["probes"], strict=True)
    return all(math.dist(new, old) <= 1e-6 * math.hypot(*old) for new, old in pairs)
