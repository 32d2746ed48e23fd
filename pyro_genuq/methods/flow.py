"""A normalising flow on the residual."""

import copy
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.linalg import solve_triangular

from ..infer.probing import output_shape
from .base import data_plate
from .gaussian import UNIT_DENSITY, Gaussian, unit_root
from .likelihood import LikelihoodMethod

_CONTEXT_HEADS = 8
_GUESSES = 32  # at missing outputs, and at the mean


class Flow(LikelihoodMethod):
    r""":math:`y = f(x) + r`, with a conditional flow for :math:`r`, trained by maximum likelihood.

    The flow is a masked autoregressive one from zuko (Papamakarios, Pavlakou and Murray, 2017):
    an affine transform, then monotone splines. Further heads on the network's body give its
    context and the residual's scale at each point.

    With more than ``rank`` outputs, the heads also span a basis that depends on the input. The flow
    then models the residual's coordinates in that basis, and the rest is Gaussian.

    A flow has no marginal in closed form, so the density of an example with missing outputs is
    approximate.

    Args:
        net: Any module that maps ``(examples, ...)`` to a tensor shaped like the targets.
        rank: The flow's largest dimension.
        transforms: The number of spline transforms.

    Example:
        >>> Flow(nn.Linear(3, 2)).sample(torch.randn(5, 3), 100).shape
        torch.Size([100, 5, 2])
    """

    features: Tensor

    def __init__(self, net: nn.Module, *, rank: int = 8, transforms: int = 2) -> None:
        super().__init__(net)
        if rank < 1 or transforms < 1:
            raise ValueError(f"rank ({rank}) and transforms ({transforms}) must be at least 1.")
        self.rank, self.transforms = rank, transforms
        self.register_buffer("features", torch.tensor(0))
        self.flow, self._widened = self._new_flow(rank), False

    def model(self, x: Tensor, y: Tensor | None = None) -> Tensor:
        """The Pyro model, with the observed site ``"y"`` alone."""
        with self.running(x, y, self) as inputs, data_plate(len(x)):
            mean, heads = (values[0] for values in self.fields(inputs, self.heads[None]))
            scale, others = self.noise_scale(heads[..., 0], self.level), heads[..., 1:]
            size = (others.square().mean(1) + 1e-6).sqrt()
            flow = self.flow(torch.cat([others.mean(1), size], -1))
            features = flow.event_shape[0]
            if scale.shape[1] < features:
                raise ValueError(
                    f"The flow was built for at least {features} outputs that vary, and now there "
                    f"are {scale.shape[1]}. Ask for more points, or build a new Flow and "
                    "normalise it before any call."
                )
            complete = self.complete_targets and torch.is_grad_enabled()
            residual = _Residual(flow, scale, others[..., :features], complete)
            if self._widened:  # the flow has a mean of its own, which widening must not move
                shift = ((1 - self.spread) * residual.mean()).to(mean)
                mean = mean + self.outputs.scattered(shift, mean.shape[1:])
            return self.observe_noisy(mean, residual, y)

    def set_spread(self, factor: float) -> None:
        super().set_spread(factor)
        self._widened = factor != 1

    def prepare(self, inputs: Tensor) -> None:
        self._widened = bool(self.spread != 1)
        self.build_heads(inputs, 1 + max(self.rank, _CONTEXT_HEADS))
        if not self.features:
            shape = output_shape(self.net, inputs)
            self.outputs.check(shape)
            points = self.outputs.varying(self._like().new_zeros(shape), len(shape))
            self._resize(min(self.rank, len(points)))

    def settings(self) -> dict[str, Any]:
        return {"rank": self.rank, "transforms": self.transforms}

    def _new_flow(self, features: int) -> nn.Module:
        import zuko  # slow to import, and only this method needs it

        context = 2 * max(self.rank, _CONTEXT_HEADS)
        options: Any = {"hidden_features": (64, 64), "activation": nn.GELU}
        affine = zuko.flows.MAF(features, context, transforms=1, **options)
        splines = zuko.flows.NSF(features, context, transforms=self.transforms, **options)
        layers = [*affine.transform.transforms, *splines.transform.transforms]
        for layer in layers:  # start as the identity
            for parameter in layer.hyper[-1].parameters():
                parameter.data *= 0.01
        return zuko.flows.Flow(layers, affine.base).to(self.device, self._like().dtype)

    def _resize(self, features: int) -> None:
        """Change the flow's dimension. Its parameters stay those that an optimiser may hold."""
        flow = self._new_flow(features)
        for (name, new), old in zip(
            list(flow.named_parameters()), self.flow.parameters(), strict=True
        ):
            old.data = new.data
            path, _, local = name.rpartition(".")
            setattr(flow.get_submodule(path), local, old)
        self.flow = flow
        self.features.fill_(features)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        if features := int(state.get(prefix + "features", 0)):
            self._resize(features)
        super()._load_from_state_dict(state, prefix, *args)


class _Residual:
    r"""A flow on a few coordinates of the scaled residual, and standard normal noise on the rest.

    With :math:`A` the scaled basis, the coordinates are taken along an orthonormal :math:`Q` that
    spans it, and whitened for the covariance :math:`I + AA^\top`. So an untrained flow starts as
    the low-rank Gaussian, and the density is exact.
    """

    def __init__(self, flow: Any, scale: Tensor, basis: Tensor, complete: bool = False) -> None:
        self.complete = complete  # whether the targets are known to have no gaps
        self.flow, self.scale, self.basis, self.batch_shape = flow, scale, basis, scale.shape[:1]
        points, features = basis.shape[1:]
        self.reduced = points > features
        if self.reduced:
            # A trace of cosine waves keeps the columns independent where the heads are not.
            steps = torch.arange(points, dtype=torch.float64, device=basis.device)
            waves = torch.cos(torch.pi / points * (steps[:, None] + 0.5) * steps[:features])
            scaled = basis.double() / scale[..., None] + 0.01 * waves
            self.q, r = torch.linalg.qr(scaled)
            signs = r.diagonal(dim1=-2, dim2=-1).sign()
            self.q, r = self.q * signs[:, None], r * signs[..., None]
            self.root = unit_root(r @ r.mT)

    def expand(self, batch_shape: Any) -> "_Residual":
        new = copy.copy(self)
        new.batch_shape = torch.Size(batch_shape)
        return new

    def mean(self) -> Tensor:
        """From fixed points of the base law, so that it is the same in every call."""
        generator = torch.Generator().manual_seed(0)
        base = torch.randn(
            _GUESSES // 2, 1, self.basis.shape[-1], generator=generator, device="cpu"
        )
        base = torch.cat([base, -base]).to(self.scale).expand(-1, len(self.scale), -1)
        values = self.flow.transform.inv(base).mean(0)
        if self.reduced:
            values = _apply(self.q, _apply(self.root, values.double()))
        return values * self.scale

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        values = self.flow.rsample((*sample_shape, *self.batch_shape[:-1]))
        if self.reduced:
            rest = torch.randn(
                values.shape[:-1] + self.scale.shape[1:], device=values.device, dtype=torch.float64
            )
            along = _apply(self.root, values.double()) - _apply(self.q.mT, rest)
            values = rest + _apply(self.q, along)
        return values * self.scale

    def log_prob(self, residual: Tensor, seen: Tensor) -> Tensor:
        if self.complete:
            return self._whole(residual).where(seen.all(-1), math.nan)
        if seen.all():
            return self._whole(residual)
        if self.reduced:
            # The same construction on the points that are there, if they fix the coordinates.
            scale = self.scale.where(seen, UNIT_DENSITY)
            density = _Residual(self.flow, scale, self.basis * seen[..., None])._whole(residual)
            few = Gaussian(self.scale, self.basis).log_prob(residual, seen)
            return density.where(seen.sum(-1) > self.basis.shape[-1], few)
        # Importance sampling, from a law that is as wide as the flow's own draws.
        std, mean = torch.std_mean(self.flow.sample((_GUESSES,)) * self.scale.detach(), 0)
        proposal = Gaussian(1.3 * std).expand(residual.shape[:-1])
        guesses = proposal.rsample((_GUESSES,)) * ~seen
        joint = self._whole(residual.where(seen, mean + guesses))
        return (joint - proposal.log_prob(guesses, ~seen)).logsumexp(0) - math.log(_GUESSES)

    def _whole(self, residual: Tensor) -> Tensor:
        values, density = residual / self.scale, -self.scale.log().sum(-1)
        if self.reduced:
            along = _apply(self.q.mT, values.double())
            rest = values - _apply(self.q, along)
            others = values.shape[-1] - along.shape[-1]
            density = density - (rest.square().sum(-1) + others * math.log(2 * math.pi)) / 2
            density = density - self.root.diagonal(dim1=-2, dim2=-1).log().sum(-1)
            values = solve_triangular(self.root, along[..., None], upper=False)[..., 0]
        return density + self.flow.log_prob(values.to(self.scale.dtype))


def _apply(matrices: Tensor, vectors: Tensor) -> Tensor:
    """Each example's matrix on its vectors, without a copy of the matrix for each draw."""
    return torch.einsum("eij,...ej->...ei", matrices, vectors)
