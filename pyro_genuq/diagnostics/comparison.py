"""Ranking methods on held-out data."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .. import scores
from ..arrays import Array, as_examples, as_tensor, check_whole
from ..draws import check_level, checked_draws, masked, point_weights
from ..memory import check_room
from ..methods import LikelihoodMethod, Prediction, Predictor
from ..seeding import seeded
from ..solvers import Solver
from .calibration import (
    covered_share,
    curve_coverage,
    spread_and_error,
    warn_if_few,
    weighted_errors,
)

if TYPE_CHECKING:
    import pandas

_BLOCK = 2**23  # numbers drawn at a time
_PAIRS = 1024  # of points, in the variogram score


def compare(
    methods: Mapping[str, Predictor | Solver | Array],
    x: Array,
    y: Array,
    *,
    num_samples: int = 256,
    level: float = 0.95,
    weights: Array | None = None,
    mask: Array | None = None,
    field: str | None = None,
    seed: int | None = None,
) -> "pandas.DataFrame":
    """Score methods on examples that they were not trained on, and rank them, best first.

    For PDE solvers, ``x`` holds points and ``y`` a reference solution there.

    Args:
        methods: Trained methods by name. A value may also be draws from elsewhere,
            ``(draws, examples, *points)``.
        x: Inputs, examples first.
        y: Targets, examples first. NaN is left out.
        num_samples: Draws per example.
        level: The probability of the intervals and bands.
        weights: Quadrature weights, broadcastable to ``y``.
        mask: Boolean, broadcastable to ``y``. Points where it is false are left out.
        field: For solvers, the field or derivative in ``y``. By default the first field.
        seed: Fixes the draws.

    Returns:
        A row for each method, in the user's units. Lower scores are better.

        - ``energy_score``: the mean over examples, which sets the order.
        - ``difference``, ``difference_se``: its gap to the best method, and the standard error of
          that gap from paired, independent examples. A gap under two of them may be chance.
        - ``crps``, ``variogram_score``, ``rmse``.
        - ``coverage``, ``curve_coverage``: ideally ``level``.
        - ``interval_width``, and ``spread_to_error``, ideally 1.
        - ``log_score``: the negative log density per example. NaN without a likelihood, or if the
          mask or the weights leave out a point.

    Example:
        >>> y = torch.randn(200, 3)
        >>> rivals = {"narrow": 0.1 * torch.randn(50, 200, 3), "right": torch.randn(50, 200, 3)}
        >>> list(compare(rivals, torch.zeros(200), y).index)
        ['right', 'narrow']
    """
    import pandas  # slow to import

    if not isinstance(methods, Mapping) or not methods:
        raise TypeError("compare takes methods by name, as in {'genuq': method, 'vi': other}.")
    check_level(level)
    x, y = as_examples(x, "x", missing=True), as_tensor(y, "y")
    if y.shape[:1] != x.shape[:1]:
        raise ValueError(
            f"Mismatched lengths: x has {len(x)} examples and y has shape {tuple(y.shape)}."
        )
    _, y, keep = checked_draws(y.expand(2, *y.shape), y, mask)
    y, mass = masked(y, keep), point_weights(weights, y, keep)
    whole = bool((mass > 0).all())
    judged = (mass.reshape(len(y), -1).sum(1) > 0).nonzero()[:, 0].cpu()
    if not len(judged):
        raise ValueError("No point is left to judge. Check the mask and the weights.")
    rows, energies = {}, {}
    for name, method in methods.items():
        device = method.device if isinstance(method, Predictor | Solver) else y.device
        with seeded(seed, device):
            draw, count = _source(name, method, x, y, num_samples, field)
            warn_if_few(count, level)
            what = f"Scoring {count:,} draws of {name!r}"
            check_room(int(count) * _bytes_to_judge(y[0]), device, what, "Lower num_samples.")
            parts = judged.split(max(1, _BLOCK // (count * y[0].numel())))
            found = [_judge(draw(part), y[part], mass[part], level) for part in parts]
            energies[name] = torch.cat([energy for energy, _, _ in found]).double().cpu().numpy()
            rows[name] = _pooled([(per_example, per_point) for _, per_example, per_point in found])
            rows[name]["log_score"] = (
                method.log_score(x, y, num_samples).mean().item()
                if isinstance(method, LikelihoodMethod) and whole
                else math.nan
            )
    energy = pandas.DataFrame(energies)
    gaps = energy.sub(energy[energy.mean().idxmin()], axis=0)
    ranking = pandas.DataFrame(
        {"energy_score": energy.mean(), "difference": gaps.mean(), "difference_se": gaps.sem()}
    )
    table = ranking.join(pandas.DataFrame(rows).T).rename_axis("method")
    return table.sort_values("energy_score", kind="stable")


def _source(
    name: str,
    method: Predictor | Solver | Array,
    x: Tensor,
    y: Tensor,
    num_samples: int,
    field: str | None,
) -> tuple[Callable[[Tensor], Tensor], int]:
    """A function from rows to their draws, and the number of draws."""
    if isinstance(method, Predictor | Solver):
        check_whole(num_samples, "num_samples", 2)
        sample = (
            partial(method.sample, field=field) if isinstance(method, Solver) else method.sample
        )
        return lambda rows: sample(x[rows], num_samples), num_samples
    draws = as_tensor(method, f"methods[{name!r}], if it is not a method,")
    if draws.shape[1:] != y.shape:
        raise ValueError(
            f"The draws of {name!r} have shape {tuple(draws.shape)}, but y has shape "
            f"{tuple(y.shape)}. Give (draws, examples, *points)."
        )
    return lambda rows: draws[:, rows], len(draws)


def _bytes_to_judge(target: Tensor) -> int:
    """About the most that :func:`_judge` holds for each draw of one example."""
    pairs = min(_PAIRS, math.comb(target.numel(), 2))
    return (6 * target.numel() + 3 * pairs) * target.element_size()


def _judge(draws: Tensor, y: Tensor, mass: Tensor, level: float) -> tuple[Tensor, Tensor, Tensor]:
    """Each example's energy score, sums over the examples, and weighted sums over the points.

    Each vector of sums starts with its total weight.
    """
    keep = mass > 0
    errors, shares = weighted_errors(draws, y, mass, keep)
    zero, summary = torch.zeros_like(shares), Prediction.from_draws(errors)
    lower, upper = summary.interval(level)
    spread, error = spread_and_error(errors, zero, weights=shares)
    per_example = [
        scores.variogram_score(draws, y, weights=mass, mask=keep, max_pairs=_PAIRS).mean(),
        curve_coverage(errors, zero, level, weights=shares),
    ]
    per_point = [
        (shares * scores.crps(errors, zero)).sum(),
        covered_share(summary, shares, level),
        (shares * (upper - lower)).sum(),
        spread.double() ** 2,
        error.double() ** 2,
    ]
    return (
        scores.energy_score(errors, zero, weights=mass),
        len(y) * torch.tensor([1, *map(float, per_example)], dtype=torch.float64),
        float(mass.sum()) * torch.tensor([1, *map(float, per_point)], dtype=torch.float64),
    )


def _pooled(blocks: list[tuple[Tensor, Tensor]]) -> dict[str, float]:
    examples, points = (torch.stack(sums).sum(0) for sums in zip(*blocks, strict=True))
    variogram, curves = examples[1:] / examples[0]
    crps, covered, width, variance, squared_error = points[1:] / points[0]
    columns = {
        "crps": crps,
        "variogram_score": variogram,
        "rmse": squared_error.sqrt(),
        "coverage": covered,
        "curve_coverage": curves,
        "interval_width": width,
        "spread_to_error": (variance / squared_error).sqrt(),
    }
    return {name: value.item() for name, value in columns.items()}
