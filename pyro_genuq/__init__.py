"""Uncertainty for surrogate models and PDE solutions, as a Pyro plug-in."""

import lazy_loader

# __init__.pyi lists the names. They load on first use, so the command's help needs no torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
