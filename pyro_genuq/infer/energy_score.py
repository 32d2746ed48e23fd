"""The energy score as a Pyro loss."""

import math
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any

import numpy as np
import pyro
import torch
from pyro import poutine
from pyro.distributions import MaskedDistribution, Unit
from pyro.infer.elbo import ELBO, ELBOModule
from pyro.poutine.util import site_is_subsample
from pyro.util import warn_if_nan
from torch import Tensor

from ..arrays import check_finite
from ..distances import energy
from ..scores import check_beta
from .bound_loss import BoundLoss

type Program = Callable[..., Any]
type Site = Any  # a Pyro message, whose declared types are too loose to help


class EnergyScore(ELBO):
    r"""A likelihood-free replacement for the ELBO.

    .. math:: \sum_{\text{sites}} \sum_{\text{examples}} \text{scale} \cdot \text{mask} \cdot
        \left(E\|X - y\|^\beta - \tfrac12 E\|X - X'\|^\beta\right)

    :math:`X` is a draw of an observed site under the guide. Each element of the site's batch shape
    is an example, and the norm runs over its event shape. Sites need ``rsample`` and no
    ``log_prob``, so ``Delta(simulator(...))`` will do. Priors add no penalty; ``pyro.factor`` does.
    A latent site that the guide leaves out is drawn from its prior. To weigh the points in the
    norm, give the site ``infer={"quadrature_weights": w}``.

    Args:
        num_particles: Draws per example, at least 2.
        beta: The exponent, in (0, 2).
        vectorize_particles: Draw all particles in one pass, inside an outer plate. It is about
            ``num_particles`` times faster, but the model must broadcast over leading dimensions.
        max_plate_nesting: The number of batch dimensions that the model uses. If omitted, it is
            read from the first call.

    Example:
        >>> def model(y):
        ...     loc = pyro.param("loc", torch.tensor(3.0))
        ...     with pyro.plate("data", len(y)):
        ...         pyro.sample("y", pyro.distributions.Delta(loc), obs=y)
        >>> EnergyScore().loss(model, lambda y: None, torch.tensor([1.0, 7.0]))
        6.0
    """

    def __init__(
        self,
        num_particles: int = 8,
        *,
        beta: float = 1.0,
        vectorize_particles: bool = False,
        max_plate_nesting: int | None = None,
    ) -> None:
        if num_particles < 2:
            raise ValueError(
                f"num_particles is {num_particles}, but the energy score compares pairs of draws. "
                "Use at least 2 particles."
            )
        check_beta(beta)
        super().__init__(num_particles=num_particles, vectorize_particles=vectorize_particles)
        self.beta = beta
        self._nesting = max_plate_nesting

    def __call__(self, model: Program, guide: Program) -> ELBOModule:
        """Bind a model and a guide into a module that returns the loss, for ``torch.optim``."""
        return BoundLoss(model, guide, self)

    def loss(self, model: Program, guide: Program, *args: Any, **kwargs: Any) -> float:
        """The loss as a number."""
        with torch.no_grad():
            return self.differentiable_loss(model, guide, *args, **kwargs).item()

    def loss_and_grads(self, model: Program, guide: Program, *args: Any, **kwargs: Any) -> float:
        """The loss as a number, after backpropagating it. ``SVI.step`` calls this."""
        loss = self.differentiable_loss(model, guide, *args, **kwargs)
        if loss.requires_grad:
            loss.backward()
        return warn_if_nan(loss.detach(), "loss").item()

    def differentiable_loss(
        self, model: Program, guide: Program, *args: Any, **kwargs: Any
    ) -> Tensor:
        """The loss as a scalar tensor."""
        if self.vectorize_particles:
            if self._nesting is None:
                with poutine.block(), torch.no_grad():
                    sites = self._get_trace(model, guide, args, kwargs).values()
                self._nesting = max((_batch_dims(site) for site in sites), default=0)
            plate = pyro.plate("particles", self.num_particles, dim=-self._nesting - 1)
            runs = [self._get_trace(model, guide, args, kwargs, plate)]
        else:
            runs = [self._get_trace(model, guide, args, kwargs)]
            # Every particle must see the same minibatch.
            batch = {name: s["value"] for name, s in runs[0].items() if site_is_subsample(s)}
            with _Replay(batch):
                runs += [
                    self._get_trace(model, guide, args, kwargs)
                    for _ in range(self.num_particles - 1)
                ]
        observed = [name for name, site in runs[0].items() if is_observation(site)]
        if not observed:
            raise ValueError(
                "The model has no observed site to score. Pass the targets, and give them to "
                "pyro.sample(..., obs=...)."
            )
        if any(name not in run for name in observed for run in runs):
            raise ValueError("EnergyScore needs the same observed sites in every run of the model.")
        terms = [self._score([run[name] for run in runs]) for name in observed]
        terms += [
            -_weighted_sum(site["fn"].log_factor, site) / self.num_particles
            for run in runs
            for site in run.values()
            if isinstance(site["fn"], Unit)
        ]
        return sum(terms[1:], terms[0])

    def _get_trace(
        self, model: Program, guide: Program, args: Any, kwargs: Any, plate: Any = None
    ) -> dict[str, Site]:
        """Run the guide, then the model on its values, and return the model's sample sites."""
        with plate or nullcontext():
            drawn = sample_sites(guide, args, kwargs)
            # A plate that takes every example has no choice to pass on.
            values = {
                name: site["value"]
                for name, site in drawn.items()
                if not site_is_subsample(site) or len(site["value"]) < site["fn"].size
            }
            with _Replay(values):
                sites = sample_sites(model, args, kwargs)
        for site in (sites | drawn).values():
            _check_gradient_path(site)
        return sites

    def _score(self, runs: list[Site]) -> Tensor:
        site = runs[0]
        if self.vectorize_particles:
            errors = _errors(site, (self.num_particles, *[1] * (self._nesting or 0)))
        else:
            errors = torch.stack([_errors(run, ()) for run in runs])
        shape = errors.shape[1 : errors.ndim - len(site["fn"].event_shape)]
        flat = errors.reshape(len(errors), shape.numel(), math.prod(site["fn"].event_shape))
        return (energy(flat, self.beta).reshape(shape) * site["scale"]).sum()


class _Replay(poutine.messenger.Messenger):
    """Give known values to the sites that have none."""

    def __init__(self, values: dict[str, Tensor]) -> None:
        super().__init__()
        self.values = values

    def _pyro_sample(self, msg: Site) -> None:
        if msg["name"] in self.values and msg["value"] is None:
            msg["value"], msg["done"] = self.values[msg["name"]], True


def is_observation(site: Site) -> bool:
    """Whether a sample site holds data, as ``pyro.deterministic`` and ``pyro.factor`` do not."""
    return (
        site["is_observed"]
        and not site["infer"].get("_deterministic")
        and not isinstance(site["fn"], Unit)
        and not site_is_subsample(site)
    )


def sample_sites(program: Program, args: Any, kwargs: Any) -> dict[str, Site]:
    """Run a Pyro program and return its sample sites by name."""
    trace = poutine.trace(program).get_trace(*args, **kwargs)
    return {name: site for name, site in trace.nodes.items() if site["type"] == "sample"}


def _batch_dims(site: Site) -> int:
    if site_is_subsample(site):
        return 0
    return max(len(site["fn"].batch_shape), site["value"].ndim - len(site["fn"].event_shape))


def _check_gradient_path(site: Site) -> None:
    fn = site["fn"]
    if site_is_subsample(site) or isinstance(fn, Unit) or getattr(fn, "has_rsample", False):
        return
    if is_observation(site) or fn.log_prob(site["value"]).requires_grad:
        raise ValueError(
            f"Site {site['name']!r} has no rsample, so no gradient can reach its "
            f"{type(fn).__name__}. Use a reparameterised distribution, such as a relaxed one."
        )


def _weighted_sum(values: Tensor, site: Site) -> Tensor:
    if site["mask"] is not None:
        values = values.where(torch.as_tensor(site["mask"], device=values.device), 0)
    return (values * site["scale"]).sum()


def _errors(site: Site, particles: tuple[int, ...]) -> Tensor:
    """One draw of an observed site less its data, masked and weighted."""
    fn, data = site["fn"], site["value"]
    if particles and _batch_dims(site) > len(particles):
        raise ValueError(
            f"Site {site['name']!r} has batch shape {tuple(fn.batch_shape)}, with more dimensions "
            "than its plates. Raise max_plate_nesting, or use vectorize_particles=False."
        )
    shape = _common_shape(site, particles)
    batch_shape = shape[: len(shape) - len(fn.event_shape)]
    errors = (fn if fn.batch_shape == batch_shape else fn.expand(batch_shape)).rsample() - data
    for keep in _masks(site):
        errors, data = errors.where(keep, 0), data.where(keep, 0)
    if pyro.infer.util.is_validation_enabled():
        check_finite(data, f"The data of site {site['name']!r}")
    weights = site["infer"].get("quadrature_weights")
    if weights is None:
        return errors
    root = weights**0.5
    if isinstance(root, float):
        return errors * root
    return errors * torch.as_tensor(root, dtype=errors.real.dtype, device=errors.device)


def _common_shape(site: Site, particles: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of the errors. A site may be repeated to meet its data, but data never are."""
    event, given = site["fn"].event_shape, site["value"].shape
    drawn = site["fn"].batch_shape + event
    with suppress(ValueError):
        shape = np.broadcast_shapes(drawn, given, particles + event)
        repeated = math.prod(shape) > given.numel() * math.prod(particles)
        if not repeated and given[len(given) - len(event) :] == event:
            return shape
    raise ValueError(
        f"Site {site['name']!r} draws values of shape {tuple(drawn[bool(particles) :])}, but its "
        f"data have shape {tuple(given)}. Make the shapes equal."
    )


def _masks(site: Site) -> list[Tensor]:
    """The masks of ``poutine.mask`` and of ``Distribution.mask``, aligned with the points."""
    fn = site["fn"]
    found = [] if site["mask"] is None else [(site["mask"], fn)]
    while fn is not None:
        if isinstance(fn, MaskedDistribution):
            found.append((fn._mask, fn))
        fn = getattr(fn, "base_dist", None)
    device = site["value"].device
    return [
        torch.as_tensor(mask, device=device)[(..., *[None] * len(owner.event_shape))]
        for mask, owner in found
    ]
