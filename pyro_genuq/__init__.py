"""Uncertainty for surrogate models, as a Pyro plug-in."""

from . import nets, scores
from .infer import EnergyScore, HyperGuide
from .io import load, save
from .methods import GenUQ, Prediction
from .training import DivergenceWarning, History, fit

__all__ = [
    "DivergenceWarning",
    "EnergyScore",
    "GenUQ",
    "History",
    "HyperGuide",
    "Prediction",
    "fit",
    "load",
    "nets",
    "save",
    "scores",
]
