"""Network architectures, in plain torch."""

from .channels import Channels
from .conv_net import ConvNet
from .mlp import MLP
from .mor_physics import MORPhysics
from .pod_deeponet import PODDeepONet
from .site_net import SiteNet

__all__ = ["MLP", "Channels", "ConvNet", "MORPhysics", "PODDeepONet", "SiteNet"]
