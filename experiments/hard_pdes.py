"""Solve shocks, layers, waves and flows with default settings, and a shock on smaller budgets."""

import warnings
from functools import partial
from pathlib import Path

import numpy as np
import torch
from scipy.io import loadmat
from torch import Tensor

import pyro_genuq as gq
from models import allen_cahn, burgers, charge, eikonal, fronts, holes, kdv, kovasznay, wave

from .cases import Case, accuracy
from .runs import Scores, data_file, options, report

_NU, _FINE = 0.01 / torch.pi, 150  # several points of this grid are in each front
CASES = {
    "shock": Case(partial(burgers.problem, _NU), partial(burgers.truth, nu=_NU), resolution=_FINE),
    "eikonal": Case(
        partial(eikonal.problem, 0.01), partial(eikonal.truth, epsilon=0.01), resolution=_FINE
    ),
    "allen_cahn": Case(allen_cahn.problem, allen_cahn.truth, resolution=_FINE),
    "holes": Case(holes.problem, holes.truth),
    "fronts": Case(fronts.problem, fronts.truth, resolution=_FINE),
    "wave": Case(wave.problem, wave.truth, resolution=_FINE),
    "kdv": Case(kdv.problem, kdv.truth, resolution=_FINE),
    "charge": Case(charge.problem, charge.truth, resolution=25),
    "kovasznay": Case(kovasznay.problem, kovasznay.truth),
}
FILES = {"shock": "burgers_shock.mat", "allen_cahn": "AC.mat", "holes": "poisson1_cg_data.dat"}


def published(path: Path) -> tuple[Tensor, Tensor]:
    """The points and the values in one of ``FILES``."""
    if path.suffix == ".dat":
        table = torch.tensor(np.loadtxt(path, comments="%", encoding="utf-8"))
        return table[:, :2], table[:, 2]
    found = loadmat(path)
    names = ("x", "t", "usol") if "usol" in found else ("x", "tt", "uu")
    x, t, u = (torch.tensor(found[name].real.ravel()) for name in names)
    return torch.cartesian_prod(x, t), u


def run(
    name: str, seed: int, device: str, budget: int | None, file: Path | None
) -> dict[str, Scores]:
    """One fit's scores against our truth, and against the published solution in ``file``."""
    with warnings.catch_warnings(action="ignore", category=gq.UnresolvedWarning):  # it is scored
        solver, scores = CASES[name].solve(partial(gq.QEP, budget=budget), seed, device)
    found = {f"{name}/budget={budget}" if budget else name: scores}
    if file:
        points, values = published(file)
        found[f"{name}/{file.name}"] = accuracy(solver.predict(points), values)
    return found


def main(arguments: list[str] | None = None) -> None:
    parser = options(__doc__, "hard_pdes", trains=False)
    parser.add_argument("--problems", nargs="*", choices=CASES, default=list(CASES))
    parser.add_argument("--budgets", type=int, nargs="*", default=[20_000, 5_000, 2_500, 1_000])
    parser.add_argument("--data", type=Path, help=f"folder with {', '.join(FILES.values())}")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args(arguments)
    wanted = [name for name in args.problems if args.data and name in FILES]
    files = {name: data_file(parser, args.data, FILES[name]) for name in wanted}
    args.out.mkdir(parents=True, exist_ok=True)
    runs: dict[int, dict[str, Scores]] = {seed: {} for seed in args.seeds}
    for seed, found in runs.items():
        for name in args.problems:
            found |= run(name, seed, args.device, None, files.get(name))
        for budget in args.budgets:
            found |= run("shock", seed, args.device, budget, None)
    report(args.out, runs)


if __name__ == "__main__":
    main()
