"""What every PDE solver promises."""

import copy
from functools import cache, partial

import matplotlib
import pyro
import pyro.distributions as dist
import pytest
import torch
from matplotlib import pyplot
from pyro.infer import SVI, Predictive, Trace_ELBO
from pyro.infer.inspect import get_model_relations
from pyro.optim import Adam

import pyro_genuq as gq
from pyro_genuq.pde import Box, Condition, Observations, Problem

SMALL = {"hidden": (8, 8), "collocation_points": 100}
SOLVERS = {
    "qep": gq.QEP,
    "pointwise": partial(gq.QEP, likelihood="pointwise", kernel="matern72", inducing_points=24),
    "pinn": partial(gq.PINN, **SMALL),
    "mean_field": partial(gq.BayesianPINN, **SMALL),
    "flow": partial(gq.BayesianPINN, guide="flow", **SMALL),
}
pytestmark = [
    pytest.mark.parametrize("name", SOLVERS),
    pytest.mark.filterwarnings("ignore::pyro_genuq.UnresolvedWarning"),
]
POINTS = torch.linspace(0, 2, 20, dtype=torch.float64)[:, None]
TRUTH = torch.exp(-1.5 * POINTS[:, 0])


def decay(start=1.0, prior=None, points=POINTS):
    return Problem(
        Box(t=(0, 2)),
        lambda s: s.u_t + s.rate * s.u,
        [Condition(lambda s: s.u - start, on="t_min")],
        parameters={"rate": prior or dist.LogNormal(0.0, 1.0)},
        observations=[Observations("u", points, TRUTH + 0.01 * (9 * POINTS[:, 0]).sin(), 0.01)],
    )


@cache
@torch.random.fork_rng([])  # a test gets the same random numbers whether or not it fits first
def shared_fit(name, epochs, device):
    solver = SOLVERS[name](decay()).to(device)
    gq.fit(solver, seed=0, epochs=None if isinstance(solver, gq.QEP) else epochs)
    return solver


def fitted(name, epochs=20, device="cpu"):
    return copy.deepcopy(shared_fit(name, epochs, device))


def test_it_finds_the_field_its_slope_and_the_parameter(name):
    solver = fitted(name, epochs=500)
    torch.testing.assert_close(solver.predict(POINTS.numpy()).mean, TRUTH, atol=0.03, rtol=0)
    slope = solver.predict(POINTS, field="u_t").mean
    torch.testing.assert_close(slope[1:], -1.5 * TRUTH[1:], atol=0.15, rtol=0)
    assert solver.sample_parameters(200)["rate"].mean().item() == pytest.approx(1.5, abs=0.1)
    table = gq.compare({"zero": torch.zeros(50, 20), "it": solver}, POINTS, slope, field="u_t")
    assert list(table.index) == ["it", "zero"]


def test_every_parameter_gets_a_gradient(name):
    solver = SOLVERS[name](decay())
    loss = solver.loss(solver.model, solver.guide)
    loss().backward()
    trained = [p for p in loss.parameters() if p.requires_grad]
    assert set(loss.parameters()) == set(solver.parameters()) and len(trained) > 4
    assert all(p.grad.isfinite().all() and p.grad.any() for p in trained)


@pytest.mark.parametrize("local", [False, True])
def test_svi_trains_a_copy_and_leaves_the_original_alone(name, local):
    with pyro.settings.context(module_local_params=local):
        solver = SOLVERS[name](decay())
        SVI(solver.model, solver.guide, Adam({"lr": 1e-3}), solver.loss).step(POINTS, TRUTH)
        before, twin = copy.deepcopy(solver.state_dict()), copy.deepcopy(solver)
        svi = SVI(twin.model, twin.guide, Adam({"lr": 1e-2}), twin.loss)
        losses = [svi.step() for _ in range(40)]
    assert sum(losses[-5:]) < sum(losses[:5])
    torch.testing.assert_close(solver.state_dict(), before)
    assert all(not p.equal(before[key]) for key, p in twin.named_parameters() if p.requires_grad)


def test_vectorised_particles_estimate_the_same_loss(name):
    solver = fitted(name)
    together = Trace_ELBO(300, max_plate_nesting=1, vectorize_particles=True)
    apart = torch.tensor([solver.loss.loss(solver.model, solver.guide) for _ in range(40)])
    gap = together.loss(solver.model, solver.guide) - apart.mean()
    assert gap.abs() < apart.std() + 1e-3


@pytest.mark.parametrize(("parallel", "count"), [(False, 20), (True, 1), (True, 20), (True, 200)])
def test_predictive_draws_from_the_law_of_sample(name, parallel, count):
    solver, points = fitted(name), torch.linspace(0.5, 1, count)[:, None]
    sites = Predictive(solver.model, guide=solver.guide, num_samples=200, parallel=parallel)(points)
    own = solver.predict(points)
    assert sites["y"].shape == (200, count) and sites["rate"].numel() == 200
    assert ((sites["y"].mean(0) - own.mean).abs() < 0.3 * own.std + 1e-12).all()
    torch.testing.assert_close(sites["y"].std(0), own.std, rtol=0.25, atol=1e-12)
    assert bool((own.std > 0).all()) == (name != "pinn")


def test_a_seed_fixes_whole_functions(name):
    first, state = SOLVERS[name](decay()), torch.get_rng_state()
    second = copy.deepcopy(first)
    for solver in (first, second):
        gq.fit(solver, seed=3, epochs=None if isinstance(solver, gq.QEP) else 5)
    draws = first.sample(POINTS, 1500, seed=1)
    assert draws.equal(second.sample(POINTS, 1500, seed=1)) and torch.get_rng_state().equal(state)
    torch.testing.assert_close(first.sample(POINTS[3:5], 1500, seed=1), draws[:, 3:5])
    ends = first.sample([0.999, 1.001], 9, seed=2)
    slopes = first.sample([1.0], 9, field="u_t", seed=2)
    torch.testing.assert_close(ends.diff() / 0.002, slopes, rtol=1e-4, atol=1e-6)


def test_a_file_gives_the_same_draws_but_only_with_its_problem(name, tmp_path):
    solver, path = fitted(name), tmp_path / "solver"
    gq.save(solver, path)
    loaded = gq.load(path, problem=decay())
    assert loaded.sample(POINTS, 3, seed=1).equal(solver.sample(POINTS, 3, seed=1))
    losses = []
    for each in (solver, loaded):
        torch.manual_seed(0)
        svi = SVI(each.model, each.guide, Adam({"lr": 1e-3}), each.loss)
        losses.append([svi.step() for _ in range(3)])
    assert losses[0] == pytest.approx(losses[1])
    with pytest.raises(ValueError, match=r"problem=\.\.\."):
        gq.load(path)
    with pytest.raises(ValueError, match="differs in the condition 0"):
        gq.load(path, problem=decay(start=1.01))
    with pytest.raises(ValueError, match="differs in the prior of rate"):
        gq.load(path, problem=decay(prior=dist.Uniform(0.0, 10.0)))
    with pytest.raises(ValueError, match="differs in the observations 0"):
        gq.load(path, problem=decay(points=POINTS.flip(0)))


def test_pyro_sees_the_structure_of_the_model(name):
    relations = get_model_relations(SOLVERS[name](decay()).model, (POINTS, TRUTH))
    assert set(relations["observed"]) == {"residuals", "observations.0", "y"}
    assert "rate" in relations["sample_sample"] and "y" in relations["plate_sample"]["data"]


@pytest.mark.filterwarnings("ignore::FutureWarning:arviz")
def test_the_export_and_the_plot(name):
    solver = fitted(name)
    exported = gq.to_arviz(solver, POINTS, TRUTH, num_samples=30)
    assert exported.posterior_predictive["y"].shape == (1, 30, 20)
    assert exported.posterior["rate"].shape == (1, 30)
    assert (exported.posterior.attrs["bayesian"] == "yes") == (name != "pinn")
    matplotlib.use("agg")
    figure = gq.plots.solution(solver, lambda points: 0 * points[:, 0], resolution=20)
    drawn = torch.tensor(figure.axes[2].lines[0].get_ydata())
    pyplot.close("all")
    own = solver.predict(POINTS)
    assert ((drawn - own.mean.abs()).abs() < 0.2 * own.std + 1e-12).all()


def test_bad_requests_are_named(name):
    solver = fitted(name)
    with pytest.raises(ValueError, match="outside the domain"):
        solver.predict([[2.1]])
    with pytest.raises(ValueError, match=r"Give \(n, 1\)"):
        solver.sample(torch.zeros(3, 2))
    with pytest.raises(ValueError, match="Unknown field 'v'"):
        solver.sample(POINTS, field="v")
    with pytest.raises(ValueError, match="never broadcast"):
        solver.model(POINTS, TRUTH[:, None])
    with pytest.raises(TypeError, match=r"pde\.Observations"):
        gq.fit(solver, POINTS, TRUTH)
    with pytest.raises(TypeError, match="float64"):
        solver.float().sample(POINTS)


def test_inference_mode_does_no_harm(name):
    solver = fitted(name)
    with torch.inference_mode():
        assert solver.sample(POINTS, 5, field="u_tt").isfinite().all()
    assert SVI(solver.model, solver.guide, Adam({}), solver.loss).step() < float("inf")


def test_a_problem_with_no_solution_is_not_answered_with_confidence(name):
    ends = [Condition(lambda s: s.u - s.x)]
    solver = SOLVERS[name](Problem(Box(x=(0, 1)), lambda s: s.u_x**2 + 1, ends))
    with pytest.warns(gq.UnresolvedWarning):
        history = gq.fit(solver, seed=0, epochs=None if isinstance(solver, gq.QEP) else 100)
    assert not history.resolved
    assert name == "pinn" or solver.predict([0.5]).std > 0.3


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_it_runs_on_a_gpu(name, tmp_path):
    solver = fitted(name, epochs=1500, device="cuda")
    prediction, draws = solver.predict(POINTS), solver.sample(POINTS.cuda(), 50, seed=0)
    torch.testing.assert_close(prediction.mean, TRUTH.cuda(), atol=0.03, rtol=0)
    assert draws.is_cuda and gq.compare({"it": solver}, POINTS, TRUTH).notna()["crps"].all()
    assert gq.to_arviz(solver, POINTS, num_samples=5).posterior["rate"].shape == (1, 5)
    gq.save(solver, tmp_path / "solver")
    loaded = gq.load(tmp_path / "solver", problem=decay())
    torch.testing.assert_close(
        loaded.predict(POINTS).mean, prediction.mean.cpu(), atol=0.01, rtol=0
    )
    torch.testing.assert_close(loaded.cuda().sample(POINTS, 50, seed=0), draws)
    assert SVI(solver.model, solver.guide, Adam({}), solver.loss).step() < float("inf")
