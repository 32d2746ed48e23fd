"""Time and memory through every interface, at the usual size."""

from itertools import groupby

from ..runs import Scores
from .findings import Findings, Options, Table
from .meters import measured
from .workloads import Size, everything

USUAL = Size()


def run(options: Options) -> Findings:
    """A table of times and one of memory, each with a row for a method or a solver."""
    found = {}
    for subject, workloads in groupby(everything(options.device), lambda each: each.subject):
        calls = {each.interface: each.call(USUAL) for each in workloads}
        for call in calls.values():  # imports and first steps are no part of the memory
            call()
        found[subject] = measured(calls, options.device, options.repeats)
    yield Table(f"Scores at {USUAL}", found.pop("scores"))
    for unit in ("ms", "MB"):
        rows: dict[str, Scores] = {
            subject: {name: figures[unit] for name, figures in row.items()}
            for subject, row in found.items()
        }
        yield Table(f"Interfaces at {USUAL}, {unit}", rows)
    yield (
        f"A method's fit is one epoch on {4 * USUAL.examples} examples, with validation and "
        f"calibration. A solver has {10 * USUAL.points} points. QEP's fit is a solve with 200 "
        "inducing points, and a neural solver's is 10 steps."
    )
