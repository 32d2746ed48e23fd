"""Time and peak memory of a solve as its collocation points grow, at a fixed inducing count."""

import resource
import sys
from functools import partial

import pyro_genuq as gq

from .cases import CASES
from .runs import Scores, options, report


def main(arguments: list[str] | None = None) -> None:
    parser = options(__doc__, "collocation", trains=False)
    parser.add_argument("--problem", choices=CASES, default="burgers")
    parser.add_argument("--inducing-points", type=int, default=600)
    parser.add_argument("--points", type=int, nargs="+", default=[2_000, 20_000, 200_000])
    args = parser.parse_args(arguments)
    args.out.mkdir(parents=True, exist_ok=True)
    runs: dict[int, dict[str, Scores]] = {seed: {} for seed in args.seeds}
    for count in sorted(args.points):  # the peak of a process never falls
        build = partial(gq.QEP, inducing_points=args.inducing_points, collocation_points=count)
        for seed, found in runs.items():
            scores = CASES[args.problem].solve(build, seed)[1]
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            found[str(count)] = scores | {
                "peak_gb": peak / (1e9 if sys.platform == "darwin" else 1e6)
            }
    report(args.out, runs)


if __name__ == "__main__":
    main()
