"""The pointwise likelihood at q = 1 against q = 2, on clean data and with 5% grossly corrupted."""

import warnings
from functools import partial

import pyro_genuq as gq
from models import darcy, elliptic, surfaces

from .cases import Case
from .runs import Scores, options, report

SOLVERS = {"pointwise": partial(gq.QEP, q=1, likelihood="pointwise"), "q=2": partial(gq.QEP, q=2)}


def cases(outliers: float) -> dict[str, Case]:
    """Outliers in a forcing, in an inverse problem's data, and in regression data."""
    noisy = partial(surfaces.problem, surfaces.rastrigin, 2, noise=0.02, outliers=outliers)
    return {
        "elliptic": Case(partial(elliptic.problem, outliers), elliptic.truth),
        "darcy": Case(partial(darcy.problem, outliers=outliers), darcy.truth, "a"),
        "rastrigin": Case(noisy, surfaces.rastrigin),
    }


def run(problems: list[str], seed: int) -> dict[str, Scores]:
    """The scores of both solvers on each problem, clean and corrupted."""
    with warnings.catch_warnings(action="ignore", category=gq.UnresolvedWarning):  # it is scored
        return {
            f"{problem}/{outliers:.0%}/{name}": cases(outliers)[problem].solve(build, seed)[1]
            for problem in problems
            for outliers in (0, 0.05)
            for name, build in SOLVERS.items()
        }


def main(arguments: list[str] | None = None) -> None:
    parser = options(__doc__, "outliers", trains=False)
    parser.add_argument("--problems", nargs="+", choices=cases(0), default=list(cases(0)))
    args = parser.parse_args(arguments)
    args.out.mkdir(parents=True, exist_ok=True)
    report(args.out, {seed: run(args.problems, seed) for seed in args.seeds})


if __name__ == "__main__":
    main()
