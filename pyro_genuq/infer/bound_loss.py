"""A loss bound to its model and guide, for ``torch.optim``."""

from typing import Any

from pyro.infer import Trace_ELBO, TraceMeanField_ELBO
from pyro.infer.elbo import ELBO, ELBOModule
from torch import Tensor, nn

from .parameters import undeclared


class BoundLoss(ELBOModule):
    """An ``ELBOModule`` that also finds the parameters behind bound methods."""

    elbo: Any

    def __init__(self, model: Any, guide: Any, elbo: ELBO) -> None:
        super().__init__(model, guide, elbo)
        owners = (getattr(program, "__self__", None) for program in (model, guide))
        self.owners = nn.ModuleList({o: None for o in owners if isinstance(o, nn.Module)}.keys())

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        with undeclared():
            return self.elbo.differentiable_loss(self.model, self.guide, *args, **kwargs)


class _Binding(ELBO):
    """An ELBO over one plate that binds into a :class:`BoundLoss`."""

    def __init__(self) -> None:
        super().__init__(max_plate_nesting=1)

    def __call__(self, model: Any, guide: Any) -> ELBOModule:
        return BoundLoss(model, guide, self)


class LikelihoodLoss(_Binding, TraceMeanField_ELBO):
    """Pyro's ELBO with analytic KL terms. With no latent site it is the negative log-likelihood."""


class SampledLoss(_Binding, Trace_ELBO):
    """Pyro's Monte Carlo ELBO, for guides that transform an auxiliary site."""
