"""The peak memory of a process that summarises or scores many draws of large fields."""

import torch

import pyro_genuq as gq

from . import fresh
from .findings import Findings, Options, Table, Target
from .meters import Stopwatch
from .workloads import fields

INPUTS, POINTS = 100, 6000
DRAWS = {"predict": 10_000, "compare": 1000}


def run(options: Options) -> Findings:
    """Each request in a process of its own."""
    rows = {}
    for interface, draws in DRAWS.items():
        arguments = interface, INPUTS, POINTS, draws, str(options.device)
        outcome = fresh.call(f"{__name__}:request", *arguments)
        rows[f"{interface}, {draws} draws"] = {"GB": outcome.gigabytes} | outcome.result
    yield Table(f"GenUQ on PODDeepONet, {INPUTS} inputs × {POINTS} points", rows)
    unit = "GPU GB" if options.device.type == "cuda" else "GB"
    for name, row in rows.items():
        yield Target(f"peak {unit} of {name}", row[unit], "<=", 2)


def request(interface: str, inputs: int, points: int, draws: int, device: str) -> dict[str, float]:
    """Make the request, and return its seconds and any GPU's peak memory."""
    u, v = fields(inputs, points, device)
    method = gq.GenUQ(gq.nets.PODDeepONet(torch.linspace(0, 1, points))).to(device)
    method.normalize(u, v)
    watch = Stopwatch()
    if interface == "predict":
        method.predict(u, draws).interval(0.95)
    else:
        gq.compare({"genuq": method}, u, v, num_samples=draws)
    on_gpu = {"GPU GB": torch.cuda.max_memory_allocated(device) / 1e9} if u.is_cuda else {}
    return {"seconds": watch.seconds()} | on_gpu
