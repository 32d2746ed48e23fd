"""Learn the GenUQ paper's stochastic Poisson operator, and score it against its true law."""

from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import pyro_genuq as gq
from models import poisson

from . import mesh_figures, study
from .cache import simulated
from .runs import METHODS, options

SPACING = poisson.SPACING
PAIRS = 10_000
INPUTS, DRAWS, TRUE_DRAWS = 64, 512, 256


def main(arguments: list[str] | None = None) -> None:
    parser = options(__doc__, "poisson", ["genuq", "mean_field"], simulates=True)
    args = parser.parse_args(arguments)
    data = _data(args.cache)
    methods = {name: METHODS[name] for name in args.methods}
    result = study.run(lambda: data, methods, args.out, args.seeds, args.epochs, args.device)
    study.compare_on_test(result, args.out, args.seeds[0])
    shown, disk = data.typical_input(), poisson.disk(SPACING)
    truth = data.truth[:, shown]
    draws = {name: values[:, shown] for name, values in result.draws.items()}
    pictures = {
        "figure_4": mesh_figures.operator(disk, data.inputs[shown], truth),
        "figure_5": mesh_figures.methods(disk, truth, draws),
        "figure_6": mesh_figures.joint_law(disk, truth, draws),
    }
    study.save_figures(pictures, result, args.out)


def _data(cache: Path) -> study.Study:
    """The pairs, split 85/10/5, and the true law at forcings that are not among them."""
    disk, pair = poisson.disk(SPACING), partial(poisson.pair, spacing=SPACING)
    u, v = simulated(pair, PAIRS, cache, "poisson")
    inputs = np.stack([pair(PAIRS + index)[0] for index in range(INPUTS)])
    redraw = partial(_redraw, inputs, SPACING)
    (truth,) = simulated(redraw, TRUE_DRAWS * INPUTS, cache, f"poisson-law-{INPUTS}")
    truth = truth.unflatten(0, (TRUE_DRAWS, INPUTS))
    return study.Study(
        *study.split(u, v, 0.85, 0.1),
        inputs=torch.from_numpy(inputs).float(),
        truth=truth,
        draws=DRAWS,
        network=partial(network, disk),
        references={"independent_gaussians": partial(_independent_gaussians, truth)},
        weights=torch.from_numpy(disk.weights).float(),
    )


def network(disk: poisson.Disk) -> gq.nets.PODDeepONet:
    """The operator network, with every output zero on the circle."""
    return gq.nets.PODDeepONet(
        disk.points,
        weights=disk.weights,
        input_weights=disk.weights,
        boundary=lambda x: 1 - x.square().sum(1),
    )


def _redraw(inputs: poisson.Field, spacing: float, index: int) -> tuple[poisson.Field]:
    rng = np.random.default_rng((1, index))
    return (poisson.redraw(inputs[index % len(inputs)], rng, spacing),)


def _independent_gaussians(truth: Tensor) -> Tensor:
    """Draws with each point's true mean and variance, and no correlation."""
    return torch.randn(DRAWS, *truth.shape[1:]).mul_(truth.std(0)).add_(truth.mean(0))


if __name__ == "__main__":
    main()
