"""Uncertainty for surrogate models and PDE solutions, as a Pyro plug-in."""

from . import diagnostics, nets, pde, qep, scores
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
from .qep import QEP
from .solvers import PINN, BayesianPINN
from .training import DivergenceWarning, History, UnresolvedWarning, fit

__all__ = [
    "PINN",
    "QEP",
    "BayesianPINN",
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
    "UnresolvedWarning",
    "compare",
    "diagnostics",
    "fit",
    "load",
    "nets",
    "pde",
    "plots",
    "qep",
    "save",
    "scores",
    "to_arviz",
]
