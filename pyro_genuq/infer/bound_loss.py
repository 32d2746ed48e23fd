"""A loss bound to its model and guide, for ``torch.optim``."""

from typing import Any, ClassVar

from pyro.distributions.util import scale_and_mask
from pyro.infer import Trace_ELBO, TraceMeanField_ELBO
from pyro.infer.elbo import ELBO, ELBOModule
from pyro.poutine.block_messenger import BlockMessenger
from pyro.poutine.runtime import _PYRO_STACK
from torch import Tensor, nn
from torch.distributions import kl_divergence

from .parameters import undeclared


class BoundLoss(ELBOModule):
    """An ``ELBOModule`` that also finds the parameters behind bound methods.

    Their owner may offer ``shortcut(elbo, model, guide)``: a function of ``(x, y)`` with the same
    value and noise that issues no Pyro statements, or None. It serves while no handler could see
    those.
    """

    elbo: Any

    def __init__(self, model: Any, guide: Any, elbo: ELBO) -> None:
        super().__init__(model, guide, elbo)
        owners = (getattr(program, "__self__", None) for program in (model, guide))
        self.owners = nn.ModuleList({o: None for o in owners if isinstance(o, nn.Module)}.keys())

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        offer = getattr(getattr(self.model, "__self__", None), "shortcut", None)
        unseen = all(type(handler) is BlockMessenger for handler in _PYRO_STACK)
        paired = len(args) == 2 and isinstance(args[1], Tensor) and not kwargs
        if offer and unseen and paired and (shortcut := offer(self.elbo, self.model, self.guide)):
            return shortcut(*args)
        with undeclared():
            return self.elbo.differentiable_loss(self.model, self.guide, *args, **kwargs)


class _Binding(Trace_ELBO):
    """An ELBO over one plate that binds into a :class:`BoundLoss`."""

    analytic: ClassVar[bool]  # whether a latent site adds its exact KL divergence

    def __init__(self) -> None:
        super().__init__(max_plate_nesting=1)

    def __call__(self, model: Any, guide: Any) -> ELBOModule:
        return BoundLoss(model, guide, self)

    def differentiable_loss(self, model: Any, guide: Any, *args: Any, **kwargs: Any) -> Tensor:
        """Pyro's value, without the copies to the host by which it makes a GPU wait."""
        total: Any = 0.0
        for traces in self._get_traces(model, guide, args, kwargs):
            p, q = ({n: s for n, s in t.nodes.items() if s["type"] == "sample"} for t in traces)
            if not all(site["is_observed"] or site["fn"].has_rsample for site in q.values()):
                return super().differentiable_loss(model, guide, *args, **kwargs)
            for name in [name for name in q if name in p] if self.analytic else []:
                site = q.pop(name)
                divergence = kl_divergence(site["fn"], p.pop(name)["fn"])
                total = total + scale_and_mask(divergence, site["scale"], site["mask"]).sum()
            total = total + sum(site["log_prob_sum"] for site in q.values())
            total = total - sum(site["log_prob_sum"] for site in p.values())
        return total / self.num_particles


class LikelihoodLoss(_Binding, TraceMeanField_ELBO):
    """Pyro's ELBO with analytic KL terms. With no latent site it is the negative log-likelihood."""

    analytic = True


class SampledLoss(_Binding):
    """Pyro's Monte Carlo ELBO, for guides that transform an auxiliary site."""

    analytic = False
