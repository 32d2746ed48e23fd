"""Sums of distances between draws: the unchecked core of the energy score and the CRPS."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from .arrays import sort_last

BLOCK = 2**22  # elements in the largest temporary
_MANY = 2048  # draws, beyond which an example's distances are summed in blocks


def energy(errors: Tensor, beta: float) -> Tensor:
    """The energy score of weighted ``draws - target``, ``(draws, examples, ...)``."""
    count, points = len(errors), real_points(errors, 2)
    with _full_precision(points):
        if beta == 1 and points.shape[2] == 1:
            return sorted_crps(points[..., 0].T)
        if _suits_one_product(points):
            return _Energy.apply(points, points.new_zeros(points.shape[1:]), beta)[0]
        points = points.transpose(0, 1)
        squares = points.square().sum(-1)
        centred = points - points.detach().mean(1, keepdim=True)
        spread = summed_distances(centred, centred, beta) / (count * (count - 1))
        return _power(squares, squares == 0, beta).mean(-1) - spread / 2


def quick_energy(draws: Tensor, target: Tensor, beta: float) -> Tensor | None:
    """The energy score in the draws' own precision, unless that may be too low or a value is bad.

    Squares overflow or vanish in extreme units, a far outlier swamps the other draws' distances,
    and a small exponent magnifies near ties.
    """
    if beta < 1 or draws.dtype != target.dtype or target.numel() <= len(target):
        return None
    if not _suits_one_product(draws):
        return None
    with _full_precision(draws):
        scores, squares = _Energy.apply(real_points(draws, 2), real_points(target, 1), beta)
    margins = scores.detach().sub(squares.amax(1).pow_(beta / 2), alpha=0.01)
    return scores if float(margins.min()) > 1e-10**beta else None


def real_points(values: Tensor, lead: int) -> Tensor:
    """All but the first ``lead`` axes as one axis of real numbers, float32 or better."""
    values = torch.view_as_real(values) if values.is_complex() else values
    if values.ndim != lead + 1:
        values = values.reshape(*values.shape[:lead], math.prod(values.shape[lead:]))
    return values if values.dtype in (torch.float32, torch.float64) else values.float()


def summed_distances(a: Tensor, b: Tensor, beta: float) -> Tensor:
    """Sum ``|a_i - b_j| ** beta`` over i and j, for centred ``(examples, draws, points)``."""
    b_squares = b.square().sum(-1)
    a_squares = b_squares if a is b else a.square().sum(-1)
    step = max(1, BLOCK // max(1, len(b) * b.shape[1]))
    total = a.new_zeros(len(a))
    for rows, row_squares in zip(a.split(step, 1), a_squares.split(step, 1), strict=True):
        lengths = row_squares[:, :, None] + b_squares[:, None, :]
        squares = torch.baddbmm(lengths, rows, b.mT, alpha=-2)
        total = total + _power(squares, _tied(squares, lengths), beta).sum((1, 2))
    return total


def sorted_crps(errors: Tensor) -> Tensor:
    """CRPS along the last axis. Sorting sums the pair distances in n log n time."""
    count = errors.shape[-1]
    ordered = sort_last(errors)
    ranks = torch.arange(1 - count, count, 2, dtype=errors.dtype, device=errors.device)
    centred = ordered - ordered[..., count // 2, None]
    with _full_precision(errors):
        return errors.abs().mean(-1) - centred @ ranks / (count * (count - 1))


class _Energy(torch.autograd.Function):
    """The score as a weighted sum over one Gram matrix, of the draws and the target.

    The gradient is then a graph Laplacian times the points: one product each way, where autograd
    would take three products and a dozen passes over the draws.
    """

    @staticmethod
    def forward(ctx: Any, draws: Tensor, target: Tensor, beta: float) -> tuple[Tensor, Tensor]:
        """The scores, and each point's squared distance from the first draw."""
        count, centre = len(draws), draws[0]  # any draw removes a shared offset
        points = draws.new_empty(count + 1, *target.shape)
        torch.sub(draws, centre, out=points[:count])
        torch.sub(target, centre, out=points[count])
        points = points.transpose(0, 1)
        gram = torch.bmm(points, points.mT)
        own = gram.diagonal(0, 1, 2)
        lengths = own.unsqueeze(2) + own.unsqueeze(1)
        squares = lengths.sub(gram, alpha=2)
        tied = _tied(squares, lengths)
        squares.masked_fill_(tied, 1)
        terms = squares.sqrt().sqrt_() if beta == 0.5 else squares.pow(beta / 2)  # pow is slow
        # Each pair stands twice in the matrix. A draw is drawn to the target, and from its fellows.
        shares = gram.new_full((count + 1, count + 1), 0.5 / count)
        shares[:count, :count].fill_(-0.5 / (count * (count - 1)))
        scores = terms.masked_fill_(tied, 0).mul_(shares).sum((1, 2))
        ctx.set_materialize_grads(False)
        ctx.beta = beta
        ctx.save_for_backward(points, terms.div_(squares))
        ctx.mark_non_differentiable(own)
        return scores, own

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None
        if torch.is_grad_enabled():
            raise RuntimeError("The energy score has second derivatives under torch.func only.")
        points, slopes = ctx.saved_tensors
        laplacian = slopes * grad.view(-1, 1, 1)
        laplacian.diagonal(0, 1, 2).sub_(laplacian.sum(2))
        with _full_precision(points):
            pulls = points.baddbmm(laplacian, points, beta=0, alpha=-2 * ctx.beta).transpose(0, 1)
        return pulls[:-1], pulls[-1] if ctx.needs_input_grad[1] else None, None


def _suits_one_product(draws: Tensor) -> bool:
    return len(draws) <= _MANY and not torch._C._are_functorch_transforms_active()


def _tied(squares: Tensor, lengths: Tensor) -> Tensor:
    """Where a squared distance from a Gram matrix is within its rounding of zero."""
    return squares <= lengths.mul(torch.finfo(squares.dtype).eps ** 0.85)


def _power(squares: Tensor, tied: Tensor, beta: float) -> Tensor:
    """``squares ** (beta / 2)``, with value and gradient zero where ``tied``."""
    return squares.masked_fill(tied, 1).pow(beta / 2).masked_fill(tied, 0)


def _full_precision(like: Tensor) -> AbstractContextManager[Any]:
    kind = "cpu" if like.is_cpu else like.device.type
    lowered = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.autocast(kind, enabled=False) if lowered else nullcontext()
