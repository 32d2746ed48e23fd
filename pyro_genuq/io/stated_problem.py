"""What a model file records of a PDE, to tell whether it is loaded with the same one."""

import math
from typing import Any

import torch

from ..pde import Problem
from ..seeding import seeded


def describe(problem: Problem) -> dict[str, Any]:
    """The problem's structure, and each residual at a few fixed states, as JSON values."""
    names, terms = problem.names, []
    for term in problem.terms:
        each = problem.probe(term)
        steps = torch.arange(len(each.points), dtype=torch.float64)
        # By name, so that the order in which a formula reads them does not matter.
        spelled = [names.spell(read) + "'" * (read.across is not None) for read in term.reads]
        values = torch.stack(
            [0.5 + 0.3 * torch.sin(steps + sorted(spelled).index(s)) for s in spelled]
        )
        with seeded(0, values.device), torch.no_grad():
            residual = each.residual(values, values.new_full((len(names.parameters),), 0.5))
        probes = residual[:, :7].nan_to_num(0, 0, 0).flatten().tolist()
        terms.append(
            {
                "faces": list(term.faces),
                "reads": sorted(spelled),
                "points": len(steps),
                "probes": probes,
            }
        )
    return {
        "domain": [list(names.axes), problem.domain.lower.tolist(), problem.domain.upper.tolist()],
        "fields": list(names.fields),
        "parameters": list(names.parameters),
        "terms": terms,
    }


def check_same(problem: Problem, saved: dict[str, Any]) -> None:
    """Refuse another problem than the one that was saved."""
    own = describe(problem)
    differences = [key for key in ("domain", "fields", "parameters") if own[key] != saved[key]]
    if len(own["terms"]) != len(saved["terms"]):
        differences.append("the number of conditions and observations")
    else:
        pairs = zip(problem.terms, own["terms"], saved["terms"], strict=True)
        differences += [
            f"the {term.name}" for term, here, there in pairs if not _alike(here, there)
        ]
    if differences:
        raise ValueError(
            f"problem is not the one that was saved. It differs in {' and '.join(differences)}. "
            "Build it as it was, or solve the new one with gq.fit."
        )


def _alike(here: dict[str, Any], there: dict[str, Any]) -> bool:
    if {**here, "probes": len(here["probes"])} != {**there, "probes": len(there["probes"])}:
        return False
    return math.dist(here["probes"], there["probes"]) <= 1e-6 * math.hypot(*there["probes"])
