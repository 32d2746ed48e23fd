"""The study of an operator on the periodic grid."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import pyro_genuq as gq
from models import periodic

from .study import Study, split

type Operator = Callable[[Tensor], Tensor]
PAIRS = 2048
INPUTS, DRAWS = 64, 1024  # of the measure; fewer leave it a noise of 0.001


def draw(operator: Operator) -> Study:
    """Make the data from torch's global generator, with pairs split 60/20/20."""
    u, inputs = periodic.inputs(PAIRS), periodic.inputs(INPUTS)
    return Study(
        *split(u, operator(u), 0.6, 0.2),
        inputs=inputs,
        truth=operator(inputs.expand(DRAWS, -1, -1)),
        draws=DRAWS,
        network=gq.nets.MORPhysics,
        references={"best_gaussian": partial(best_gaussian, operator, inputs)},
        weights=torch.ones(periodic.POINTS),
        slack=0.01,  # where the truth has no spread, no interval of the right width could hold it
    )


def best_gaussian(operator: Operator, inputs: Tensor, count: int = 4096) -> Tensor:
    """Draws with each input's true mean and covariance, as random sums of true deviations."""
    draws = []
    for u in inputs:
        true = operator(u.expand(count, -1))
        draws.append(true.mean(0) + torch.randn(DRAWS, count) @ (true - true.mean(0)) / count**0.5)
    return torch.stack(draws, 1)
