"""Learning methods, one file each."""

from .base import Method
from .genuq import GenUQ
from .prediction import Prediction

__all__ = ["GenUQ", "Method", "Prediction"]
