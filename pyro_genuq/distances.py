"""Sums of distances between draws: the unchecked core of the energy score and the CRPS."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .arrays import sort_last

BLOCK = 2**22  # elements in the largest temporary
_MANY = 2048  # draws, beyond which an example's distances are summed in blocks
_CLEAR = 1e-4  # of two points' squared lengths, above which float32 has their distance to 0.1%


def energy(errors: Tensor, beta: float) -> Tensor:
    """The energy score of weighted ``draws - target``, ``(draws, examples, ...)``."""
    points = real_points(errors, 2)
    with full_precision(points):
        if beta == 1 and points.shape[2] == 1:
            return sorted_crps(points[..., 0].T)
        if not _suits_one_product(points):
            return _by_autograd(points, beta)
        zero, centre = points.new_zeros(points.shape[1:]), points.detach().mean(0)
        return _Energy.apply(points, zero, centre, beta, _resolution(points))[0]


def quick_energy(draws: Tensor, target: Tensor, beta: float) -> Tensor | None:
    """The energy score in the draws' own precision, unless that may be too low or a value is bad.

    It may be if two points nearly tie, if an outlier swamps the score, or in extreme units.
    """
    if (
        draws.dtype != target.dtype
        or target.numel() <= len(target)
        or not _suits_one_product(draws)
    ):
        return None
    draws, target = real_points(draws, 2), real_points(target, 1)
    with full_precision(draws):
        scores, squares, tied = _Energy.apply(draws, target, draws.detach()[0], beta, _CLEAR)
    if int(tied.count_nonzero()) > squares.numel():  # more than each point with itself
        return None
    least, pairs = 1e-10**beta, zip(scores.tolist(), squares.amax(1).tolist(), strict=True)
    sound = all(least + 0.01 * far ** (beta / 2) < score < math.inf for score, far in pairs)
    return scores if sound else None


def real_points(values: Tensor, lead: int) -> Tensor:
    """All but the first ``lead`` axes as one axis of real numbers, float32 or better."""
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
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
        total = total + _power(squares, squares <= _resolution(a) * lengths.detach(), beta).sum(
            (1, 2)
        )
    return total


def sorted_crps(errors: Tensor) -> Tensor:
    """CRPS along the last axis. Sorting sums the pair distances in n log n time."""
    count = errors.shape[-1]
    ordered = sort_last(errors)
    ranks = torch.arange(1 - count, count, 2, dtype=errors.dtype, device=errors.device)
    centred = ordered - ordered[..., count // 2, None]
    with full_precision(errors):
        return errors.abs().mean(-1) - centred @ ranks / (count * (count - 1))


class _Energy(torch.autograd.Function):
    """The score as a weighted sum over one Gram matrix, of the draws and the target.

    The gradient is then a graph Laplacian times the points: one product each way, where autograd
    would take three products and a dozen passes over the draws.
    """

    @staticmethod
    def forward(
        ctx: Any, draws: Tensor, target: Tensor, centre: Tensor, beta: float, resolution: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The scores, each point's squared distance from the centre, and the pairs that tie."""
        count = len(draws)
        points = draws.new_empty(count + 1, *target.shape)
        torch.sub(draws, centre, out=points[:count])
        torch.sub(target, centre, out=points[count])
        points = points.transpose(0, 1)
        gram = torch.bmm(points, points.mT)
        own = gram.diagonal(0, 1, 2)
        lengths = own.unsqueeze(2) + own.unsqueeze(1)
        squares = lengths.sub(gram, alpha=2)
        tied = squares <= lengths.mul_(resolution)
        squares.masked_fill_(tied, 1)
        terms = squares.sqrt().sqrt_() if beta == 0.5 else squares.pow(beta / 2)  # pow is slow
        # Each pair stands twice in the matrix. A draw is drawn to the target, and from its fellows.
        terms.masked_fill_(tied, 0)[:, :count, :count].mul_(-1 / (count - 1))
        scores = terms.sum((1, 2)).mul_(0.5 / count)
        ctx.set_materialize_grads(False)
        ctx.beta = beta
        ctx.save_for_backward(draws, target, points, terms.div_(squares))
        ctx.mark_non_differentiable(own, tied)
        return scores, own, tied

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 5
        draws, target, points, slopes = ctx.saved_tensors
        if torch.is_grad_enabled():  # the gradient is to have a graph of its own
            errors = draws - target
            (pulls,) = torch.autograd.grad(_by_autograd(errors, ctx.beta), errors, grad, True, True)
            return pulls, -pulls.sum(0), None, None, None
        laplacian = slopes * grad.view(-1, 1, 1)
        laplacian.diagonal(0, 1, 2).sub_(laplacian.sum(2))
        with full_precision(points):
            factor = -ctx.beta / len(draws)
            pulls = points.baddbmm(laplacian, points, beta=0, alpha=factor).transpose(0, 1)
        return pulls[:-1], pulls[-1] if ctx.needs_input_grad[1] else None, None, None, None


def _by_autograd(errors: Tensor, beta: float) -> Tensor:
    """The score in plain operations, for any number of draws and any kind of derivative."""
    count, points = len(errors), errors.transpose(0, 1)
    squares = points.square().sum(-1)
    centred = points - points.detach().mean(1, keepdim=True)
    spread = summed_distances(centred, centred, beta) / (count * (count - 1))
    return _power(squares, squares == 0, beta).mean(-1) - spread / 2


def _suits_one_product(draws: Tensor) -> bool:
    transformed = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    return len(draws) <= _MANY and not transformed


def _resolution(like: Tensor) -> float:
    """The share of two squared lengths within which a Gram matrix cannot tell their distance."""
    return float(torch.finfo(like.dtype).eps ** 0.85)


def _power(squares: Tensor, tied: Tensor, beta: float) -> Tensor:
    """``squares ** (beta / 2)``, with value and gradient zero where ``tied``."""
    return squares.masked_fill(tied, 1).pow(beta / 2).masked_fill(tied, 0)


def full_precision(like: Tensor) -> AbstractContextManager[Any]:
    """No autocast on this tensor's device."""
    kind = "cpu" if like.is_cpu else like.device.type
    lowered = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.autocast(kind, enabled=False) if lowered else nullcontext()
