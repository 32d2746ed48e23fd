"""``fit`` in two processes under torchrun against one, with the same global batch."""

import copy
import math
import sys
from statistics import mean, stdev

import torch
from scipy import stats

import pyro_genuq as gq
from models import elu

from .. import periodic_study
from ..runs import Scores
from . import fresh
from .findings import Findings, Options, Table, Target

EPOCHS, BATCH = 50, 64  # a few fits are still on a plateau after 15 epochs


def run(options: Options) -> Findings:
    """A short fit of the ELU operator for each seed, on the CPU with a thread for each process."""
    if len(options.seeds) < 2:
        yield "Skipped processes: it takes two seeds or more to know the noise."
        return
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    env = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": loopback}
    rows = {}
    for count, name in enumerate(("one process", "two processes"), 1):
        arguments = list(options.seeds), EPOCHS
        runs = fresh.call(f"{__name__}:fits", *arguments, processes=count, env=env).result
        reds = [run["red"] for run in runs]
        rows[name] = {
            "RED": mean(reds),
            "standard error": stdev(reds) / math.sqrt(len(reds)),
            "worst": max(reds),
            "fit seconds": mean(run["seconds"] for run in runs),
            "processes": runs[0]["processes"],
        }
    yield Table(f"ELU after {EPOCHS} epochs: means of {len(options.seeds)} seeds", rows)
    one, two = rows.values()
    gap = abs(one["RED"] - two["RED"]) / math.hypot(one["standard error"], two["standard error"])
    chance = float(stats.t.ppf(0.975, 2 * len(options.seeds) - 2))
    yield "The bound is what chance stays under 19 times in 20, by Student's t."
    yield Target("gap in RED, two processes against one, in standard errors", gap, "<=", chance)


def fits(seeds: list[int], epochs: int) -> list[Scores]:
    """What every process runs. The seeds vary the batches and the noise.

    All fits share their data and starting weights, whose luck would hide a real gap in a short fit.
    """
    torch.manual_seed(seeds[0])
    study, runs = periodic_study.draw(elu.operator), []
    start = gq.GenUQ(study.network())
    for seed in seeds:
        method = copy.deepcopy(start)
        history = gq.fit(
            method,
            *study.train,
            validation=study.validation,
            epochs=epochs,
            batch_size=BATCH,
            seed=seed,
        )
        draws = method.sample(study.inputs, study.draws, seed=seed)
        red = gq.scores.relative_energy_distance(draws, study.truth).item()
        joined = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
        runs.append({"red": red, "seconds": history.seconds, "processes": joined})
    return runs
