"""How a PDE is stated: a domain, residuals as they read on paper, conditions and data."""

from .domain import Box
from .mesh import Mesh
from .problem import Problem
from .statements import Condition, Observations, Periodic

__all__ = ["Box", "Condition", "Mesh", "Observations", "Periodic", "Problem"]
