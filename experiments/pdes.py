"""Solve the Q-EP paper's problems with default settings, and draw each solution."""

from collections.abc import Callable
from functools import partial

from matplotlib import pyplot

import pyro_genuq as gq
from pyro_genuq.solvers import Solver

from .cases import CASES
from .runs import Scores, options, report

SOLVERS: dict[str, Callable[[gq.pde.Problem], Solver]] = {
    "qep": gq.QEP,
    "pinn": gq.PINN,
    "bayesian_pinn": gq.BayesianPINN,
    "flow_pinn": partial(gq.BayesianPINN, guide="flow"),
}


def main(arguments: list[str] | None = None) -> None:
    parser = options(__doc__, "pdes")
    parser.add_argument("--problems", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--solvers", nargs="+", choices=SOLVERS, default=["qep"])
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args(arguments)
    args.out.mkdir(parents=True, exist_ok=True)
    runs: dict[int, dict[str, Scores]] = {seed: {} for seed in args.seeds}
    for problem in args.problems:
        case, first = CASES[problem], {}
        for name in args.solvers:
            for seed in reversed(args.seeds):
                first[name], scores = case.solve(SOLVERS[name], seed, args.device, args.epochs)
                runs[seed][f"{problem}/{name}"] = scores
            figure = gq.plots.solution(first[name], case.truth, field=case.field)
            figure.savefig(args.out / f"{problem}_{name}.png")
            pyplot.close(figure)
        points = first[name].problem.domain.grid(50)
        table = gq.compare(first, points, case.truth(points), field=case.field, seed=args.seeds[0])
        table.to_csv(args.out / f"{problem}.csv")
    report(args.out, runs)


if __name__ == "__main__":
    main()
