"""The experiments' figures."""

from matplotlib.figure import Figure
from torch import Tensor

import pyro_genuq as gq


def bands(grid: Tensor, truth: Tensor, draws: Tensor, examples: int = 3) -> Figure:
    """The 95% band of ``draws`` under a few true outputs, for the first examples."""
    figure = Figure(figsize=(4 * examples, 3.2), layout="constrained", dpi=120)
    prediction = gq.Prediction.from_draws(draws[:, :examples])
    lower, upper = prediction.interval(0.95)
    for i, ax in enumerate(figure.subplots(1, examples)):
        ax.fill_between(grid, lower[i], upper[i], alpha=0.3, label="GenUQ, 95%")
        ax.plot(grid, truth[:10, i].T, color="black", linewidth=0.4)[0].set_label("truth")
    figure.axes[0].legend()
    return figure
