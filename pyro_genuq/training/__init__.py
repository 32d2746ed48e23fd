"""Training with no tuning."""

from .history import DivergenceWarning, History
from .loop import fit

__all__ = ["DivergenceWarning", "History", "fit"]
