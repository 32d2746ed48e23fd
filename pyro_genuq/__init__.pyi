from . import diagnostics, nets, pde, qep, scores
from .arrays import MissingValueWarning
from .auto import auto_fit
from .diagnostics import plots
from .diagnostics.comparison import compare
from .diagnostics.conformal import Conformal
from .diagnostics.export import to_arviz
from .infer import EnergyScore, HyperGuide
from .io import load, save, to_vtk
from .joining import join
from .methods import (
    Climatology,
    Deterministic,
    Dropout,
    Ensemble,
    Flow,
    FullCovariance,
    GenUQ,
    MeanField,
    NoiseInput,
    Prediction,
    Ridge,
)
from .qep import QEP
from .solvers import PINN, BayesianPINN
from .training import CalibrationWarning, DivergenceWarning, History, UnresolvedWarning, fit

__all__ = [
    "PINN",
    "QEP",
    "BayesianPINN",
    "CalibrationWarning",
    "Climatology",
    "Conformal",
    "Deterministic",
    "DivergenceWarning",
    "Dropout",
    "EnergyScore",
    "Ensemble",
    "Flow",
    "FullCovariance",
    "GenUQ",
    "History",
    "HyperGuide",
    "MeanField",
    "MissingValueWarning",
    "NoiseInput",
    "Prediction",
    "Ridge",
    "UnresolvedWarning",
    "auto_fit",
    "compare",
    "diagnostics",
    "fit",
    "join",
    "load",
    "nets",
    "pde",
    "plots",
    "qep",
    "save",
    "scores",
    "to_arviz",
    "to_vtk",
]
