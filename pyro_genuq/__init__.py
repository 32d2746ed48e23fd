"""Uncertainty for surrogate models, as a Pyro plug-in."""

from . import diagnostics, nets, scores
from .diagnostics import plots
from .diagnostics.comparison import compare
from .diagnostics.export import to_arviz
from .infer import EnergyScore, HyperGuide
from .io import load, save
from .methods import (
    Deterministic,
    Dropout,
    Flow,
    FullCovariance,
    GenUQ,
    MeanField,
    NoiseInput,
    Prediction,
)
from .training import DivergenceWarning, History, fit

__all__ = [
    "Deterministic",
    "DivergenceWarning",
    "Dropout",
    "EnergyScore",
    "Flow",
    "FullCovariance",
    "GenUQ",
    "History",
    "HyperGuide",
    "MeanField",
    "NoiseInput",
    "Prediction",
    "compare",
    "diagnostics",
    "fit",
    "load",
    "nets",
    "plots",
    "save",
    "scores",
    "to_arviz",
]
