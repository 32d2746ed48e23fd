"""The q-exponential distribution of Li, O'Connor and Lan (2023)."""

import math
from functools import cache
from typing import Any, ClassVar

import numpy as np
import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor
from torch.distributions.utils import broadcast_all


def check_q(q: float | Tensor) -> None:
    """Refuse an exponent that is not a positive number."""
    values = torch.as_tensor(q)
    if not ((values > 0) & values.isfinite()).all():
        raise ValueError(f"q must be positive and finite, but is {q}. q = 2 is the normal law.")


@cache
def marginal_quantiles(q: float, size: int, levels: tuple[float, ...]) -> list[float]:
    """Quantiles of one coordinate of a q-exponential vector, in standard deviations."""
    from scipy import special  # slow to import

    # The coordinate's square is R^2 times a beta variable, and R^q is chi-squared.
    normal, mass = special.roots_hermitenorm(64)
    half, mass = max(size, 2) / 2, mass / mass.sum()
    gamma = special.gammainccinv(half, special.ndtr(normal).clip(max=1 - 1e-16))
    logs = 2 / q * np.log(gamma)
    squares = 2 * half * np.exp(logs - special.logsumexp(logs, b=mass))
    grid = np.concatenate([[0], np.geomspace(1e-4, 50, 2000)])
    inside = special.betainc(0.5, half - 0.5, np.minimum(grid[:, None] ** 2 / squares, 1)) @ mass
    central = 2 * np.array(levels) - 1
    return list((np.sign(central) * np.interp(np.abs(central), inside, grid)).tolist())


class _Elliptical(TorchDistribution):
    """``loc + L z |z|^(2/q - 1)`` for standard normal ``z``, so that ``R^q`` is chi-squared."""

    has_rsample = True
    loc: Tensor
    q: Tensor
    scaled = False

    def _colour(self, white: Tensor) -> Tensor:
        raise NotImplementedError

    def _radius(self, offset: Tensor) -> Tensor:
        """``r``, the squared Mahalanobis length."""
        raise NotImplementedError

    def _half_log_det(self) -> Tensor:
        raise NotImplementedError

    @property
    def _size(self) -> int:
        return self.event_shape.numel()

    @property
    def _log_stretch(self) -> Tensor:
        return (0.5 - 1 / self.q) * (math.log(self._size) if self.scaled else 0)

    @property
    def variance_factor(self) -> Tensor:
        """The covariance over ``C``."""
        half, power = self.q.double().new_tensor(self._size / 2), 2 / self.q.double()
        log_moment = power * math.log(2) + (half + power).lgamma() - half.lgamma()
        return (log_moment - math.log(self._size) + 2 * self._log_stretch).exp().to(self.q.dtype)

    @property
    def mean(self) -> Tensor:
        return self.loc

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        white = self.loc.new_empty(self._extended_shape(sample_shape)).normal_()
        length = white.norm(dim=-1) if self.event_shape else white.abs()
        length = length.clamp_min(torch.finfo(length.dtype).eps)
        factor = ((2 / self.q - 1) * length.log() + self._log_stretch).exp()
        return self.loc + self._colour(white * (factor[..., None] if self.event_shape else factor))

    def log_prob(self, value: Tensor) -> Tensor:
        if self._validate_args:
            self._validate_sample(value)
        q, size = self.q, self._size
        r = self._radius(value - self.loc) * (-2 * self._log_stretch).exp()
        constant = (q / 2).log() - size * (math.log(2 * math.pi) / 2 + self._log_stretch)
        power = (q / 2 - 1) * size / 2
        pole = power * r.where((power != 0) | (r > 0), 1).log()  # the normal has none
        return constant - self._half_log_det() + pole - r ** (q / 2) / 2

    def entropy(self) -> Tensor:
        q, half = self.q, self._size / 2
        mean_log = q.new_tensor(half).digamma() + math.log(2)
        volume = self._half_log_det() + half * (math.log(2 * math.pi) + 2 * self._log_stretch)
        return volume - (q / 2).log() + half + half * (2 / q - 1) * mean_log


class QExponential(_Elliptical):
    r"""The q-exponential law of one number. In one dimension the plain and scaled forms agree.

    .. math:: p(u) = \frac{q}{2 \sigma \sqrt{2\pi}} |z|^{q/2 - 1} e^{-|z|^q / 2},
        \quad z = (u - \mu) / \sigma

    For ``q < 2`` the density is infinite at ``loc``, and ``scale`` is less than the standard
    deviation.

    Example:
        >>> QExponential(0.0, 1.0, q=1.0).variance
        tensor(3.)
    """

    arg_constraints: ClassVar = {
        "loc": constraints.real,
        "scale": constraints.positive,
        "q": constraints.positive,
    }
    support = constraints.real

    def __init__(
        self,
        loc: float | Tensor,
        scale: float | Tensor,
        q: float | Tensor = 1.0,
        validate_args: bool | None = None,
    ) -> None:
        check_q(q)
        self.loc, self.scale, self.q = broadcast_all(loc, scale, q)
        super().__init__(self.loc.shape, validate_args=validate_args)

    def expand(self, batch_shape: Any, _instance: Any = None) -> Any:
        return QExponential(self.loc.expand(batch_shape), self.scale, self.q, self._validate_args)

    @property
    def variance(self) -> Tensor:
        return self.variance_factor * self.scale**2

    def _colour(self, white: Tensor) -> Tensor:
        return self.scale * white

    def _radius(self, offset: Tensor) -> Tensor:
        return (offset / self.scale) ** 2

    def _half_log_det(self) -> Tensor:
        return self.scale.log()


class MultivariateQExponential(_Elliptical):
    r"""The q-exponential law of a vector of N numbers. At ``q = 2`` it is the normal.

    .. math:: p(u) = \frac{q}{2} |2 \pi C|^{-1/2} r^{(q/2 - 1) N/2} e^{-r^{q/2} / 2},
        \quad r = (u - \mu)^\top C^{-1} (u - \mu)

    ``C`` is not the covariance, which is ``variance_factor`` times it. Give ``C`` in exactly one of
    its three forms. The law of some coordinates depends on how many others there are.

    Args:
        loc: ``(..., N)``.
        scale_matrix: ``C``, ``(..., N, N)``.
        q: A positive number, or a batch of them.
        scale_tril: The lower Cholesky factor of ``C``.
        scale_diag: ``(..., N)``, the root of a diagonal ``C``.
        scaled: Multiply ``u - loc`` by ``N ** (1/2 - 1/q)``, as the q-exponential process does. The
            covariance then tends to ``C`` as N grows.

    Example:
        >>> law = MultivariateQExponential(torch.zeros(4), torch.eye(4), q=1.0, scaled=True)
        >>> law.variance
        tensor([1.5000, 1.5000, 1.5000, 1.5000])
    """

    arg_constraints: ClassVar = {"loc": constraints.real_vector}
    support = constraints.real_vector

    def __init__(
        self,
        loc: Tensor,
        scale_matrix: Tensor | None = None,
        q: float | Tensor = 1.0,
        *,
        scale_tril: Tensor | None = None,
        scale_diag: Tensor | None = None,
        scaled: bool = False,
        validate_args: bool | None = None,
    ) -> None:
        given = [form for form in (scale_matrix, scale_tril, scale_diag) if form is not None]
        if len(given) != 1:
            raise ValueError("Give exactly one of scale_matrix, scale_tril and scale_diag.")
        self._rank = 1 if scale_diag is not None else 2
        if loc.ndim == 0 or given[0].shape[-self._rank :] != loc.shape[-1:] * self._rank:
            raise ValueError(
                f"loc of shape {tuple(loc.shape)} does not match a scale of shape "
                f"{tuple(given[0].shape)}. Give (..., N) and (..., N, N), or a diagonal (..., N)."
            )
        check_q(q)
        q = torch.as_tensor(q, dtype=loc.dtype, device=loc.device)
        shape = torch.broadcast_shapes(loc.shape[:-1], given[0].shape[: -self._rank], q.shape)
        self.loc, self.q, self.scaled = loc.expand(*shape, -1), q.expand(shape), scaled
        super().__init__(shape, loc.shape[-1:], validate_args=validate_args)
        kind: Any = constraints.positive if self._rank == 1 else constraints.lower_cholesky
        kind = kind if scale_matrix is None else constraints.positive_definite
        if self._validate_args and not kind.check(given[0]).all():
            raise ValueError(f"The scale must satisfy the constraint {kind}.")
        self._root = given[0] if scale_matrix is None else torch.linalg.cholesky(scale_matrix)

    def expand(self, batch_shape: Any, _instance: Any = None) -> Any:
        root: Any = {"scale_diag" if self._rank == 1 else "scale_tril": self._root}
        loc = self.loc.expand(*batch_shape, -1)
        new = MultivariateQExponential(
            loc, q=self.q, scaled=self.scaled, validate_args=False, **root
        )
        new._validate_args = self._validate_args
        return new

    @property
    def covariance_matrix(self) -> Tensor:
        """The true covariance."""
        root = self._root.diag_embed() if self._rank == 1 else self._root
        return self.variance_factor[..., None, None] * (root @ root.mT)

    @property
    def variance(self) -> Tensor:
        squares = self._root.square()
        return self.variance_factor[..., None] * (squares if self._rank == 1 else squares.sum(-1))

    def _colour(self, white: Tensor) -> Tensor:
        if self._rank == 1:
            return self._root * white
        return torch.einsum("...ij,...j->...i", self._root, white)

    def _radius(self, offset: Tensor) -> Tensor:
        if self._rank == 1:
            return (offset / self._root).square().sum(-1)
        if self._root.ndim == 2:  # one solve for all, with no copy of the matrix for each
            flat = offset.reshape(-1, self._size).T
            white = torch.linalg.solve_triangular(self._root, flat, upper=False)
            return white.square().sum(0).reshape(offset.shape[:-1])
        white = torch.linalg.solve_triangular(self._root, offset[..., None], upper=False)
        return white.square().sum((-2, -1))

    def _half_log_det(self) -> Tensor:
        diagonal = self._root if self._rank == 1 else self._root.diagonal(dim1=-2, dim2=-1)
        return diagonal.log().sum(-1)
