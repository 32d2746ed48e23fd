"""The time and the tensor memory of calls in this process."""

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate
from statistics import median
from typing import Any

import torch
from torch.autograd import profiler

from ..runs import Scores

type Call = Callable[[], Any]


class Stopwatch:
    """Wall time since it was made, less pauses. It waits for the GPU's queue at each reading."""

    def __init__(self) -> None:
        self.start = _now()

    def seconds(self) -> float:
        """The time so far."""
        return _now() - self.start

    @contextmanager
    def paused(self) -> Iterator[float]:
        """Leave a stretch of time out. It yields the reading at its start."""
        reading = self.seconds()
        try:
            yield reading
        finally:
            self.start = _now() - reading


def interleaved(calls: Mapping[str, Call], rounds: int, seconds: float = 0.0) -> Scores:
    """Each call's median milliseconds, over at least so many rounds and so many seconds.

    A round takes every call once, so that a change in the machine's load touches all alike. Each
    starts one call further on, since a call finds the caches as the one before left them.
    """
    names, whole = list(calls), Stopwatch()
    times: dict[str, list[float]] = {name: [] for name in names}
    while (done := len(times[names[0]])) < rounds or whole.seconds() < seconds:
        first = done % len(names)
        for name in names[first:] + names[:first]:
            watch = Stopwatch()
            calls[name]()
            times[name].append(1000 * watch.seconds())
    return {name: median(values) for name, values in times.items()}


def peak_megabytes(call: Call, device: torch.device) -> float:
    """The most memory that the tensors made in a call hold at one time."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return (torch.cuda.max_memory_allocated(device) - before) / 1e6
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it logs each start and stop
    with profiler.profile(profile_memory=True) as profile:
        call()
    results: Any = profile.kineto_results
    changes = sorted((e.start_ns(), e.nbytes()) for e in results.events() if e.name() == "[memory]")
    return max(accumulate((size for _, size in changes), initial=0)) / 1e6


def measured(
    calls: Mapping[str, Call], device: torch.device, rounds: int, seconds: float = 0.0
) -> dict[str, Scores]:
    """Each call's ``ms`` and ``MB``. The run that finds the memory also warms the call up."""
    peaks = {name: peak_megabytes(call, device) for name, call in calls.items()}
    times = interleaved(calls, rounds, seconds)
    return {name: {"ms": times[name], "MB": peaks[name]} for name in calls}


def medians(runs: Sequence[Scores]) -> Scores:
    """Each figure's median over some runs."""
    return {key: median(run[key] for run in runs) for key in runs[0]}


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()
