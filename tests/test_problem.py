"""Stating a PDE: names, Jacobians, and what is refused."""

import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pyro_genuq as gq
from models import burgers, darcy, eikonal, elliptic
from pyro_genuq.pde import Box, Condition, Observations, Periodic, Problem
from pyro_genuq.pde.names import Derivative, Names

SQUARE, ZERO = Box(x=(0, 1), y=(0, 1)), Condition(lambda s: s.u)


def laplace(s):
    return s.u_xx + s.u_yy


@given(st.sampled_from(["u", "heat_flux", "T"]), st.tuples(*[st.integers(0, 3)] * 3))
def test_names_round_trip(field, orders):
    names = Names(("t", "theta", "r"), ("u", "heat_flux", "T"), ("nu",))
    assert names.find(names.spell(Derivative(field, orders))) == Derivative(field, orders)
    assert names.find("u_rthetat") == names.find("u_tthetar") == Derivative("u", (1, 1, 1))


def test_slopes_match_the_formula():
    problem = Problem(
        SQUARE,
        lambda s: (s.u * s.v_x + s.k * s.x, s.v_x**2),
        fields=("u", "v"),
        parameters={"k": dist.Normal(0.0, 1.0)},
    )
    each = problem.probe(problem.equation)
    u, v_x = values = torch.randn(2, len(each.points)).double()
    linear = each.linearised(values, torch.tensor([3.0]).double())
    torch.testing.assert_close(linear.residual[0], u * v_x + 3 * each.points[:, 0])
    torch.testing.assert_close(linear.by_read.flatten(0, 1), torch.stack([v_x, u, 0 * u, 2 * v_x]))
    torch.testing.assert_close(linear.by_parameter[0, 0], each.points[:, 0])


def test_the_roles_of_fields_follow_from_the_statement():
    swapped = Problem(SQUARE, lambda s: laplace(s) + s.f, [ZERO], fields=("f", "u"))
    assert swapped.solved == ("u",) and swapped.is_closed and not swapped.is_forward
    assert burgers.problem().is_forward and not Problem(SQUARE, laplace).is_closed


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Box(x=(1, 0)), "Axis x needs finite ends"),
        (lambda: Box(), "1 to 4 axes"),
        (lambda: Problem(SQUARE, lambda s: s.v_x), r"Unknown name s\.v_x.*fields are"),
        (lambda: Problem(SQUARE, lambda s: s.u_t), r"Unknown name s\.u_t.*axes"),
        (lambda: Problem(SQUARE, lambda s: s.u_n), "outward normal"),
        (lambda: Problem(SQUARE, laplace, [Condition(laplace, "left")]), "Unknown boundary 'left'"),
        (lambda: Problem(SQUARE, laplace, [Periodic("t")]), "Unknown axis 't'"),
        (lambda: Problem(SQUARE, laplace, [laplace]), "must be a pde.Condition"),
        (lambda: Problem(SQUARE, lambda s: s.u.sum()), "wrong shape"),
        (lambda: Problem(SQUARE, lambda s: s.u[:, None] - s.x), "wrong shape"),
        (lambda: Problem(SQUARE, lambda s: None), "wrong shape"),
        (lambda: Problem(SQUARE, lambda s: s.u == 1), "a = b as a - b"),
        (lambda: Problem(SQUARE, lambda s: s.x), "does not depend on any field"),
        (lambda: Problem(SQUARE, lambda s: s.u - s.u.mean()), "mixes values"),
        (lambda: Problem(SQUARE, laplace, fields=("u", "a")), r"Nothing reads the fields \['a'\]"),
        (lambda: Problem(SQUARE, laplace, fields=("u", "x")), "two things"),
        (lambda: Problem(SQUARE, laplace, fields=("u", "u_x")), "two things"),
        (lambda: Problem(SQUARE), "neither an equation nor observations"),
        (lambda: Problem(SQUARE, laplace, parameters={"k": 0.1}), "needs a continuous prior"),
        (lambda: Problem(SQUARE, laplace, guess={"w": 1}), "unknown fields"),
        (lambda: Problem(SQUARE, observations=Observations("w", [[0, 0]], [1])), "Unknown field"),
        (lambda: Problem(SQUARE, observations=Observations("u", [[0, 2]], [1])), "outside"),
        (lambda: Problem(SQUARE, observations=Observations("u", [[0, 0]], [1, 2])), "one for each"),
        (lambda: Observations("u", [[0, 0]], [1], noise=-1), "standard deviation"),
        (lambda: gq.QEP(Problem(SQUARE, laplace), collocation_points=10**8), "10,000,000"),
        (lambda: gq.QEP(Problem(SQUARE, laplace), budget=9, inducing_points=9), "only one"),
        (lambda: gq.QEP(Problem(SQUARE, laplace), time_limit=None), "time_limit must be"),
        (lambda: gq.QEP(Problem(SQUARE, laplace), tolerance="1e-3"), "tolerance must be"),
        (lambda: gq.QEP(Problem(SQUARE, laplace), q=0), "q must be positive"),
        (lambda: gq.QEP(Problem(SQUARE, laplace), kernel="cubic"), "Unknown kernel"),
        (lambda: gq.QEP(Problem(SQUARE, laplace), noise=(1, 2, 3)), "noise must be"),
        (
            lambda: gq.QEP(
                Problem(SQUARE, laplace, [Condition(lambda s: s.u)]), boundary_points=10**6
            ),
            "GB",
        ),
        (lambda: gq.QEP(Problem(SQUARE, laplace), inducing_points=10**5), "limit is 6000"),
        (lambda: gq.QEP(Problem(SQUARE, lambda s: s.u_xxx), kernel="matern52"), "lacks.*u_xxx"),
        (lambda: gq.QEP(Problem(SQUARE, lambda s: s.u - (s.x - 0.5).log())), "equation is NaN"),
        (lambda: gq.PINN(Problem(SQUARE, lambda s: s.u - (s.x - 0.5).log())), "equation is NaN"),
    ],
)
def test_bad_input_is_named(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


@pytest.mark.parametrize("model", [burgers, eikonal, elliptic])
def test_the_true_solutions_meet_their_problems(model):
    problem = model.problem()
    for term in problem.terms:
        each, values = problem.probe(term), []
        points = each.points.clone().requires_grad_()
        for read in term.reads:
            value = model.truth(points)
            for axis in (a for a, order in enumerate(read.orders) for _ in range(order)):
                value = torch.autograd.grad(value.sum(), points, create_graph=True)[0][:, axis]
            values.append(value)
        assert each.residual(torch.stack(values), points.new_empty(0)).abs().max() < 1e-6


def test_finite_elements_and_the_solver_agree_on_darcy_flow():
    def flow(s):
        points = torch.stack([s.x, s.y], 1)
        a_x, a_y = torch.vmap(torch.func.grad(darcy.truth))(points).T
        return darcy.truth(points).exp() * (laplace(s) + a_x * s.u_x + a_y * s.u_y) + 1

    solver, points = gq.QEP(Problem(SQUARE, flow, [ZERO]), inducing_points=700), SQUARE.interior(99)
    gq.fit(solver, seed=0)
    torch.testing.assert_close(
        solver.predict(points).mean, darcy.pressure(points), atol=1e-4, rtol=0
    )
