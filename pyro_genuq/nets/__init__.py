"""Network architectures, in plain torch."""

from .conv_net import ConvNet
from .mlp import MLP
from .mor_physics import MORPhysics
from .pod_deeponet import PODDeepONet

__all__ = ["MLP", "ConvNet", "MORPhysics", "PODDeepONet"]
