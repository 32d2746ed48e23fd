"""What q changes, at the Q-EP paper's sizes: 24 x 24 + 100 points and 256 inducing points."""

import warnings
from functools import partial
from typing import Any

from matplotlib.figure import Figure

import pyro_genuq as gq

from .cases import CASES
from .runs import Scores, options, report

QS = (0.5, 1.0, 1.5, 2.0, 2.5)
PROBLEMS = ("eikonal", "burgers", "elliptic", "darcy", "rastrigin")
COUNTS = (100, 200, 400, 800, 1600, 3200)
PAPER: dict[str, Any] = {
    "kernel": "matern52",
    "inducing_points": 256,
    "collocation_points": 576,
    "boundary_points": 25,
}
VARIANTS: dict[str, dict[str, Any]] = {
    "joint": {},
    "pointwise": {"likelihood": "pointwise"},
    "fixed_amplitude": {"amplitude": 1.0},
}


def run(problems: list[str], seed: int) -> dict[str, Scores]:
    """Every variant at every q, and the joint likelihood at every count for q of 1 and 2."""
    settings: dict[str, tuple[str, dict[str, Any]]] = {
        f"{problem}/{name}/q={q}": (problem, PAPER | variant | {"q": q})
        for problem in problems
        for name, variant in VARIANTS.items()
        for q in QS
    }
    for problem in (each for each in problems if each != "rastrigin"):
        for q, count in ((q, count) for q in (1.0, 2.0) for count in COUNTS):
            counts = {"collocation_points": count, "boundary_points": round(count**0.5) + 1}
            settings[f"{problem}/{count} points/q={q}"] = problem, PAPER | counts | {"q": q}
    with warnings.catch_warnings(action="ignore", category=gq.UnresolvedWarning):  # it is scored
        return {
            name: CASES[problem].solve(partial(gq.QEP, **given), seed)[1]
            for name, (problem, given) in settings.items()
        }


def convergence(medians: dict[str, Scores], problems: list[str]) -> Figure:
    """The error against the number of collocation points."""
    figure = Figure(figsize=(3.2 * len(problems), 3), layout="constrained")
    for ax, problem in zip(
        figure.subplots(1, len(problems), squeeze=False)[0], problems, strict=True
    ):
        for q, style in ((1.0, "o-"), (2.0, "x--")):
            errors = [medians[f"{problem}/{count} points/q={q}"]["error"] for count in COUNTS]
            ax.loglog(COUNTS, errors, style, label=f"q = {q:g}")
        ax.set(title=problem, xlabel="collocation points", ylabel="relative error")
        ax.legend()
    return figure


def main(arguments: list[str] | None = None) -> None:
    parser = options(__doc__, "q_sweep", trains=False)
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    args = parser.parse_args(arguments)
    args.out.mkdir(parents=True, exist_ok=True)
    medians = report(args.out, {seed: run(args.problems, seed) for seed in args.seeds})
    if pdes := [problem for problem in args.problems if problem != "rastrigin"]:
        convergence(medians, pdes).savefig(args.out / "convergence.png")


if __name__ == "__main__":
    main()
