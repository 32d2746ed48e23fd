"""The q-exponential process: its law, its kernels and the PDE solver."""

from .distribution import MultivariateQExponential, QExponential
from .kernels import RBF, Matern
from .solver import QEP

__all__ = ["QEP", "RBF", "Matern", "MultivariateQExponential", "QExponential"]
