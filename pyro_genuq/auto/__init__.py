"""Choosing a network, and an ensemble, from the data alone."""

from .selection import auto_fit

__all__ = ["auto_fit"]
