"""Uncertainty for surrogate models, as a Pyro plug-in."""

from . import nets, scores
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
    "fit",
    "load",
    "nets",
    "save",
    "scores",
]
