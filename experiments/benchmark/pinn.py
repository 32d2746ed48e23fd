"""Q-EP's time to the final error of DeepXDE's PINN."""

import math
import tempfile
from functools import partial
from statistics import median

import torch

import pyro_genuq as gq

from ..cases import CASES, Case, accuracy
from ..runs import Scores
from . import fresh
from .findings import Findings, Options, Table, Target, absence
from .meters import Stopwatch

PROBLEMS = ("burgers", "eikonal")
ADAM_STEPS, LBFGS_STEPS = 15_000, 15_000  # DeepXDE's example and its default


def run(options: Options) -> Findings:
    """The PINN once, for the first seed, and Q-EP's medians over all seeds."""
    if note := absence("deepxde"):
        yield note
        return
    qep(CASES[PROBLEMS[0]], 1e-2, 0, options.device)  # warms up
    for name in PROBLEMS:
        rows = {"DeepXDE": (peer := deepxde(name, options))}
        for title, tolerance in (("QEP, default", None), ("QEP, tolerance", peer["error"])):
            solve = partial(qep, CASES[name], tolerance, device=options.device)
            runs = list(map(solve, options.seeds))
            rows[title] = {key: median(run[key] for run in runs) for key in runs[0]}
        yield Table(f"{name}: time and relative error; the tolerance is the PINN's error", rows)
        for title, row in list(rows.items())[1:]:
            lead = peer["seconds"] / row["seconds"] if row["error"] <= peer["error"] else math.nan
            yield Target(f"{name}: DeepXDE's time / {title}", lead, ">=", 10)


def deepxde(name: str, options: Options) -> Scores:
    """The peer's run, in a process of its own."""
    with tempfile.TemporaryDirectory() as folder:
        # Left to itself, it writes settings to the home folder, and takes any GPU.
        env = {"DDE_BACKEND": "pytorch", "MPLCONFIGDIR": folder}
        env |= {"CUDA_VISIBLE_DEVICES": ""} if options.device.type == "cpu" else {}
        arguments = name, options.seeds[0], ADAM_STEPS, LBFGS_STEPS
        return fresh.call(f"{__package__}.deepxde_pinn:solve", *arguments, env=env).result


def qep(case: Case, tolerance: float | None, seed: int, device: torch.device) -> Scores:
    """The seconds from stating the problem to the end of ``fit``, and the relative error."""
    watch = Stopwatch()
    solver = gq.QEP(case.problem(), tolerance=tolerance).to(device)
    gq.fit(solver, seed=seed, progress=False)
    seconds, points = watch.seconds(), solver.problem.domain.grid(case.resolution)
    error = accuracy(solver.predict(points, seed=seed), case.truth(points))["error"]
    return {"seconds": seconds, "error": error}
