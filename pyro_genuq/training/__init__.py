"""Training with no tuning."""

from .history import CalibrationWarning, DivergenceWarning, History, UnresolvedWarning
from .loop import fit

__all__ = ["CalibrationWarning", "DivergenceWarning", "History", "UnresolvedWarning", "fit"]
