"""The GenUQ paper's Table 1: the share of generated weights against the latent size, on ELU.

The weights are chosen at random, as in the paper. Each cell gets a small part of its budget.
"""

from itertools import product

import torch

import pyro_genuq as gq
from models import elu

from . import figures, periodic_study
from .runs import Scores, options, report
from .study import Study

WEIGHT_SHARES = (0.001, 0.004, 0.016, 0.064, 0.256)
LATENT_SHARES = (0.25, 0.5, 0.75, 1.0)  # of the number of generated weights
EPOCHS, BATCH_SIZE, PARTICLES = 20, 16, 4
INPUTS, DRAWS = 32, 512


def cell(study: Study, weight_share: float, latent_share: float, epochs: int, seed: int) -> Scores:
    """Train and score one cell of the table."""
    torch.manual_seed(seed)
    net = gq.nets.MORPhysics()
    count = round(weight_share * sum(p.numel() for p in net.parameters()))
    method = gq.GenUQ(
        net,
        weights="random",
        fraction=weight_share,
        latent_size=round(latent_share * count),
        widths=(10, 20, 30, 40),
        num_particles=PARTICLES,
    )
    history = gq.fit(
        method,
        *study.train,
        validation=study.validation,
        epochs=epochs,
        batch_size=BATCH_SIZE,
        seed=seed,
        progress=True,
    )
    draws = method.sample(study.inputs[:INPUTS], DRAWS, seed=seed)
    return study.scores(draws) | {"fit_seconds": history.seconds}


def main(arguments: list[str] | None = None) -> None:
    args = options(__doc__, "sensitivity").parse_args(arguments)
    args.out.mkdir(parents=True, exist_ok=True)
    cells = {f"S={s:.1%} d={d:.0%}": (s, d) for s, d in product(WEIGHT_SHARES, LATENT_SHARES)}
    runs = {}
    for seed in args.seeds:
        torch.manual_seed(seed)
        study = periodic_study.draw(elu.operator)
        runs[seed] = {
            name: cell(study, *shares, args.epochs or EPOCHS, seed)
            for name, shares in cells.items()
        }
    medians = report(args.out, runs)
    figure, ((ax,),) = figures.panels(1, 1)
    for share in LATENT_SHARES:
        reds = [medians[name]["red"] for name, (_, d) in cells.items() if d == share]
        ax.loglog(WEIGHT_SHARES, reds, marker="o", label=f"d = {share:.0%} of S")
    ax.set(xlabel="share of the weights that are generated", ylabel="RED")
    ax.legend()
    figure.savefig(args.out / "red.png")
    print(f"Results are in {args.out}")


if __name__ == "__main__":
    main()
