"""How far to trust draws. Everything is computed in torch, on the device of the draws."""

from . import plots
from .calibration import (
    coverage,
    curve_coverage,
    interval_width,
    rank_histogram,
    rmse,
    spread_and_error,
)
from .chains import ess, hdi, rhat

__all__ = [
    "coverage",
    "curve_coverage",
    "ess",
    "hdi",
    "interval_width",
    "plots",
    "rank_histogram",
    "rhat",
    "rmse",
    "spread_and_error",
]
