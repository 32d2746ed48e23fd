"""One field of the solver: a kernel, its inducing points and the whitened features they give."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial, reduce

import torch
from gpytorch.constraints import Positive
from torch import Tensor, nn
from torch.linalg import solve_triangular
from torch.quasirandom import SobolEngine

from ..pde.domain import Domain
from ..pde.names import Derivative
from ..resizable import Resizable
from .kernels import RBF, DerivativeKernel, Matern

KERNELS: dict[str, Callable[..., DerivativeKernel]] = {
    "rbf": RBF,
    "matern52": partial(Matern, 2.5),
    "matern72": partial(Matern, 3.5),
}
FINEST = 1e-15  # the least eigenvalue of the kernel that float64 still resolves well
_JITTER = 1e-13
_MARGIN = 2.0  # length-scales
_SPARE = 0.3  # further points for each inducing point
# Under SVI, a usual step in the points or the length-scales would scramble the features.
_PACE, _LENGTHSCALE_PACE = 1e-3, 0.1
_NOTCH = 1.04  # between the length-scales whose spectra are kept


class Basis(Resizable):
    r"""A field :math:`u(x) = c + \sigma\, k(x, Z) L^{-\top} w`, with :math:`L L^\top = k(Z, Z)`.

    The inducing points :math:`Z` and the length-scales are in the unit box. Spare points continue
    :math:`Z`. Their weights are never fitted, and stand for the part of the process that the
    inducing points miss: the Nystrom variance, as a smooth function.
    """

    elastic = True
    first_points: Tensor
    spare_points: Tensor
    offset: Tensor
    spare_amplitude: Tensor  # over the amplitude

    def __init__(self, domain: Domain, kernel: str) -> None:
        super().__init__()
        self.domain, self.kind = domain, kernel
        self.kernel = KERNELS[kernel](
            ard_num_dims=len(domain.axes), lengthscale_constraint=Positive(_slow_exp, _slow_log)
        )
        self.moves = nn.Parameter(torch.empty(0))
        self.register_buffer("first_points", torch.empty(0))
        self.log_amplitude = nn.Parameter(torch.zeros(()))
        self.register_buffer("spare_points", torch.empty(0))
        self.register_buffer("offset", torch.zeros(()))
        self.register_buffer("spare_amplitude", torch.ones(()))
        self.double()
        self._smooth = self.kernel.smoothness == math.inf
        self._roots: dict[bool, tuple[Tensor, Tensor]] = {}

    def __len__(self) -> int:
        return len(self.first_points)

    @property
    def inducing_points(self) -> Tensor:
        """``Z``, which is learned through the parameter ``moves``."""
        return self.first_points + _PACE * self.moves

    @property
    def lengthscales(self) -> list[float]:
        """One for each axis of the unit box."""
        return list(self.kernel.lengthscale[0].tolist())

    @torch.no_grad()
    def place(self, lengthscales: Sequence[float], count: int, beyond: bool = False) -> None:
        """Set the length-scales, and pick each next point where the earlier ones say least.

        Points ``beyond`` the box make a solve 100 times more accurate at its faces, but leave more
        of the prior to the spare points.
        """
        from scipy.linalg.lapack import dpstrf  # slow to import; torch has no pivoted Cholesky

        self.kernel.lengthscale = self.offset.new_tensor(lengthscales)
        # The same candidates for every trial, so that scores vary smoothly with the length-scales.
        candidates = SobolEngine(len(lengthscales)).draw(2 * count + 16).to(self.offset)
        margins = (_MARGIN * self.kernel.lengthscale.clamp_max(0.5)) * (beyond and self._smooth)
        candidates = (1 + 2 * margins) * candidates - margins
        gram = self.kernel.forward(candidates, candidates).cpu().numpy()
        _, pivots, rank, _ = dpstrf(gram.T, tol=_JITTER / 10, lower=1, overwrite_a=1)
        chosen = candidates[torch.from_numpy(pivots[:rank]).long() - 1]
        count = min(count, rank)
        spare = chosen[count : count + math.ceil(_SPARE * count)]
        self.fill(
            first_points=chosen[:count].clone(),
            moves=torch.zeros_like(chosen[:count]),
            spare_points=spare.clone(),
        )

    def rank(self, lengthscales: Sequence[float], most: float, least: float = FINEST) -> int:
        """How many eigenvalues of the kernel exceed ``least``. It is exact up to ``most``."""
        # The spectrum of a rough kernel never ends, so it needs as many points as it could use.
        points = (
            0 if self._smooth else 2 ** math.ceil(math.log2(2 * most ** (1 / len(lengthscales))))
        )
        notches = (round(math.log(scale, _NOTCH)) for scale in lengthscales)

        def extend(found: Tensor, notch: int) -> Tensor:
            products = torch.outer(found, _spectrum(self.kind, notch, points))
            return products[products > least]

        return len(reduce(extend, notches, torch.ones(1, dtype=torch.float64)))

    def resolution(self) -> list[int]:
        """About how many independent values the basis has along each axis."""
        counts = [
            self.rank([scale], len(self) ** (1 / len(self.lengthscales)))
            for scale in self.lengthscales
        ]
        share = min(1, (2 * len(self) / math.prod(counts)) ** (1 / len(counts)))
        return [math.ceil(share * count) for count in counts]

    def longest(self, shape: Sequence[float], count: int, least: float = FINEST) -> list[float]:
        """The longest multiple of the length-scales ``shape`` that can use ``count`` points."""
        # A rough kernel can use any count, but long scales spend it along the axes alone.
        factor = (4 if self._smooth else 0.5) / min(shape)
        for step in (2, _NOTCH**4, _NOTCH):
            while self.rank([factor / step * each for each in shape], count, least) < count:
                factor /= step
        return [factor / _NOTCH * each for each in shape]

    def root(self, spare: bool = False) -> Tensor:
        """``L``, with or without the spare points."""
        points, scales = self._points(spare), self.kernel.lengthscale
        key = torch.cat([points, scales])
        kept = self._roots.get(spare)
        if kept and not key.requires_grad and kept[0].device == key.device and kept[0].equal(key):
            return kept[1]
        gram = self.kernel.forward(points, points)
        root = torch.linalg.cholesky(gram + torch.full_like(gram[0], _JITTER).diag())
        if not key.requires_grad and not root.is_inference():
            self._roots[spare] = key, root
        return root

    def spare_features(self, reads: Sequence[Derivative], points: Tensor) -> list[Tensor]:
        """For each read, the whitened features of the inducing points and then the spare ones."""
        root = self.root(spare=True)
        return [whitened(root, each) for each in self.covariances(reads, points, spare=True)]

    def covariances(
        self, reads: Sequence[Derivative], points: Tensor, spare: bool = False
    ) -> list[Tensor]:
        """For each read, its covariance at ``points`` with the inducing values, in user units."""
        found = {}
        for across in {read.across for read in reads}:
            unit, own = self.domain.to_unit(points), [r for r in reads if r.across == across]
            if across is not None:
                unit[:, across] = 1
            matrices = self.kernel.derivatives(
                unit, self._points(spare), [read.orders for read in own]
            )
            for read, matrix in zip(own, matrices, strict=True):
                stretch = math.prod(map(pow, self.domain.lengths.tolist(), read.orders))
                found[read] = matrix if stretch == 1 else matrix / stretch
        return [found[read] for read in reads]

    def combine(self, read: Derivative, covariance: Tensor, coefficients: Tensor) -> Tensor:
        """A read's values, ``(..., n)``, from :func:`coefficients`, ``(..., points)``."""
        return coefficients @ covariance.T + (0 if any(read.orders) else self.offset)

    def expansion(self, read: Derivative, points: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """A read for whitened ``weights``, and its slopes in those and in the spare weights."""
        amplitude, (covariance,) = (
            self.log_amplitude.exp(),
            self.covariances([read], points, spare=True),
        )
        # Summed row by row: a matrix product would round differently with the number of points.
        values = (covariance[:, : len(self)] * coefficients(self.root(), amplitude * weights)).sum(
            1
        )
        features = amplitude * whitened(self.root(spare=True), covariance)
        return values + (0 if any(read.orders) else self.offset), features

    def fitted(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """Weights, in the field's units, that follow ``function`` inside the domain."""
        points = self.domain.interior(round(1.3 * len(self)) + 8, 0.8).to(self.offset)
        values = function(points) - self.offset
        if not values.any():
            return values.new_zeros(len(self))
        read = Derivative("", (0,) * points.shape[1])
        features = whitened(self.root(), self.covariances([read], points)[0])
        gram = features.T @ features + values.new_full((len(self),), 1e-12).diag()
        return torch.linalg.solve(gram, features.T @ values)

    def constant(self, value: float) -> Tensor:
        """Weights that add ``value`` to the field."""
        return self.fitted(lambda points: (self.offset + value).expand(len(points)))

    def _points(self, spare: bool) -> Tensor:
        return (
            torch.cat([self.inducing_points, self.spare_points]) if spare else self.inducing_points
        )


def coefficients(root: Tensor, weights: Tensor) -> Tensor:
    """The multiples of each point's kernel, from whitened weights ``(..., points)``."""
    flat = weights.reshape(-1, len(root))
    return solve_triangular(root, flat, upper=False, left=False).reshape(weights.shape)


def whitened(root: Tensor, covariance: Tensor) -> Tensor:
    """Features, ``(n, points)``, from covariances with the inducing values."""
    return solve_triangular(root, covariance.T, upper=False).T


def _slow_exp(raw: Tensor) -> Tensor:
    return (_LENGTHSCALE_PACE * raw).exp()


def _slow_log(value: Tensor) -> Tensor:
    return value.log() / _LENGTHSCALE_PACE


@cache
@torch.no_grad()
def _spectrum(kind: str, notch: int, least_points: int) -> Tensor:
    """The eigenvalues of the kernel on the unit interval."""
    count = max(least_points, 24 + math.ceil(5 / _NOTCH**notch))
    kernel = KERNELS[kind]().double()
    kernel.lengthscale = _NOTCH**notch
    points = (1 - torch.linspace(0, torch.pi, count, dtype=torch.float64).cos()[:, None]) / 2
    return torch.linalg.eigvalsh(kernel.forward(points, points) / count).clamp_min(0)
