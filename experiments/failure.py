"""Measures and pictures of predicted damage fields, ``(..., x, y, z)`` with the bar along z."""

from collections.abc import Callable, Mapping

import torch
from matplotlib.figure import Figure
from torch import Tensor

import pyro_genuq as gq

from .figures import panels
from .runs import Scores

BEST_OF = (1, 4, 16, 64, 256)
HIT = 2  # voxels along the bar


def place(damage: Tensor) -> Tensor:
    """The position along the bar of the greatest damage."""
    return damage.amax((-3, -2)).argmax(-1)


def scores(sample: Callable[[Tensor, int], Tensor], u: Tensor, v: Tensor) -> Scores:
    """The paper's Table 2 and proper scores, as means over the examples."""
    rows = [
        _one_example(sample(x[None], BEST_OF[-1]).cpu(), y[None]) for x, y in zip(u, v, strict=True)
    ]
    return {name: torch.stack([row[name] for row in rows]).mean().item() for name in rows[0]}


def _one_example(draws: Tensor, v: Tensor) -> dict[str, Tensor]:
    hits = ((place(draws) - place(v)).abs() <= HIT).float()
    errors = (draws - v).flatten(1).norm(dim=1) / v.norm()
    # The draws fall into groups of n, and every group counts.
    return (
        {
            "energy_score": gq.scores.energy_score(draws, v, weights=1 / v.numel()).mean(),
            "crps": gq.scores.crps(draws, v).mean(),
        }
        | {f"accuracy_{n}": hits.reshape(-1, n).amax(1).mean() for n in BEST_OF}
        | {f"l2_{n}": errors.reshape(-1, n).amin(1).mean() for n in BEST_OF}
    )


def figure(u: Tensor, v: Tensor, draws: Mapping[str, Tensor]) -> Figure:
    """The paper's figure 7, in the plane along the bar that holds the true place of failure."""
    plane = int(v.amax((1, 2)).argmax())
    fields = {"porosity": u, "damage": v}
    for name, values in draws.items():
        if (values == values[0]).all():
            fields[name] = values[0]
        else:
            fields |= {f"{name}, draw {k + 1}": draw for k, draw in enumerate(values)}
    picture, axes = panels(-(-len(fields) // 2), 2)
    picture.set_figheight(1.6 * len(axes))
    for ax in axes.T.flat[len(fields) :]:
        ax.remove()
    for (name, field), ax in zip(fields.items(), axes.T.flat, strict=False):
        scale = u if field is u else v
        image = ax.imshow(field[plane].numpy(), vmin=scale.min().item(), vmax=scale.max().item())
        picture.colorbar(image, shrink=0.7)
        if field is not u:
            ax.axvline(int(place(field)), color="red", linewidth=0.8)
        ax.set_title(name)
    return picture
