"""gpytorch kernels whose derivatives are in closed form."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from gpytorch.constraints import Positive
from gpytorch.kernels import Kernel
from numpy.polynomial import Polynomial
from torch import Tensor

type Orders = tuple[int, ...]


class DerivativeKernel(Kernel):
    """A product over the axes of ``p(|d|) exp(-e(|d|))``, with ``d`` in length-scales.

    Call it as any gpytorch kernel. ``left`` and ``right`` differentiate in the first and the second
    argument, so many times along each axis. ``ard_num_dims`` gives each axis its own length-scale.
    """

    has_lengthscale = True
    smoothness: float  # how often a draw can be differentiated along each axis

    def __init__(self, **options: Any) -> None:
        options.setdefault("lengthscale_constraint", Positive(torch.exp, torch.log))
        super().__init__(**options)

    def forward(
        self,
        x1: Tensor,
        x2: Tensor,
        diag: bool = False,
        left: Sequence[int] | None = None,
        right: Sequence[int] | None = None,
        **_: Any,
    ) -> Tensor:
        """The covariance of derivative ``left`` at ``x1`` with derivative ``right`` at ``x2``."""
        axes = x1.shape[-1]
        left, right = ((0,) * axes if side is None else tuple(side) for side in (left, right))
        for side in (left, right):
            if len(side) != axes or min(side) < 0:
                raise ValueError(f"Give an order of 0 or more for each of {axes} axes, not {side}.")
            self.check_orders(side)
        total = tuple(a + b for a, b in zip(left, right, strict=True))
        return (-1) ** sum(right) * self.derivatives(x1, x2, [total], diag)[0]

    def check_orders(self, orders: Orders, name: str | None = None) -> None:
        """Refuse a derivative that the process does not have."""
        if max(orders) > self.smoothness:
            raise ValueError(
                f"The kernel lacks the derivative {name or orders}: it has {self.smoothness} along "
                "each axis. Use a smoother one. Matern 7/2 has 3, and RBF has all."
            )

    def derivatives(
        self, x1: Tensor, x2: Tensor, orders: Sequence[Orders], diag: bool = False
    ) -> list[Tensor]:
        """Several derivatives in the first argument, which share their work."""
        scales = self.lengthscale.expand(*self.lengthscale.shape[:-1], x1.shape[-1])
        first, second = x1 / scales, x2 / scales
        if not diag:
            first, second, scales = (
                first[..., None, :],
                second[..., None, :, :],
                scales[..., None, :],
            )
        gaps = [first[..., axis] - second[..., axis] for axis in range(x1.shape[-1])]
        envelope = self._envelope(gaps)

        @cache
        def factor(axis: int, order: int) -> Tensor | None:
            return self._factor(gaps[axis], order, scales[..., axis])

        results = []
        for each in orders:
            factors = (factor(axis, order) for axis, order in enumerate(each))
            results.append(math.prod((f for f in factors if f is not None), start=envelope))
        return results

    def _envelope(self, gaps: list[Tensor]) -> Tensor:
        raise NotImplementedError

    def _factor(self, gap: Tensor, order: int, scale: Tensor) -> Tensor | None:
        """One axis's derivative over its envelope, or ``None`` for one."""
        raise NotImplementedError


class RBF(DerivativeKernel):
    r""":math:`\exp(-\sum_a d_a^2 / 2)`, whose derivatives are Hermite polynomials times itself.

    Example:
        >>> kernel, x = RBF(ard_num_dims=2), torch.zeros(1, 2)
        >>> kernel(x, x, left=(2, 0), right=(2, 0)).to_dense().item()
        3.0
    """

    smoothness = math.inf

    def _envelope(self, gaps: list[Tensor]) -> Tensor:
        total = gaps[0].square()
        for gap in gaps[1:]:
            total = total.addcmul_(gap, gap)
        # Subnormal numbers would slow every later product a hundredfold.
        least = math.log(torch.finfo(total.dtype).tiny) / 3
        return (
            total.mul_(-0.5).clamp_min(2 * least if total.dtype != torch.float64 else least).exp_()
        )

    def _factor(self, gap: Tensor, order: int, scale: Tensor) -> Tensor | None:
        return (
            _horner(_differentiated((1.0,), (0.0, 1.0), order), gap, scale**-order)
            if order
            else None
        )


class Matern(DerivativeKernel):
    """A product of one-dimensional Matern kernels, with ``nu`` of 2.5 or 3.5.

    A draw has ``nu - 1/2`` derivatives along each axis, mixed in any way. In more than one
    dimension this is not gpytorch's ``MaternKernel``, a function of the Euclidean distance.

    Example:
        >>> kernel, x = Matern(2.5), torch.zeros(1, 1)
        >>> round(kernel(x, x, left=(2,), right=(2,)).to_dense().item(), 3)
        25.0
    """

    def __init__(self, nu: float = 2.5, **options: Any) -> None:
        if nu not in (2.5, 3.5):
            raise ValueError(f"nu must be 2.5 or 3.5, not {nu}.")
        super().__init__(**options)
        self.nu, self.smoothness, self._rate = nu, int(nu), math.sqrt(2 * nu)

    def _envelope(self, gaps: list[Tensor]) -> Tensor:
        return torch.exp(-self._rate * sum((gap.abs() for gap in gaps[1:]), gaps[0].abs()))

    def _factor(self, gap: Tensor, order: int, scale: Tensor) -> Tensor:
        start = (1.0, 1.0, 1 / 3) if self.nu == 2.5 else (1.0, 1.0, 2 / 5, 1 / 15)
        coefficients = _differentiated(start, (1.0,), order)
        weight, distance = (self._rate / scale) ** order, self._rate * gap.abs()
        if order % 2 == 0:
            return _horner(coefficients, distance, weight)
        # An odd derivative vanishes at zero. Taking out the gap itself keeps its slope there.
        return gap * _horner(coefficients[1:], distance, self._rate * weight)


@cache
def _differentiated(start: tuple[float, ...], decay: tuple[float, ...], order: int) -> list[float]:
    """The polynomial in a derivative of ``start(d) exp(-e(d))``, where ``decay`` is ``e'``."""
    polynomial = Polynomial(start)
    for _ in range(order):
        polynomial = polynomial.deriv() - Polynomial(decay) * polynomial
    return [float(each) for each in polynomial.coef]


def _horner(coefficients: list[float], x: Tensor, weight: Tensor) -> Tensor:
    total = weight * coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = torch.addcmul(weight * coefficient, total, x)
    return total
