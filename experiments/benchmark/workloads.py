"""Every interface of every method, solver and score, as a call at a given size."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from pyro.infer import Predictive
from torch import Tensor

import pyro_genuq as gq
from models import burgers

from ..pdes import SOLVERS
from ..runs import METHODS, Wrapper
from .meters import Call
from .steps import BATCH, built, svi_step

AXES = ("examples", "points", "draws")


@dataclass(frozen=True)
class Size:
    """A request. ``fit`` takes 4 times its examples, and a solver 10 times its points."""

    examples: int = 32
    points: int = 128
    draws: int = 64
    particles: int = 1  # a factor on a method's own number of draws in a step

    def __str__(self) -> str:
        return f"{self.draws} draws × {self.examples} examples × {self.points} points"


@dataclass(frozen=True)
class Workload:
    """One interface of one subject."""

    subject: str
    interface: str
    call: Callable[[Size], Call]
    axes: tuple[str, ...] = AXES  # those that its work depends on
    pairwise: bool = False  # whether it compares every draw with every other


def everything(device: torch.device) -> Iterator[Workload]:
    """The workloads of the methods, the solvers and the scores."""
    for name, wrap in METHODS.items():
        yield from of_method(name, wrap, device)
    for name, build in SOLVERS.items():
        yield from of_solver(name, build, device)
    yield from of_scores(device)


def of_method(name: str, wrap: Wrapper, device: torch.device) -> Iterator[Workload]:
    """On the paper's network."""

    def request(size: Size) -> tuple[Any, Tensor, Tensor]:
        u, v = fields(size.examples, size.points, device)
        return built(wrap, u, v), u, v

    def fit(size: Size) -> Call:
        u, v = fields(4 * size.examples, size.points, device)
        options: Any = {"epochs": 1, "batch_size": BATCH, "progress": False}
        return lambda: gq.fit(wrap(gq.nets.MORPhysics()).to(device), u, v, **options)

    def step(size: Size) -> Call:
        method, u, v = request(size)
        if scored:
            method.loss.num_particles *= size.particles
        return svi_step(method, u, v)

    scored = isinstance(wrap(gq.nets.MORPhysics()).loss, gq.EnergyScore)
    yield Workload(name, "fit", fit, AXES[:2])
    yield Workload(name, "SVI.step", step, AXES if scored else AXES[:2], pairwise=scored)
    yield from _drawing(name, request, AXES)


def of_solver(name: str, build: Any, device: torch.device) -> Iterator[Workload]:
    """On Burgers' equation. For ``fit``, the points are the collocation points."""

    @cache
    def solver() -> Any:
        made = build(burgers.problem()).to(device)
        if isinstance(made, gq.QEP):  # solving sets its size; a network costs the same untrained
            gq.fit(made, seed=0, progress=False)
        return made

    def request(size: Size) -> tuple[Any, Tensor, Tensor]:
        x = solver().problem.domain.interior(10 * size.points).to(device)
        return solver(), x, x[:, 0]

    def fit(size: Size) -> Call:
        fixed, epochs = ({"inducing_points": 200}, None) if build is gq.QEP else ({}, 10)
        make = partial(build, burgers.problem(), collocation_points=10 * size.points, **fixed)
        return lambda: gq.fit(make().to(device), epochs=epochs, seed=0, progress=False)

    yield Workload(name, "fit", fit, ("points",))
    yield Workload(name, "SVI.step", lambda size: svi_step(copy.deepcopy(solver())), ())
    yield from _drawing(name, request, AXES[1:])


def of_scores(device: torch.device) -> Iterator[Workload]:
    """The public scores, without gradients."""

    def call(name: str, size: Size) -> Call:
        draws, truth = torch.randn(2, size.draws, size.examples, size.points, device=device)
        return partial(getattr(gq.scores, name), draws, truth if "distance" in name else truth[0])

    for name in ("energy_score", "crps", "variogram_score", "energy_distance"):
        yield Workload("scores", name, partial(call, name), pairwise="energy" in name)


def fields(count: int, points: int, device: torch.device | str = "cpu") -> tuple[Tensor, Tensor]:
    """Smooth inputs and noisy outputs on a periodic grid of any size."""
    spectrum = torch.randn(count, 6, dtype=torch.complex64, device=device)
    u = torch.fft.irfft(spectrum, points, norm="forward") / 3
    return u, torch.tanh(u + torch.rand(count, 1, device=device)) + 0.05 * torch.randn_like(u)


def _drawing(
    name: str, request: Callable[[Size], tuple[Any, Tensor, Tensor]], axes: tuple[str, ...]
) -> Iterator[Workload]:
    """The interfaces that methods and solvers share."""
    interfaces: dict[str, Callable[[Any, Tensor, Tensor, int], Any]] = {
        "sample": lambda it, x, y, n: it.sample(x, n),
        "predict": lambda it, x, y, n: it.predict(x, n),
        "Predictive": lambda it, x, y, n: Predictive(
            it.model, guide=it.guide, num_samples=n, parallel=True
        )(x),
        "compare": lambda it, x, y, n: gq.compare({name: it}, x, y, num_samples=n),
        "to_arviz": lambda it, x, y, n: gq.to_arviz(it, x, y, num_samples=n),
    }

    def call(interface: str, size: Size) -> Call:
        return partial(interfaces[interface], *request(size), size.draws)

    for interface in interfaces:
        yield Workload(name, interface, partial(call, interface), axes, interface == "compare")
