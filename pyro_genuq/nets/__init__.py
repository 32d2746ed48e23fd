"""Network architectures, in plain torch."""

from .mlp import MLP
from .mor_physics import MORPhysics

__all__ = ["MLP", "MORPhysics"]
