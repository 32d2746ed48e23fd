"""Training with no tuning."""

from .history import DivergenceWarning, History, UnresolvedWarning
from .loop import fit

__all__ = ["DivergenceWarning", "History", "UnresolvedWarning", "fit"]
