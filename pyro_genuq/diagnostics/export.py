"""Handing a method's draws to ArviZ."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from pyro.infer import MCMC
from torch import Tensor

from ..arrays import Array, as_examples, as_pairs, as_tensor, check_whole
from ..memory import check_room
from ..methods import LikelihoodMethod, MeanField, Predictor
from ..methods.likelihood import log_score_of
from ..seeding import seeded
from ..solvers import Solver

_SAMPLE_DIMS = ("chain", "draw")


def to_arviz(
    method: Predictor | Solver,
    x: Array,
    y: Array | None = None,
    *,
    num_samples: int = 1000,
    posterior: MCMC | Mapping[str, Array] | None = None,
    dims: Mapping[str, Sequence[str]] | None = None,
    coords: Mapping[str, Any] | None = None,
    field: str | None = None,
    seed: int | None = None,
) -> Any:
    """Draw from a method, and return the ``xarray.DataTree`` that ArviZ takes.

    - ``posterior`` holds the weights by parameter name. Its attribute ``bayesian`` is ``"no"``
      for all but :class:`MeanField`, :class:`QEP` and :class:`BayesianPINN`, and
      ``description`` says what the draws are.
    - ``posterior_predictive`` and ``observed_data`` hold ``y``, and ``constant_data`` holds ``x``.
    - ``log_likelihood`` exists only for methods with a likelihood, with a value per example.
      ``az.loo`` is meaningful for a Bayesian posterior on its training data. On other data, use
      the group's attribute ``log_score``, the mean negative log predictive density.

    For a PDE solver, ``x`` holds points and ``y`` a reference solution. ``posterior`` then holds
    the model's latent sites, the problem's parameters among them.

    Draws that are not from MCMC are independent and form one chain. ESS and R-hat say nothing about
    them, so summarise them with ``az.summary(data, kind="stats")``.

    Args:
        method: A trained method.
        x: Inputs, examples first.
        y: Their targets, if known.
        num_samples: The number of draws.
        posterior: For a :class:`MeanField`, a finished ``MCMC`` run on its model, or that run's
            ``get_samples(group_by_chain=True)``. It takes the place of the guide.
        dims: Names for the axes of one example, as in ``{"y": ["hour"]}``. The examples' own axis
            is ``"example"``.
        coords: Labels for named axes, as in ``{"hour": range(24)}``.
        field: For a solver, the field or derivative to draw. By default the first field.
        seed: Fixes the draws.

    Example:
        >>> import torch, pyro_genuq as gq
        >>> method, x, y = gq.GenUQ(gq.nets.MLP(3, 2)), torch.randn(5, 3), torch.randn(5, 2)
        >>> to_arviz(method, x, y, dims={"y": ["gauge"]}).posterior_predictive["y"].dims
        ('chain', 'draw', 'example', 'gauge')
    """
    import xarray  # slow to import

    if not isinstance(method, Predictor | Solver):
        raise TypeError(
            f"to_arviz takes a method such as GenUQ(net), not a {type(method).__name__}."
        )
    x, y = (as_examples(x, "x", missing=True), None) if y is None else as_pairs(x, y)
    check_whole(num_samples, "num_samples")
    if posterior is None:
        _check_room(method, x, num_samples, field)
    with seeded(seed, method.device):
        chains, weights, draws, log_likelihood = _draw(method, x, y, num_samples, posterior, field)
    axes = _axes({"x": x.ndim - 1, "y": draws.ndim - 2}, dims or {})

    def sampled(values: Tensor, names: Sequence[str]) -> Any:
        return (*_SAMPLE_DIMS, *names), _host(values).reshape(chains, -1, *values.shape[1:])

    groups = {
        "posterior": {
            name: sampled(values, [f"{name}_dim_{axis}" for axis in range(values.ndim - 1)])
            for name, values in weights.items()
        },
        "posterior_predictive": {"y": sampled(draws, axes["y"])},
        "constant_data": {"x": (axes["x"], _host(x).copy())},
    }
    attrs: dict[str, dict[str, Any]] = {
        "posterior": {
            "bayesian": "yes" if method.weight_law == "Bayesian posterior" else "no",
            "description": method.weight_law,
            "method": type(method).__name__,
        }
    }
    if y is not None:
        groups["observed_data"] = {"y": (axes["y"], _host(y).copy())}
    if log_likelihood is not None:
        groups["log_likelihood"] = {"y": sampled(log_likelihood, ["example"])}
        attrs["log_likelihood"] = {"log_score": log_score_of(log_likelihood).mean().item()}
    datasets = {
        name: xarray.Dataset(group, attrs=attrs.get(name)) for name, group in groups.items()
    }
    return xarray.DataTree.from_dict(_labelled(datasets, coords or {}))


def _check_room(method: Predictor | Solver, x: Tensor, count: int, field: str | None) -> None:
    """Refuse draws and weights that cannot fit together, here or on the host."""
    with seeded(0, method.device):
        _, weights, draws, _ = _draw(method, x[:1], None, 2, None, field)
    # A weight that is the same in every draw is stored once.
    each = len(x) * draws[0].nbytes + sum(w[0].nbytes for w in weights.values() if w.stride(0))
    for device in {method.device, torch.device("cpu")}:
        check_room(int(count) * each, device, f"{count:,} draws with their weights")


def _draw(
    method: Predictor | Solver,
    x: Tensor,
    y: Tensor | None,
    count: int,
    posterior: Any,
    field: str | None,
) -> tuple[int, dict[str, Tensor], Tensor, Tensor | None]:
    """The number of chains, then the weights, outputs and log-likelihoods, draws first."""
    chains, sites = 1, {}
    if isinstance(method, MeanField):
        sites = method.sample_posterior(x, count if posterior is None else 1)
        if posterior is not None:
            chains, sites = _chains(posterior, sites["weights"])
        weights, draws = method.name_weights(sites["weights"]), method.sample_given(x, sites)
    elif posterior is not None:
        raise TypeError(f"posterior= needs a MeanField, not a {type(method).__name__}.")
    elif isinstance(method, Solver):
        read, points = method.request(x, field)
        if y is not None:
            method.checked_values(y, points)
        weights = method.sample_latents(count)
        with method.sampling(None):
            return 1, weights, method.at(weights, read, points), None
    else:
        draws = method.sample(x, count)
        weights = method.sample_weights(count)
    if y is not None:
        method.check_target(draws.shape[1:], y)
    if y is None or not isinstance(method, LikelihoodMethod):
        return chains, weights, draws, None
    return chains, weights, draws, method.log_likelihood(x, y, sites).expand(len(draws), -1)


def _chains(posterior: MCMC | Mapping[str, Array], like: Tensor) -> tuple[int, dict[str, Tensor]]:
    samples = (
        posterior.get_samples(group_by_chain=True) if isinstance(posterior, MCMC) else posterior
    )
    weights = as_tensor(samples.get("weights", ()), "posterior['weights']")
    if weights.ndim != 3 or weights.shape[2] != like.shape[1]:
        raise ValueError(
            f"posterior['weights'] must be (chains, draws, {like.shape[1]}), not "
            f"{tuple(weights.shape)}. Give the MCMC object that ran on this method's model."
        )
    return len(weights), {"weights": weights.flatten(0, 1).to(like)}


def _axes(ranks: dict[str, int], dims: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
    reserved = {*ranks, *_SAMPLE_DIMS, "example"}
    for name, given in dims.items():
        if isinstance(given, str) or len(given) != ranks.get(name) or reserved & set(given):
            raise ValueError(
                f"dims[{name!r}] is {given!r}. List {ranks['x']} name(s) for 'x' and {ranks['y']} "
                f"for 'y', other than {sorted(reserved)}, which are taken."
            )
    return {
        name: ["example", *dims.get(name, (f"{name}_dim_{axis}" for axis in range(rank)))]
        for name, rank in ranks.items()
    }


def _labelled(datasets: dict[str, Any], coords: Mapping[str, Any]) -> dict[str, Any]:
    """Give every axis its labels, or else its indices."""
    if unknown := set(coords) - {axis for data in datasets.values() for axis in data.sizes}:
        raise ValueError(
            f"coords has {sorted(unknown)}, which no axis is called. Name them in dims."
        )
    labels = {axis: _host(v) if isinstance(v, Tensor) else v for axis, v in coords.items()}
    return {
        name: data.assign_coords({a: labels.get(a, np.arange(n)) for a, n in data.sizes.items()})
        for name, data in datasets.items()
    }


def _host(values: Tensor) -> Any:
    """A NumPy array. A value that is repeated for every draw is stored once."""
    if values.ndim and len(values) > 1 and values.stride(0) == 0:
        return np.broadcast_to(values[0].numpy(force=True).copy(), values.shape)
    return values.numpy(force=True)
