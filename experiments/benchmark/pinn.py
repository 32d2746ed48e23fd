"""Q-EP's time to the final error of DeepXDE's PINN."""

import math
import tempfile

import torch

import pyro_genuq as gq

from ..cases import CASES, Case, accuracy
from ..runs import Scores
from . import fresh
from .findings import Findings, Options, Table, Target, absence
from .meters import Stopwatch, medians

PROBLEMS = ("burgers", "eikonal")
# Steps of Adam, and the most of L-BFGS. After the documented number of Adam steps, L-BFGS can
# stall at once in float32, so an earlier handover is both faster and more accurate.
RECIPES = {"documented": (15_000, 15_000), "shortened": (2000, 2000)}


def run(options: Options) -> Findings:
    """Each recipe of the PINN once, for the first seed, and Q-EP's medians over all seeds."""
    if note := absence("deepxde"):
        yield note
        return
    qep(CASES[PROBLEMS[0]], 1e-2, 0, options.device)  # warms up
    for name in PROBLEMS:
        rows, targets = {"default QEP": qep_medians(name, None, options)}, []
        for recipe, steps in RECIPES.items():
            rival, tolerant = f"{recipe} DeepXDE", f"QEP with the {recipe} error as tolerance"
            peer = rows[rival] = deepxde(name, steps, options)
            rows[tolerant] = qep_medians(name, peer["error"], options)
            for ours in ("default QEP", tolerant):
                reached = rows[ours]["error"] <= peer["error"]
                lead = peer["seconds"] / rows[ours]["seconds"] if reached else math.nan
                targets.append(Target(f"{name}: {rival} / {ours}", lead, ">=", 10))
        yield Table(f"{name}: time and relative error", rows)
        yield from targets


def qep_medians(name: str, tolerance: float | None, options: Options) -> Scores:
    """:func:`qep` over the seeds."""
    return medians([qep(CASES[name], tolerance, seed, options.device) for seed in options.seeds])


def deepxde(name: str, steps: tuple[int, int], options: Options) -> Scores:
    """The peer's run, in a process of its own."""
    with tempfile.TemporaryDirectory() as folder:
        # Left to itself, it writes settings to the home folder, and takes any GPU.
        env = {"DDE_BACKEND": "pytorch", "MPLCONFIGDIR": folder}
        env |= {"CUDA_VISIBLE_DEVICES": ""} if options.device.type == "cpu" else {}
        arguments = name, options.seeds[0], *steps
        return fresh.call(f"{__package__}.deepxde_pinn:solve", *arguments, env=env).result


def qep(case: Case, tolerance: float | None, seed: int, device: torch.device) -> Scores:
    """The seconds from stating the problem to the end of ``fit``, and the relative error."""
    watch = Stopwatch()
    solver = gq.QEP(case.problem(), tolerance=tolerance).to(device)
    gq.fit(solver, seed=seed, progress=False)
    seconds, points = watch.seconds(), solver.problem.domain.grid(case.resolution)
    error = accuracy(solver.predict(points, seed=seed), case.truth(points))["error"]
    return {"seconds": seconds, "error": error}
