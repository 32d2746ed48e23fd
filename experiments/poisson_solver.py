"""Time the Poisson study's solver beside a plain scikit-fem Newton loop, and check both."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import skfem
from skfem.helpers import dot, grad

from models import poisson
from models.poisson import Disk, Field, Flux

from .runs import Scores, options, report

SOLVES = 20


def residual(disk: Disk, u: Field, v: Field, flux: Flux) -> Field:
    """The weak form at the interior nodes as scikit-fem assembles it, over the size of the load."""

    @skfem.LinearForm
    def form(test: Any, w: Any) -> Any:
        p = w.v.grad
        return dot(flux(p.reshape(2, -1)).reshape(p.shape), grad(test))

    load = (disk.mass @ u)[disk.inside]
    return (form.assemble(disk.basis, v=v)[disk.inside] + load) / np.linalg.norm(load)


def newton(disk: Disk, u: Field, flux: Flux) -> Field:
    """Assemble and factorise the tangent in every step, and halve steps that do not help."""

    @skfem.BilinearForm
    def tangent(trial: Any, test: Any, w: Any) -> Any:
        first, second = (np.tensordot(flux.weight, grad(f), 1) for f in (trial, test))
        return poisson.CONDUCTIVITY * dot(grad(trial), grad(test)) + dot(w.linear * first, second)

    v, size = np.zeros_like(u), np.linalg.norm((disk.mass @ u)[disk.inside])
    misfit = residual(disk, u, v, flux)
    while (before := np.linalg.norm(misfit)) > poisson.TOLERANCE:
        p = disk.basis.interpolate(v).grad
        linear = abs(flux.hidden(p.reshape(2, -1))).reshape(p.shape) < poisson.SATURATION
        matrix = tangent.assemble(disk.basis, linear=1.0 * linear)[disk.inside, disk.inside]
        step = np.pad(skfem.solve(matrix, size * misfit), (0, len(u) - len(misfit)))
        while np.linalg.norm(misfit := residual(disk, u, v - step, flux)) > before:
            step /= 2
        v = v - step
    return v


def _one_seed(disk: Disk, seed: int) -> dict[str, Scores]:
    rng = np.random.default_rng((2, seed))
    cases = [(disk.forcing(rng), Flux.draw(rng)) for _ in range(SOLVES)]
    solvers: dict[str, Callable[[Disk, Field, Flux], Field]] = {
        "ours": Disk.solve,
        "newton": newton,
    }
    scores = {}
    for name, solve in solvers.items():
        solve(disk, *cases[0])
        start = time.perf_counter()
        found = [(u, solve(disk, u, flux), flux) for u, flux in cases]
        scores[name] = {
            "milliseconds": 1000 * (time.perf_counter() - start) / SOLVES,
            "worst_residual": max(float(np.linalg.norm(residual(disk, *f))) for f in found),
        }
    return scores


def main(arguments: list[str] | None = None) -> None:
    args = options(__doc__, "poisson_solver", trains=False).parse_args(arguments)
    args.out.mkdir(parents=True, exist_ok=True)
    report(args.out, {seed: _one_seed(poisson.disk(poisson.SPACING), seed) for seed in args.seeds})


if __name__ == "__main__":
    main()
