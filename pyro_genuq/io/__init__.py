"""Files in and out."""

from .model_file import load, save
from .vtk_file import to_vtk

__all__ = ["load", "save", "to_vtk"]
