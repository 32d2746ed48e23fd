"""A simulated porous bar, pulled until it breaks. It stands in for data that are not public.

The bar is a scalar fuse lattice: each voxel is a node, and springs join it to its six neighbours.
A voxel that is strained past its strength softens, and sheds its load onto those around it. The
pores alone decide the outcome.
"""

from functools import cache

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import solveh_banded
from scipy.special import ndtr

Field = NDArray[np.float64]
SHAPE = (12, 12, 48)  # the bar lies along the last axis
CORRELATION = 1.5  # voxels
THRESHOLD = 1.9  # standard deviations above which the Gaussian field is a pore
DUCTILITY = 2.0  # the strain, in strengths, over which a voxel's stress falls by a factor e
LOAD_STEP = 1.02
BROKEN = 0.25  # the share of its peak force below which the bar has failed
RESIDUAL = 1e-4  # the stiffness of a void, which keeps the lattice in one piece


@cache
def _modes(size: int) -> Field:
    """Karhunen-Loeve modes of a squared-exponential covariance on one axis, with their sizes."""
    gaps = np.subtract.outer(np.arange(size), np.arange(size))
    variances, modes = np.linalg.eigh(np.exp(-0.5 * (gaps / CORRELATION) ** 2))
    return modes * np.sign(modes[0]) * np.sqrt(variances)


def pores(rng: np.random.Generator, shape: tuple[int, ...] = SHAPE) -> Field:
    """The empty share of each voxel."""
    field = np.einsum(
        "ai,bj,ck,ijk->abc", *map(_modes, shape), rng.standard_normal(shape), optimize=True
    )
    return ndtr((field - THRESHOLD) / 0.2)


def stretch(stiffness: Field) -> tuple[Field, float]:
    """Each voxel's strain, and the mean axial stress, when the bar's mean strain is one."""
    k = np.moveaxis(stiffness, -1, 0)  # this order gives the narrowest band
    springs = [2 / (1 / np.delete(k, 0, axis) + 1 / np.delete(k, -1, axis)) for axis in range(3)]
    bands, load = np.zeros((k[0].size + 1, *k.shape)), np.zeros(k.shape)
    for axis, (spring, stride) in enumerate(zip(springs, (k[0].size, k.shape[2], 1), strict=True)):
        bands[0] += _padded(spring, axis, 1, 0) + _padded(spring, axis, 0, 1)
        bands[stride] -= _padded(spring, axis, 0, 1)
    bands[0, [0, -1]] += 2 * k[[0, -1]]  # half a voxel to each grip
    load[-1] = 2 * k[-1] * len(k)
    moved = solveh_banded(bands.reshape(len(bands), -1), load.ravel(), lower=True).reshape(k.shape)
    forces = [_padded(s * np.diff(moved, axis=axis), axis, 1, 1) for axis, s in enumerate(springs)]
    forces[0][0], forces[0][-1] = 2 * k[0] * moved[0], load[-1] - 2 * k[-1] * moved[-1]
    stress = [(np.delete(f, 0, axis) + np.delete(f, -1, axis)) / 2 for axis, f in enumerate(forces)]
    return np.moveaxis(np.linalg.norm(stress, axis=0) / k, 0, -1), forces[0][0].mean()


def damage(porosity: Field) -> Field:
    """The share of its stiffness that each voxel has lost when the bar fails."""
    intact, history = np.ones_like(porosity), np.ones_like(porosity)
    pull = peak = 0.0
    for _ in range(1000):
        strain, stress = stretch((1 - porosity) * intact + RESIDUAL)
        strain *= porosity < 0.5  # a pore has nothing to break
        pull = LOAD_STEP * (pull or 1 / strain.max())
        peak = max(peak, pull * stress)
        if pull * stress < BROKEN * peak:
            return 1 - intact
        history = np.maximum(history, pull * strain)
        intact = np.exp((1 - history) / DUCTILITY) / history
    raise RuntimeError("The bar did not break.")


def pair(index: int, shape: tuple[int, ...] = SHAPE) -> tuple[Field, Field]:
    """The data set's porosity field of that number, and its damage at failure."""
    porosity = pores(np.random.default_rng(index), shape)
    return porosity, damage(porosity)


def _padded(values: Field, axis: int, before: int, after: int) -> Field:
    return np.pad(values, [(before, after) if a == axis else (0, 0) for a in range(3)])
