"""The Q-EP paper's problems, each with its truth, and how a solver is scored on one."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

import pyro_genuq as gq
from models import burgers, darcy, eikonal, elliptic, surfaces
from pyro_genuq.solvers import Solver

from .runs import Scores


@dataclass(frozen=True)
class Case:
    """A problem, and the true values of the field that it is scored on."""

    problem: Callable[[], gq.pde.Problem]
    truth: Callable[[Tensor], Tensor]
    field: str = "u"
    resolution: int = 50

    def solve(
        self,
        build: Callable[[gq.pde.Problem], Solver],
        seed: int,
        device: str = "cpu",
        epochs: int | None = None,
    ) -> tuple[Solver, Scores]:
        """Draw the data, fit, and score on a grid."""
        torch.manual_seed(seed)
        solver = build(self.problem()).to(device)
        history = gq.fit(solver, seed=seed, epochs=None if isinstance(solver, gq.QEP) else epochs)
        points = solver.problem.domain.grid(self.resolution)
        prediction = solver.predict(points, field=self.field, seed=seed)
        return solver, accuracy(prediction, self.truth(points)) | {
            "seconds": history.seconds,
            "resolved": float(history.resolved),
        }


def accuracy(prediction: gq.Prediction, true: Tensor) -> Scores:
    """The relative error, the coverage of 95% intervals, and the spread over the error."""
    true = true.to(prediction.mean)
    (lower, upper), error = prediction.interval(0.95), (prediction.mean - true).norm()
    return {
        "error": float(error / true.norm()),
        "coverage": float(((lower <= true) & (true <= upper)).double().mean()),
        "spread_to_error": float(prediction.std.norm() / error),
    }


CASES = {
    "eikonal": Case(eikonal.problem, eikonal.truth),
    "burgers": Case(burgers.problem, burgers.truth),
    "burgers_other_units": Case(
        lambda: burgers.problem(length=1e3, size=1e-6), lambda p: 1e-6 * burgers.truth(p / 1e3)
    ),
    "elliptic": Case(elliptic.problem, elliptic.truth),
    "darcy": Case(darcy.problem, darcy.truth, "a"),
    "rastrigin": Case(lambda: surfaces.problem(surfaces.rastrigin, 5.12), surfaces.rastrigin),
    "rosenbrock": Case(lambda: surfaces.problem(surfaces.rosenbrock, 2.048), surfaces.rosenbrock),
}
