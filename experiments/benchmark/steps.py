"""A training step on the ELU operator, beside the same work in plain torch."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from pyro.infer import SVI, EnergyDistance
from pyro.optim import PyroOptim
from torch import Tensor, nn

import pyro_genuq as gq
from models import elu, periodic
from pyro_genuq.methods import Method
from pyro_genuq.solvers import Solver

from ..runs import Wrapper
from . import plain
from .findings import Findings, Options, Table, Target
from .meters import Call, interleaved, measured

BATCH, DRAWS, EXAMPLES = 32, 8, 1024
EPOCHS = 1, 5  # of the shorter and the longer fit
RATE = 1e-4  # so low that the weights stay alike however long the timing runs
METHODS: dict[str, Any] = {
    "genuq": partial(gq.GenUQ, num_particles=DRAWS),
    "random": partial(gq.GenUQ, num_particles=DRAWS, weights="random", widths=(10, 20, 30, 40)),
    "deterministic": gq.Deterministic,
}


def run(options: Options) -> Findings:
    """Single steps through each interface, then the steps of ``fit``."""
    u = periodic.inputs(EXAMPLES)
    u, v = u.to(options.device), elu.operator(u).to(options.device)
    calls = single_steps(u[:BATCH], v[:BATCH])
    for call in calls.values():  # the first step makes the optimiser's state
        call()
    rows = measured(calls, options.device, 10 * options.repeats)
    yield Table(f"A step with Adam: batch {BATCH}, {DRAWS} draws, MORPhysics", rows)
    yield "EnergyDistance takes one norm over the whole batch, which is another objective."

    def ratio(first: str, second: str, relation: Any, bound: float) -> Target:
        return Target(
            f"{first} / {second}", rows[first]["ms"] / rows[second]["ms"], relation, bound
        )

    for way in ("loss", "SVI.step"):
        yield ratio("literal torch", f"genuq {way}", ">=", 5)
        yield ratio("literal torch", f"random {way}", ">=", 1.3)
        yield ratio(f"genuq {way}", f"deterministic {way}", "<=", 1.6)
    yield ratio("genuq loss", "deterministic torch", "<=", 1.6)
    rows = {name: {"ms": ms} for name, ms in fit_steps(u, v, 2 * options.repeats + 1).items()}
    yield Table("A step of fit, with its own optimiser and weight averaging", rows)
    yield ratio("genuq fit", "twin torch", "<=", 1.15)


def single_steps(u: Tensor, v: Tensor) -> dict[str, Call]:
    """One step on a batch, by each method through each interface, and by their rivals."""
    calls = {}
    for name, wrap in METHODS.items():
        method = built(wrap, u, v)
        loss = method.loss(method.model, method.guide)
        calls[f"{name} loss"] = _adam_step(loss, partial(loss, u, v))
        calls[f"{name} SVI.step"] = svi_step(built(wrap, u, v), u, v)
    method = built(METHODS["genuq"], u, v)
    rival = EnergyDistance(method.loss.beta, num_particles=DRAWS, max_plate_nesting=2)
    calls["genuq EnergyDistance SVI.step"] = svi_step(method, u, v, loss=rival)
    x, y = plain.normalized(method, u, v)
    twin, literal = plain.Twin(method), plain.Literal(built(METHODS["random"], u, v))
    net = copy.deepcopy(method.net)
    return calls | {
        "literal torch": _adam_step(literal, partial(literal, x, y)),
        "twin torch": _adam_step(twin, partial(twin, x, y)),
        "deterministic torch": _adam_step(net, lambda: nn.functional.mse_loss(net(x), y)),
    }


def fit_steps(u: Tensor, v: Tensor, rounds: int) -> dict[str, float]:
    """Milliseconds for a step: a longer fit less a shorter one, so that setting up cancels."""
    method = built(METHODS["genuq"], u, v)
    x, y = plain.normalized(method, u, v)
    fits: dict[str, Callable[[int], Any]] = {
        "genuq fit": lambda epochs: gq.fit(
            copy.deepcopy(method),
            u,
            v,
            validation=0,
            epochs=epochs,
            batch_size=BATCH,
            progress=False,
        ),
        "twin torch": lambda epochs: plain.fit(plain.Twin(method), x, y, epochs, BATCH),
    }
    for fit in fits.values():
        fit(1)
    calls = {f"{name} {n}": partial(fit, n) for n in EPOCHS for name, fit in fits.items()}
    times, (short, long) = interleaved(calls, rounds), EPOCHS
    steps = (long - short) * (len(u) // BATCH)
    return {name: (times[f"{name} {long}"] - times[f"{name} {short}"]) / steps for name in fits}


def built(wrap: Wrapper, u: Tensor, v: Tensor) -> Any:
    """A method on the paper's network, normalised, with all its parameters made."""
    method = wrap(gq.nets.MORPhysics()).to(u.device)
    method.normalize(u, v)
    method.prepared(u)
    return method


def svi_step(method: Method | Solver, *data: Tensor, loss: Any = None) -> Call:
    """``SVI.step`` under Adam, with the method's own loss unless another is given."""
    optimizer = PyroOptim(torch.optim.Adam, {"lr": RATE})
    return partial(SVI(method.model, method.guide, optimizer, loss or method.loss).step, *data)


def _adam_step(module: nn.Module, loss: Callable[[], Tensor]) -> Call:
    optimizer = torch.optim.Adam(module.parameters(), RATE, fused=True)

    def step() -> None:
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step
