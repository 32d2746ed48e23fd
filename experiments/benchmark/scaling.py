"""How time and memory grow with ten times the examples, the points or the draws."""

from dataclasses import replace

from ..runs import Scores
from .findings import Findings, Options, Table, Target
from .meters import measured
from .workloads import AXES, Size, Workload, everything

FACTOR, BOUND = 10, 12
# These run a network for each draw, so a smaller request already outweighs their fixed costs.
COSTLY = ("mean_field", "flow", "dropout", "noise_input", "bayesian_pinn", "flow_pinn")
USUAL, SMALL = Size(), Size(examples=8, draws=40)


def run(options: Options) -> Findings:
    """Every workload's growth along each axis, and the worst of them beside the target."""
    workloads = [each for each in everything(options.device) if each.axes]
    rows = {f"{each.subject} {each.interface}": growth(each, options) for each in workloads}
    yield Table("The usual cost, then the factor on the time and the MB at ten times an axis", rows)
    yield f"The usual size is {USUAL}, and {SMALL} for {', '.join(COSTLY)}."
    pairwise = {name for name, each in zip(rows, workloads, strict=True) if each.pairwise}
    yield (
        "The energy score and distance, compare, and a step under the energy score take all pairs "
        "of draws. They cost draws² × examples × points, and have no target along the draws."
    )
    for axis in AXES:
        bound = {n: row for n, row in rows.items() if axis != "draws" or n not in pairwise}
        yield from targets(bound, axis)


def growth(workload: Workload, options: Options) -> Scores:
    """The cost at the usual size, and at the larger ones, which take turns with it."""
    usual = SMALL if workload.subject in COSTLY else USUAL
    calls = {name: workload.call(size) for name, size in sizes(usual, workload.axes).items()}
    calls["usual"]()
    return relative(measured(calls, options.device, options.repeats))


def sizes(usual: Size, axes: tuple[str, ...]) -> dict[str, Size]:
    """The usual size, and a larger one for each axis."""
    larger = {axis: replace(usual, **{axis: FACTOR * getattr(usual, axis)}) for axis in axes}
    if "draws" in larger:
        larger["draws"] = replace(larger["draws"], particles=FACTOR)
    return {"usual": usual} | larger


def relative(figures: dict[str, Scores]) -> Scores:
    """One row from the ``ms`` and ``MB`` of each of :func:`sizes`."""
    usual, row = figures["usual"], dict[str, float]()
    for axis in filter(figures.__contains__, AXES):
        row |= {axis: figures[axis]["ms"] / usual["ms"], f"{axis} MB": figures[axis]["MB"]}
    return usual | row


def targets(rows: dict[str, Scores], axis: str) -> Findings:
    """The worst growth along an axis, and any other that passes the bound."""
    factors = sorted(((row[axis], name) for name, row in rows.items() if axis in row), reverse=True)
    for rank, (factor, name) in enumerate(factors):
        if rank == 0 or factor > BOUND:
            title = f"ten times the {axis}, {'worst' if rank == 0 else 'also'}: {name}"
            yield Target(title, factor, "<=", BOUND)
