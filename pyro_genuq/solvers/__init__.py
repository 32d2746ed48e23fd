"""What the PDE solvers share, and the neural ones."""

from .base import Outcome, Solver
from .neural import PINN, BayesianPINN, NeuralSolver

__all__ = ["PINN", "BayesianPINN", "NeuralSolver", "Outcome", "Solver"]
