"""The Q-EP solver against closed forms."""

import math

import pytest
import torch
from pyro.infer import SVI
from pyro.optim import Adam
from torch import cos, exp, pi, sin

import pyro_genuq as gq
from experiments import agreement
from models import burgers, darcy, eikonal, elliptic, surfaces
from pyro_genuq.pde import Box, Condition, Observations, Periodic, Problem

SQUARE, LINE, ZERO = Box(x=(0, 1), y=(0, 1)), Box(x=(0, 1)), Condition(lambda s: s.u)


def rms(values):
    return values.square().mean().sqrt().item()


def judged(solver, truth, field=None):
    """The relative error, the coverage and the spread over the error."""
    points = solver.problem.domain.interior(1000)
    prediction, true = solver.predict(points.to(solver.device), field=field), truth(points)
    lower, upper = (end.cpu() for end in prediction.interval(0.95))
    error, covered = rms(prediction.mean.cpu() - true), (lower <= true) & (true <= upper)
    return error / rms(true), covered.double().mean().item(), rms(prediction.std) / error


def solved(problem, **options):
    solver = gq.QEP(problem, **options)
    gq.fit(solver, seed=0)
    return solver


def columns(function):
    return lambda points: function(*points.T)


FORWARD = {  # a problem, its solution and the error to reach
    "eikonal": (eikonal.problem, eikonal.truth, 2e-4),
    "burgers": (burgers.problem, burgers.truth, 1e-6),
    "elliptic": (elliptic.problem, elliptic.truth, 1e-6),
    "robin": (
        lambda: Problem(
            SQUARE,
            lambda s: s.u_xx + s.u_yy + 25 * s.u,
            [
                Condition(
                    lambda s: (
                        s.u_n
                        + s.u
                        - (3 * s.n_x + 4 * s.n_y) * cos(3 * s.x + 4 * s.y)
                        - sin(3 * s.x + 4 * s.y)
                    )
                )
            ],
        ),
        columns(lambda x, y: sin(3 * x + 4 * y)),
        1e-6,
    ),
    "neumann with an offset": (
        lambda: Problem(
            Box(x=(0, 1), t=(0, 2)),
            lambda s: s.u_t - 0.1 * s.u_xx,
            [
                Condition(lambda s: s.u - 300 - cos(2 * pi * s.x), on="t_min"),
                Condition(lambda s: s.u_n, on=["x_min", "x_max"]),
            ],
        ),
        columns(lambda x, t: 300 + cos(2 * pi * x) * exp(-0.4 * pi**2 * t)),
        1e-6,
    ),
    "periodic": (
        lambda: Problem(
            Box(x=(0, 2 * pi), t=(0, 1)),
            lambda s: s.u_t + 2 * s.u_x - 0.3 * s.u_xx,
            [Condition(lambda s: s.u - sin(s.x), on="t_min"), Periodic("x")],
        ),
        columns(lambda x, t: sin(x - 2 * t) * exp(-0.3 * t)),
        1e-6,
    ),
    "system of unlike sizes": (
        lambda: Problem(
            Box(t=(0, 9)),
            lambda s: (s.u_t - 1e-8 * s.v, s.v_t + 1e8 * s.u),
            [Condition(lambda s: (s.u - 1, s.v), on="t_min")],
            fields=("u", "v"),
        ),
        columns(cos),
        1e-6,
    ),
    "fourth order": (
        lambda: Problem(
            SQUARE,
            lambda s: (
                s.u_xxxx + 2 * s.u_xxyy + s.u_yyyy - 4 * pi**4 * sin(pi * s.x) * sin(pi * s.y)
            ),
            [Condition(lambda s: (s.u, s.u_xx + s.u_yy))],
        ),
        columns(lambda x, y: sin(pi * x) * sin(pi * y)),
        1e-4,
    ),
    "growth from near an unstable state": (
        lambda: Problem(
            Box(t=(0, 10)),
            lambda s: s.u_t - s.u * (1 - s.u),
            [Condition(lambda s: s.u - 0.05, on="t_min")],
        ),
        columns(lambda t: 1 / (1 + 19 * exp(-t))),
        1e-6,
    ),
    "cantilever": (
        lambda: Problem(
            LINE,
            lambda s: s.u_xxxx - 1,
            [
                Condition(lambda s: (s.u, s.u_x), on="x_min"),
                Condition(lambda s: (s.u_xx, s.u_xxx), on="x_max"),
            ],
        ),
        columns(lambda x: x**2 * (6 - 4 * x + x**2) / 24),
        1e-3,
    ),
    "far larger than its forcing": (
        lambda: Problem(LINE, lambda s: s.u_xx + 1, [Condition(lambda s: s.u_n + 1e-3 * s.u)]),
        columns(lambda x: 500 + x * (1 - x) / 2),
        1e-6,
    ),
    "undefined at zero": (
        lambda: Problem(LINE, lambda s: s.u_x - 1 / s.u, [Condition(lambda s: s.u - 1, "x_min")]),
        columns(lambda x: (1 + 2 * x).sqrt()),
        1e-6,
    ),
    "three dimensions and time": (
        lambda: Problem(
            Box(x=(0, 1), y=(0, 1), z=(0, 1), t=(0, 1)),
            lambda s: 3 * s.u_t - s.u_xx - s.u_yy - s.u_zz,
            [
                Condition(
                    lambda s: s.u - exp(-s.t) * sin(s.x + s.y + s.z),
                    on=["t_min", *(f"{axis}_{end}" for axis in "xyz" for end in ("min", "max"))],
                )
            ],
        ),
        columns(lambda x, y, z, t: exp(-t) * sin(x + y + z)),
        1e-5,
    ),
}
TOLERANCES = {"three dimensions and time": 1e-5}  # further digits take ten times as long


@pytest.mark.parametrize("name", FORWARD)
def test_forward_problems_are_accurate_and_calibrated(name):
    build, truth, most = FORWARD[name]
    error, coverage, spread = judged(solved(build(), tolerance=TOLERANCES.get(name)), truth)
    assert error < most and coverage > 0.9
    assert spread < (10 if error > 1e-6 else 30) or spread * error < 1e-11  # rounding


def test_derivatives_are_covered_too():
    solver = solved(elliptic.problem())
    for field, axis in (("u_x", 0), ("u_y", 1)):
        error, coverage, _ = judged(
            solver,
            lambda p, a=axis: torch.vmap(torch.func.grad(lambda x: elliptic.truth(x[None])[0]))(p)[
                :, a
            ],
            field,
        )
        assert error < 1e-5 and coverage > 0.85


def test_other_units_give_the_same_relative_error():
    plain = judged(solved(burgers.problem(), tolerance=1e-3), burgers.truth)
    solver = solved(burgers.problem(length=1e3, size=1e-6), tolerance=1e-3)
    other = judged(solver, lambda points: 1e-6 * burgers.truth(points / 1e3))
    assert other == pytest.approx(plain, rel=0.2) and 1e-7 < plain[0] < 1e-3


def test_a_guess_picks_the_other_solution():
    def bratu(**guess):  # its two solutions peak at 2 log cosh(c / 4), where c = 2 cosh(c / 4)
        problem = Problem(LINE, lambda s: s.u_xx + 2 * s.u.exp(), [ZERO], guess=guess)
        return solved(problem).predict([0.5]).mean.item()

    for peak, c in ((bratu(), 2.357551054), (bratu(u=lambda s: 3 * sin(pi * s.x)), 8.507199571)):
        assert peak == pytest.approx(2 * math.log(math.cosh(c / 4)), rel=1e-6)


def test_an_unresolved_shock_warns_and_is_still_covered():
    solver = gq.QEP(burgers.problem(0.003), inducing_points=300)
    with pytest.warns(gq.UnresolvedWarning, match="unresolved"):
        gq.fit(solver, seed=0)
    assert judged(solver, lambda points: burgers.truth(points, 0.003))[1] > 0.85


@pytest.mark.parametrize(
    ("equation", "condition"),
    [
        (lambda s: s.u_xx + cos(pi * s.x), Condition(lambda s: s.u_n)),
        (lambda s: s.u_xx + sin(2 * pi * s.x), Periodic("x")),
        (lambda s: s.u_xx + s.u, Condition(lambda s: s.u - 1, "x_min")),
        (lambda s: s.u_xx + pi**2 * s.u, ZERO),
    ],
)
def test_a_problem_with_many_solutions_warns_and_has_wide_error_bars(equation, condition):
    solver = gq.QEP(Problem(LINE, equation, [condition]))
    with pytest.warns(gq.UnresolvedWarning, match="not unique"):
        gq.fit(solver, seed=0)
    prediction = solver.predict(LINE.grid(20))
    assert rms(prediction.std) > 0.3 * max(prediction.mean.std(), 0.02)


def test_a_free_constant_leaves_the_slope_accurate():
    solver = gq.QEP(Problem(LINE, lambda s: s.u_xx + cos(pi * s.x), [Condition(lambda s: s.u_n)]))
    with pytest.warns(gq.UnresolvedWarning):
        gq.fit(solver, seed=0)
    assert judged(solver, columns(lambda x: -sin(pi * x) / pi), "u_x")[0] < 1e-5
    assert solver.predict([0.5], field="u_x").std < 1e-4


def test_an_equation_just_past_its_last_solution_warns():
    with pytest.warns(gq.UnresolvedWarning):  # Bratu's problem has none above 3.514
        solved(Problem(LINE, lambda s: s.u_xx + 3.6 * s.u.exp(), [ZERO]))


@pytest.mark.parametrize("q", [0.5, 1.0])
def test_draws_are_smooth_and_have_the_law_of_predict(q):
    solver = solved(burgers.problem(), q=q, kernel="matern52", inducing_points=200, amplitude=1.0)
    points = torch.stack([torch.linspace(0.3, 0.32, 40), torch.full((40,), 0.4)], 1)
    prediction, draws = solver.predict(points), solver.sample(points, 20_000)
    sampled = gq.Prediction.from_draws(draws)
    torch.testing.assert_close(sampled.std, prediction.std, rtol=0.03, atol=0)
    gap = (sampled.quantile(0.975) - prediction.quantile(0.975)) / prediction.std
    assert gap.abs().max() < 0.08
    assert (draws - prediction.mean).diff(n=2).std() < 1e-3 * prediction.std.mean()


def test_a_prediction_ignores_the_other_points():
    solver, points = solved(eikonal.problem(), inducing_points=300), SQUARE.interior(3000)
    among, alone = solver.predict(points), solver.predict(points[7:8])
    torch.testing.assert_close(alone.mean, among.mean[7:8], rtol=1e-13, atol=0)
    torch.testing.assert_close(alone.std, among.std[7:8], rtol=1e-5, atol=0)


def test_fit_and_svi_find_the_closed_form_posterior():
    gaps = agreement.gaps(q=2.0, steps=3000)
    assert gaps["fit_mean"] < 1e-3 and gaps["fit_std"] < 1e-3
    assert gaps["svi_mean"] < 0.2 and gaps["svi_std"] < 0.15


def test_svi_after_fit_keeps_the_solution():
    solver = solved(elliptic.problem())
    svi = SVI(solver.model, solver.guide, Adam({"lr": 1e-3}), solver.loss)
    for _ in range(10):
        svi.step()
    assert judged(solver, elliptic.truth)[0] < 1e-6


def test_an_svi_object_outlives_a_fit():
    solver = gq.QEP(agreement.PROBLEM, noise=agreement.NOISE)
    svi = SVI(solver.model, solver.guide, Adam({"lr": 1e-3}), solver.loss)
    svi.step()
    gq.fit(solver, seed=0)
    assert math.isfinite(svi.step()) and solver.shift.any()


def test_an_untrained_solver_does_not_answer():
    with pytest.raises(RuntimeError, match=r"gq\.fit"):
        gq.QEP(eikonal.problem()).predict([[0.5, 0.5]])


def test_a_coefficient_field_is_recovered():
    error, coverage, spread = judged(solved(darcy.problem()), darcy.truth, "a")
    assert error < 0.22 and coverage > 0.85 and spread < 3


def test_a_coefficient_that_multiplies_the_whole_equation():
    points = LINE.interior(40)
    exact = (1 + points[:, 0]).log() / math.log(2) - points[:, 0]  # for k = 1 + x
    data = Observations("u", points, exact + 1e-4 * torch.randn(40), noise=1e-4)
    problem = Problem(
        LINE,
        lambda s: s.k * s.u_xx + s.k_x * s.u_x + 1,
        [ZERO],
        fields=("u", "k"),
        observations=data,
    )
    error, coverage, _ = judged(solved(problem), columns(lambda x: 1 + x), "k")
    assert error < 0.02 and coverage > 0.85


def test_a_parameter_has_the_posterior_that_the_exact_solution_gives():
    problem = burgers.inverse()
    draws = solved(problem).sample_parameters(4000)["nu"]
    data, grid = problem.probe(problem.terms[-1]), torch.linspace(0.08, 0.12, 81).double()
    misfits = [data.residual(burgers.truth(data.points, nu)[None], nu[None]) for nu in grid]
    prior = problem.priors.laws["nu"].log_prob(grid)
    weights = torch.softmax(prior - torch.cat(misfits).square().sum(1) / (2 * 0.02**2), 0)
    mean = weights @ grid
    std = (weights @ (grid - mean) ** 2).sqrt()
    assert (draws.mean() - mean).abs() < 0.4 * std and 0.8 < draws.std() / std < 1.35


def test_regression_uses_gradients_and_learns_the_noise():
    solver = solved(surfaces.problem(surfaces.rosenbrock, 2, noise=0.02))
    error, coverage, spread = judged(solver, surfaces.rosenbrock)
    assert error < 0.005 and coverage > 0.85 and spread < 3


def test_the_pointwise_likelihood_resists_outliers():
    points = LINE.interior(200)
    values = sin(6 * points[:, 0]) + 0.02 * torch.randn(200) + 3 * (torch.randperm(200) < 10)
    problem, truth = (
        Problem(LINE, observations=Observations("u", points, values)),
        columns(lambda x: sin(6 * x)),
    )
    error, coverage, _ = judged(solved(problem, likelihood="pointwise"), truth)
    assert 5 * error < judged(solved(problem, q=2), truth)[0] and coverage > 0.85
    error, coverage, _ = judged(
        solved(elliptic.problem(0.05), likelihood="pointwise"), elliptic.truth
    )
    assert error < 1e-5 and coverage > 0.85


def test_data_that_contradict_the_equation_are_reported():
    data = Observations("u", LINE.interior(20), torch.ones(20), noise=0.01)
    problem = Problem(LINE, lambda s: s.u_xx + 1, [ZERO], observations=data)
    with pytest.warns(gq.UnresolvedWarning):
        gq.fit(gq.QEP(problem), seed=0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", [*FORWARD, "darcy"])
def test_a_gpu_reaches_the_same_accuracy(name):
    build, truth, most = FORWARD.get(name, (darcy.problem, darcy.truth, 0.22))
    solver = gq.QEP(build()).cuda()
    gq.fit(solver, seed=0)
    error, coverage, _ = judged(solver, truth, "a" if name == "darcy" else None)
    assert error < most and coverage > 0.85
