"""Methods against baselines on held-out examples, as a table and a page."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .arrays import example_hashes, labelled
from .auto import auto_fit
from .diagnostics.comparison import compare
from .diagnostics.report import html_report
from .methods import Climatology, Method, Predictor, Ridge
from .seeding import seeded
from .training import fit
from .training.splits import Split, group_numbers

type Pairs = tuple[Tensor, Tensor]
_LEVEL, _DRAWS = 0.9, 256
_PLOTTED = 2**22  # numbers drawn from each method for the plots


def set_aside(
    x: Tensor, y: Tensor, share: float, split: Any, seed: int
) -> tuple[Pairs, Pairs, Any, str]:
    """Training pairs, test pairs, the split for the former, and how the test was chosen.

    A series in time is tested on its end, since the future is what a model will be asked for.
    """
    if not 0 < share < 1:
        raise ValueError(f"The share of test examples must lie between 0 and 1, not {share}.")
    rows = labelled(y)
    split = split if isinstance(split, str) else group_numbers(split, len(y))[rows]
    x, y = x[rows], y[rows]
    hashes = torch.cat([*map(example_hashes, x.split(256), y.split(256))])
    with seeded(seed, torch.device("cpu")):
        order = Split.of(split, len(x), x[:4096], y[:4096], hashes)
        if order.kind == "blocks":
            order = Split.of("last", len(x), x[:4096], y[:4096])
    train, test = (rows.sort().values for rows in order.folds(share, 1)[0])
    remaining = split if isinstance(split, str) else split[train]
    return (x[train], y[train]), (x[test], y[test]), remaining, order.describe()


def contest(
    kinds: Mapping[str, type[Method]],
    train: Pairs,
    test: Pairs,
    *,
    title: str,
    notes: Sequence[str],
    output_names: Sequence[str] | None,
    split: Any,
    seed: int,
    **options: Any,
) -> tuple[Any, str]:
    """Fit each kind as :func:`auto_fit` does, but with no share for ridge, and the two baselines.

    Returns the table of :func:`compare` and the report.
    """
    (x, y), methods, seconds, lines = test, dict[str, Predictor](), {}, list(notes)
    for name, values, trained in zip("xy", test, train, strict=True):
        if values.shape[1:] != trained.shape[1:]:
            raise ValueError(
                f"A test example of {name} has shape {tuple(values.shape[1:])}, and a training "
                f"example {tuple(trained.shape[1:])}. Give both on one grid."
            )
    rows = labelled(y)
    for name, baseline in (("climatology", Climatology()), ("ridge", Ridge())):
        methods[name], seconds[name] = (
            baseline,
            fit(baseline, *train, split=split, seed=seed).seconds,
        )
    for name, kind in kinds.items():
        start = time.perf_counter()
        methods[name] = auto_fit(
            *train, method=kind, ridge=False, split=split, seed=seed, **options
        )
        seconds[name] = time.perf_counter() - start
        lines.append(f"{name}: {methods[name].notes['choice'][-1]}")
    table = compare(methods, x, y, num_samples=_DRAWS, level=_LEVEL, seed=seed)
    table["fit_seconds"] = [seconds[name] for name in table.index]
    rows = rows[:: 1 + len(rows) * _DRAWS * y[0].numel() // _PLOTTED]
    count = max(32, min(_DRAWS, _PLOTTED // y[0].numel()))
    draws = {name: method.sample(x[rows], count, seed=seed) for name, method in methods.items()}
    page = html_report(
        table, draws, y[rows], level=_LEVEL, title=title, notes=lines, output_names=output_names
    )
    return table, page
