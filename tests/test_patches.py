"""Hard forward problems, which Q-EP solves on patches, and very many collocation points."""

import copy
import itertools
from functools import partial

import meshio
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pyro.infer import SVI, Predictive
from pyro.optim import Adam
from scipy.integrate import solve_ivp
from test_qep import LINE, SQUARE, ZERO, columns, judged, rms, solved
from torch import exp, pi, sin, tanh

import pyro_genuq as gq
from models import (
    allen_cahn,
    burgers,
    charge,
    eikonal,
    elliptic,
    fronts,
    holes,
    kdv,
    kovasznay,
    wave,
)
from pyro_genuq.pde import Box, Condition, Observations, Periodic, Problem
from pyro_genuq.pde.survey import narrow_spots
from pyro_genuq.pde.units import estimate_units
from pyro_genuq.qep import streaming
from pyro_genuq.qep.patches import budget
from pyro_genuq.qep.patches.partition import Partition
from pyro_genuq.qep.patches.system import PatchSystem

NU, CPU = 0.01 / pi, torch.device("cpu")
SHOCK = partial(burgers.truth, nu=NU)


def front(x):
    return -tanh((x - 0.3) / 2e-3)


def steady_front():
    return Problem(
        Box(x=(-1, 1)),
        lambda s: s.u * s.u_x - 1e-3 * s.u_xx + s.u - front(s.x),
        [Condition(lambda s: s.u - front(s.x))],
    )


def ragged(problem, degree, seed):
    """Patches that were halved at random."""
    torch.manual_seed(seed)
    partition = Partition.whole(problem, degree, CPU)
    for _ in range(3):
        if (along := torch.rand(partition.lower.shape) < 0.5).any():
            partition = partition.halved(along)
    return partition


def laplace(axes, exact):
    return Problem(
        Box(**dict.fromkeys(axes, (-1, 2))),
        lambda s: sum(getattr(s, f"u_{axis}{axis}") for axis in axes),
        [Condition(lambda s: s.u - exact(*(getattr(s, axis) for axis in axes)))],
    )


@pytest.mark.parametrize("axes", ["x", "xy", "xyz"])
@settings(max_examples=5)
@given(st.integers(0, 1000))
def test_any_patches_find_a_harmonic_polynomial(axes, seed):
    def exact(x, y=None, z=1.0):
        return 1 + x if y is None else x * y * z + x**3 - 3 * x * y**2

    problem = laplace(axes, exact)
    partition = ragged(problem, 3, seed)
    assert partition.widths.prod(1).sum().item() == pytest.approx(1)
    system = PatchSystem(partition, torch.ones(1).double()).solve(3)
    points = problem.domain.interior(50)
    found = system.partition.values(problem.domain.to_unit(points))[:, 0]
    torch.testing.assert_close(found, exact(*points.T), atol=1e-7, rtol=0)


@given(st.booleans(), st.integers(0, 1000))
def test_the_tree_of_factorisations_agrees_with_dense_least_squares(periodic, seed):
    conditions = [Condition(lambda s: s.u), *[Periodic("x")] * periodic]
    problem = Problem(Box(x=(0, 1), y=(0, 1)), lambda s: s.u_xx + s.u_yy, conditions)
    system = PatchSystem(partition := ragged(problem, 3, seed), torch.ones(1).double())
    joins, size = system.joins, partition.weights[0].numel()
    links = [joins.links[joins.owners == patch] for patch in range(len(partition))]
    blocks = [torch.randn(len(own) + 2 * size, size + 2).double().split(size, 1) for own in links]
    ties = [
        torch.cat([own, own.new_full((2 * size,), -1)])[:, None] == joins.links.unique()
        for own in links
    ]
    dense = torch.cat([torch.block_diag(*(b[0] for b in blocks)), -torch.cat(ties).double()], 1)
    expected = torch.linalg.lstsq(dense, torch.cat([b[1] for b in blocks])).solution
    found = system.elimination.solve(blocks).flatten(0, 2)
    torch.testing.assert_close(found, expected[: partition.size])


@pytest.fixture(scope="module")
def shock():
    solver = gq.QEP(burgers.problem(NU), tolerance=1e-4)
    history = gq.fit(solver, seed=0)
    assert solver.patchwork and history.tolerance_met and history.resolved
    return solver


def test_a_shock_and_its_slope_are_accurate_and_covered(shock):
    error, coverage, spread = judged(shock, SHOCK)
    assert error < 1e-4 and coverage > 0.9 and spread < 10
    step = torch.tensor([1e-6, 0]).double()
    error, coverage, _ = judged(shock, lambda p: (SHOCK(p + step) - SHOCK(p - step)) / 2e-6, "u_x")
    assert error < 1e-3 and coverage > 0.9


def test_draws_and_predictive_have_the_law_of_predict(shock):
    points = shock.problem.domain.interior(30)
    prediction = shock.predict(points)
    predictive = Predictive(shock.model, guide=shock.guide, num_samples=8000, parallel=True)
    for draws in (shock.sample(points, 8000), predictive(points)["y"].reshape(8000, 30)):
        torch.testing.assert_close(draws.std(0), prediction.std, rtol=0.06, atol=0)
        assert ((draws.mean(0) - prediction.mean) / prediction.std).abs().max() < 0.06


def test_patches_are_saved_exported_and_survive_svi(shock, tmp_path):
    points = shock.problem.domain.interior(100)
    gq.save(shock, tmp_path / "shock.safetensors")
    for other in (gq.load(tmp_path / "shock.safetensors", problem=shock.problem), shock):
        other = copy.deepcopy(other)
        assert torch.equal(other.sample(points, 3, seed=1), shock.sample(points, 3, seed=1))
    svi = SVI(other.model, other.guide, Adam({"lr": 1e-3}), other.loss)
    for _ in range(5):
        svi.step()
    assert judged(other, SHOCK)[0] < 1e-4
    gq.to_vtk(shock, tmp_path / "shock.vtu", resolution=11)
    read = meshio.read(tmp_path / "shock.vtu")
    assert (
        rms(torch.tensor(read.point_data["u_mean"]) - SHOCK(torch.tensor(read.points[:, :2])))
        < 1e-4
    )


HARD = {  # a problem, its solution and a tolerance
    "a front off the centre": (steady_front, columns(front), 1e-7),
    "two moving fronts": (partial(fronts.problem, 0.01), partial(fronts.truth, nu=0.01), 1e-3),
    "thin layers": (partial(eikonal.problem, 0.02), partial(eikonal.truth, epsilon=0.02), 1e-4),
    "a wave": (wave.problem, wave.truth, 1e-3),
    "holes": (holes.problem, partial(holes.truth, refinements=1), 3e-4),
    "a flow": (kovasznay.problem, kovasznay.truth, 1e-6),
}


@pytest.mark.parametrize("name", HARD)
def test_hard_problems_meet_a_tolerance(name):
    build, truth, tolerance = HARD[name]
    error, coverage, spread = judged(solved(build(), tolerance=tolerance), truth)
    assert error < 2 * tolerance and coverage > 0.9 and spread < 15


@pytest.mark.parametrize("limit", [{"budget": 2500}, {"budget": 300}, {"time_limit": 1e-3}])
def test_error_bars_widen_when_the_budget_runs_out(limit):
    solver = gq.QEP(burgers.problem(NU), tolerance=1e-6, **limit)
    with pytest.warns(gq.UnresolvedWarning, match="Raise|converge|raise"):
        history = gq.fit(solver, seed=0)
    error, coverage, _ = judged(solver, SHOCK)
    assert history.tolerance_met is False and history.error > error / 3 and coverage > 0.85
    assert not solver.patchwork or len(solver.patchwork.lower) <= limit.get("budget", 1e5) / 98


def test_refinement_stops_at_the_limits_on_memory_and_time(monkeypatch):
    def patches(**settings):
        with pytest.warns(gq.UnresolvedWarning):
            return len(solved(layers, tolerance=1e-9, **settings).patchwork.lower)

    layers = eikonal.problem(0.05)
    with monkeypatch.context() as patched:
        patched.setattr(budget, "MOST_ENTRIES", 3e6)
        assert patches() < 50
    ticks = itertools.count(0, 100)
    monkeypatch.setattr(budget.Budget, "elapsed", lambda self: next(ticks) / 3000)
    assert patches() < 100


def bump(distance, width):
    return exp(-((distance / width) ** 2)) / (width * pi**0.5)


@given(st.floats(0.01, 0.99), st.floats(1e-4, 2e-3), st.booleans())
def test_the_scan_finds_a_narrow_source_wherever_it_is(place, width, sharp):
    def source(x):
        return ((x - place).abs() < width).double() if sharp else bump(x - place, width)

    problem = Problem(LINE, lambda s: s.u_xx + sin(9 * s.x) + source(s.x), [ZERO])
    (spots,) = narrow_spots(problem, estimate_units(problem, CPU), CPU)
    assert (spots.points - place).abs().min() < width


def dose():
    start = Condition(lambda s: s.u, "x_min")
    return Problem(LINE, lambda s: s.u_x - bump(s.x - 0.37, 1e-4), [start])


def test_narrow_sources_are_resolved_or_reported():
    truth = columns(lambda x: (1 + torch.erf((x - 0.37) / 1e-4)) / 2)
    error, coverage, _ = judged(solved(dose()), truth)
    assert error < 1e-6 and coverage > 0.9
    with pytest.warns(gq.UnresolvedWarning, match=r"narrow feature near x=0\.3[67]|unresolved"):
        solved(dose(), kernel="rbf")


def test_a_narrow_heater_on_a_wall_is_found():
    def truth(x, y):
        k = pi * torch.arange(1, 2000).double()
        decay = (exp(k * (y[:, None] - 1)) - exp(-k * (y[:, None] + 1))) / (1 + exp(-2 * k))
        return (
            2 * sin(0.37 * k) * exp(-((0.0015 * k) ** 2)) / k * sin(x[:, None] * k) * decay
        ).sum(1)

    conditions = [
        Condition(lambda s: s.u, ["x_min", "x_max", "y_min"]),
        Condition(lambda s: s.u_n - bump(s.x - 0.37, 0.003), "y_max"),
    ]
    solver = solved(Problem(SQUARE, lambda s: s.u_xx + s.u_yy, conditions), tolerance=1e-4)
    error, coverage, _ = judged(solver, columns(truth))
    assert error < 2e-4 and coverage > 0.9


ODES = {  # slopes, a start and a span
    "growth": (lambda a: (a,), [1], 30),
    "growth from a trace": (lambda a: (a * (1 - a),), [1e-12], 50),
    "orbits": (lambda a, b: (1.5 * a - a * b, a * b - 3 * b), [10, 5], 60),
    "stiff": (
        lambda a, b, c: (1e4 * b * c - 0.04 * a, 0.04 * a - 1e4 * b * c - 3e7 * b * b, 3e7 * b * b),
        [1, 0, 0],
        40,
    ),
}


@pytest.mark.parametrize("name", ODES)
def test_long_stiff_and_growing_odes_agree_with_scipy(name):
    slopes, start, span = ODES[name]
    fields = tuple("abc"[: len(start)])

    def equation(s):
        own = slopes(*(getattr(s, field) for field in fields))
        return [getattr(s, f"{field}_t") - slope for field, slope in zip(fields, own, strict=True)]

    first = Condition(
        lambda s: [getattr(s, f) - v for f, v in zip(fields, start, strict=True)], "t_min"
    )
    solver = solved(Problem(Box(t=(0, span)), equation, [first], fields=fields))
    times = torch.linspace(0, span, 300).double()
    truths = solve_ivp(
        lambda _, y: slopes(*y), (0, span), start, "LSODA", times, rtol=1e-13, atol=1e-25
    ).y
    for field, truth in zip(fields, torch.tensor(truths), strict=True):
        found = solver.predict(times, field=field)
        assert rms(found.mean - truth) < 1e-6 * rms(truth)
        assert (
            (found.mean - truth).abs() < 2 * found.std + 1e-9 * truth.abs()
        ).double().mean() > 0.9


@pytest.mark.parametrize(
    "problem",
    [
        Problem(LINE, lambda s: s.u_xx + pi**2 * s.u - 1, [ZERO]),
        Problem(
            LINE,
            lambda s: s.u_xx + 1,
            [ZERO],
            observations=Observations("u", [0.4], [0.2], noise=0),
        ),
        Problem(LINE, lambda s: s.u_x - 1e-3 * s.u_xx - 1, [Condition(lambda s: s.u, "x_max")]),
    ],
    ids=["resonant", "a value too many", "a condition too few"],
)
def test_an_ill_posed_problem_warns(problem):
    with pytest.warns(gq.UnresolvedWarning):
        assert gq.fit(gq.QEP(problem), seed=0).error > 0.1


def test_small_patches_do_not_hide_an_equation_that_is_nowhere_met():
    solver = gq.QEP(elliptic.problem(outliers=0.05), budget=10_000)
    with pytest.warns(gq.UnresolvedWarning):
        gq.fit(solver, seed=0)
    assert judged(solver, elliptic.truth)[1] > 0.9


@pytest.mark.parametrize("model", [charge, fronts, kdv, kovasznay, wave])
def test_each_exact_truth_solves_its_equation(model):
    problem = model.problem()
    points, names = problem.domain.interior(200).requires_grad_(), problem.domain.axes

    class State:
        def __getattr__(self, name):
            if name in names:
                return points[:, names.index(name)]
            field, _, axes = name.partition("_")
            value = model.truth(points, *[field] * (model is kovasznay))
            for axis in axes:
                (slopes,) = torch.autograd.grad(value.sum(), points, create_graph=True)
                value = slopes[:, names.index(axis)]
            return value

    rows = problem.equation.function(State())
    assert torch.stack(rows if isinstance(rows, tuple) else [rows]).abs().max() < 1e-7


def test_the_spectral_truth_has_converged_and_follows_the_local_reaction():
    points = torch.cartesian_prod(
        *(torch.linspace(*span, 5).double() for span in ((-0.9, 0.9), (0, 1)))
    )
    assert (
        allen_cahn.truth(points, 2048) - allen_cahn.truth(points, 4096, 5e-4)
    ).abs().max() < 1e-6
    start = 0.81 * torch.cos(torch.tensor(0.9 * pi))  # diffusion is slight away from the fronts
    reacted = start / (start**2 + (1 - start**2) * exp(-10 * points[:5, 1])).sqrt()
    torch.testing.assert_close(allen_cahn.truth(points[:5], 2048), reacted, atol=1e-3, rtol=0)


def bratu():
    return Problem(Box(x=(0, 1)), lambda s: s.u_xx + 2 * s.u.exp(), [Condition(lambda s: s.u)])


def test_every_one_of_many_collocation_points_counts(monkeypatch):
    def forcing(x):  # noise, which only many points average away
        return pi**2 * sin(pi * x) + sin(1e7 * x * x)

    monkeypatch.setattr(streaming, "_ENTRIES", 2**16)
    problem = Problem(Box(x=(0, 1)), lambda s: s.u_xx + forcing(s.x), [Condition(lambda s: s.u)])
    errors = []
    for count in (2000, 200_000):
        solver = gq.QEP(problem, inducing_points=20, collocation_points=count, noise=(0.7, 1e-6))
        gq.fit(solver, seed=0)
        error, coverage, _ = judged(solver, columns(lambda x: sin(pi * x)))
        assert coverage > 0.85
        errors.append(error)
    assert errors[1] < errors[0] / 3


def test_blocks_change_neither_a_nonlinear_fit_nor_a_gradient(monkeypatch):
    found = []
    for entries in (2**22, 2**14):
        monkeypatch.setattr(streaming, "_ENTRIES", entries)
        solver = gq.QEP(bratu(), inducing_points=20, collocation_points=5000)
        torch.manual_seed(0)
        loss = solver.loss.differentiable_loss(solver.model, solver.guide)
        found.append(torch.autograd.grad(loss, solver.shift))
        gq.fit(solver, seed=0)
        assert solver.predict([0.5]).mean.item() == pytest.approx(0.328952421, rel=1e-6)
    torch.testing.assert_close(*found)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", HARD)
def test_a_gpu_refines_patches_and_its_file_opens_on_the_cpu(name, tmp_path):
    build, truth, tolerance = HARD[name]
    solver = gq.QEP(build(), tolerance=tolerance).cuda()
    gq.fit(solver, seed=0)
    assert solver.sample(solver.problem.domain.interior(5), 2).is_cuda
    gq.save(solver, tmp_path / "solver.safetensors")
    for each in (solver, gq.load(tmp_path / "solver.safetensors", problem=solver.problem)):
        error, coverage, _ = judged(each, truth)
        assert error < 2 * tolerance and coverage > 0.9


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_takes_many_collocation_points():
    solver = gq.QEP(bratu(), inducing_points=20, collocation_points=500_000).cuda()
    gq.fit(solver, seed=0)
    assert solver.predict([0.5]).mean.item() == pytest.approx(0.328952421, rel=1e-6)
