"""The Pyro plug-in: a loss and a guide that need no likelihood."""

from .energy_score import EnergyScore
from .hyper_guide import HyperGuide

__all__ = ["EnergyScore", "HyperGuide"]
