"""Files in and out."""

from .model_file import load, save

__all__ = ["load", "save"]
