"""Learning methods, one file each."""

from .base import Method
from .deterministic import Deterministic
from .dropout import Dropout
from .ensemble import Ensemble
from .flow import Flow
from .full_covariance import FullCovariance
from .genuq import GenUQ
from .likelihood import LikelihoodMethod
from .mean_field import MeanField
from .noise_input import NoiseInput
from .prediction import Prediction
from .predictor import Predictor
from .ridge import Climatology, Ridge

__all__ = [
    "Climatology",
    "Deterministic",
    "Dropout",
    "Ensemble",
    "Flow",
    "FullCovariance",
    "GenUQ",
    "LikelihoodMethod",
    "MeanField",
    "Method",
    "NoiseInput",
    "Prediction",
    "Predictor",
    "Ridge",
]
