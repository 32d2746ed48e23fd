"""Recover Burgers' viscosity from 50 noisy points, with fresh data for each seed."""

import torch

import pyro_genuq as gq
from models import burgers

from .runs import Scores, options, report


def run(seed: int) -> Scores:
    """The 95% interval of the viscosity, and whether it holds the truth."""
    torch.manual_seed(seed)
    solver = gq.QEP(burgers.inverse())
    history = gq.fit(solver, seed=seed)
    draws = solver.sample_parameters(4000, seed=seed)["nu"]
    lower, upper = (float(end) for end in gq.Prediction.from_draws(draws[:, None]).interval(0.95))
    covered = float(lower <= burgers.VISCOSITY <= upper)
    return {"lower": lower, "upper": upper, "covered": covered, "seconds": history.seconds}


def main(arguments: list[str] | None = None) -> None:
    parser = options(__doc__, "viscosity", trains=False)
    parser.set_defaults(seeds=list(range(20)))
    args = parser.parse_args(arguments)
    args.out.mkdir(parents=True, exist_ok=True)
    runs = {seed: {"viscosity": run(seed)} for seed in args.seeds}
    report(args.out, runs)
    hits = sum(each["viscosity"]["covered"] for each in runs.values())
    print(f"The interval holds the true viscosity in {hits:.0f} of {len(runs)} repeats.")


if __name__ == "__main__":
    main()
