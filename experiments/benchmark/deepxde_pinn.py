"""DeepXDE's PINN, with the network, points and optimisers of its example for Burgers' equation.

Importing DeepXDE changes torch's defaults, so this file belongs in a process of its own.
"""

import time
from typing import Any

import deepxde as dde
import numpy as np
import torch

from models import burgers, eikonal

from ..cases import CASES
from ..runs import Scores

INSIDE, WALLS, START = 2540, 80, 160  # collocation points


def solve(name: str, seed: int, adam_steps: int, lbfgs_steps: int) -> Scores:
    """The seconds and the relative error after Adam, and after L-BFGS."""
    case = CASES[name]
    points = case.problem().domain.grid(case.resolution).cpu()
    true = case.truth(points).numpy()
    dde.config.set_random_seed(seed)
    dde.optimizers.set_LBFGS_options(maxiter=lbfgs_steps)
    torch.optim.Adam([torch.zeros(1)])  # the first optimiser imports much of torch

    def error() -> float:
        return float(dde.metrics.l2_relative_error(true, model.predict(points.numpy())[:, 0]))

    start = time.perf_counter()
    data = {"burgers": _burgers, "eikonal": _eikonal}[name]()
    model = dde.Model(data, dde.nn.FNN([2, 20, 20, 20, 1], "tanh", "Glorot normal"))
    model.compile("adam", lr=1e-3)
    model.train(iterations=adam_steps)
    halfway = {"Adam s": time.perf_counter() - start, "Adam error": error()}
    model.compile("L-BFGS")
    model.train()
    final = {"seconds": time.perf_counter() - start, "error": error()}
    return final | halfway | {"L-BFGS steps": int(model.train_state.step) - adam_steps}


def _burgers() -> Any:
    def residual(p: Any, u: Any) -> Any:
        u_x, u_t = (dde.grad.jacobian(u, p, j=axis) for axis in (0, 1))
        return u_t + u * u_x - burgers.VISCOSITY * dde.grad.hessian(u, p)

    box = dde.geometry.GeometryXTime(dde.geometry.Interval(-1, 1), dde.geometry.TimeDomain(0, 1))
    start = dde.icbc.IC(box, lambda p: -np.sin(np.pi * p[:, :1]), lambda p, initial: initial)
    return dde.data.TimePDE(box, residual, [_zero_walls(box), start], INSIDE, WALLS, START)


def _eikonal() -> Any:
    def residual(p: Any, u: Any) -> Any:
        u_x, u_y = (dde.grad.jacobian(u, p, j=axis) for axis in (0, 1))
        u_xx, u_yy = (dde.grad.hessian(u, p, i=axis, j=axis) for axis in (0, 1))
        return u_x**2 + u_y**2 - eikonal.EPSILON * (u_xx + u_yy) - 1

    box = dde.geometry.Rectangle([0, 0], [1, 1])
    return dde.data.PDE(box, residual, [_zero_walls(box)], INSIDE, WALLS + START)


def _zero_walls(box: Any) -> Any:
    return dde.icbc.DirichletBC(box, lambda p: 0, lambda p, on_wall: on_wall)
