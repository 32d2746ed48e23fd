import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro import poutine
from pyro.infer import SVI, Predictive
from pyro.optim import Adam
from test_contract import METHODS

import pyro_genuq as gq
from pyro_genuq.nets.pod import principal_modes, relevance

X = torch.linspace(0, 1, 40) ** 2  # a graded mesh
DEVICES = [
    "cpu",
    pytest.param(
        "cuda", id="gpu", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
    ),
]


def envelope(x):
    return torch.sin(torch.pi * x)


def small(**options):
    sizes = {"modes": 6, "width": 16, "depth": 1, "training_points": 12, "boundary": envelope}
    return gq.nets.PODDeepONet(X, **sizes | options)


def pairs(count, points=X):
    """Forcings on another grid, and the solutions of -v'' = u with zero ends."""
    k, sizes = torch.arange(1.0, 4)[:, None] * torch.pi, 1 + torch.randn(count, 3)
    v = sizes @ (torch.sin(k * points) / k**2)
    return sizes @ torch.sin(k * torch.linspace(0, 1, 25)), v.where(points % 1 > 0, 0)


@given(st.integers(0, 2**16), st.integers(2, 1300), st.integers(1, 700), st.floats(-1e3, 1e3))
def test_the_modes_are_those_of_an_svd_however_the_data_are_batched(seed, count, batch, offset):
    rng = np.random.default_rng(seed)
    drift = np.linspace(0, 3, count)[:, None] * rng.normal(size=12)
    data = offset + drift + rng.normal(size=(count, 12)) * 0.3 ** np.arange(12)
    mean, modes, variances = principal_modes(torch.tensor(data).split(batch), 4)
    _, sizes, rows = np.linalg.svd(data - data.mean(0), full_matrices=False)
    kept = min(4, count - 1)
    np.testing.assert_allclose(mean, data.mean(0), atol=1e-9)
    np.testing.assert_allclose(variances, sizes[:kept] ** 2 / count, rtol=1e-3)
    np.testing.assert_allclose(abs(modes.numpy() @ rows[:kept].T), np.eye(kept), atol=0.01)


def test_a_feature_gets_the_share_of_the_variance_that_it_explains():
    c = torch.linalg.qr(torch.cat([torch.ones(2000, 1), torch.randn(2000, 3)], 1)).Q[:, 1:]
    c = 2000**0.5 * c * torch.tensor([1, 0.1, 0.5])
    v = 5 + c[:, :2] * torch.tensor([1, 30]) + 0.01 * torch.randn(2000, 2)
    variances = (c * relevance(zip(c.split(300), v.split(300), strict=True))).var(0)
    torch.testing.assert_close(
        variances, 1.26 * torch.tensor([0.1, 0.9, 0]).double(), atol=0.01, rtol=0
    )


def test_a_basis_fitted_beforehand_gets_the_units_that_it_was_fitted_in():
    (u, v), net = pairs(40), small()
    net.fit_basis(1000 + 50 * u)
    method = gq.Deterministic(torch.nn.Sequential(net))
    method.normalize(1000 + 50 * u, v)
    torch.testing.assert_close(
        method.sample(1000 + 50 * u, 1)[0], method.outputs.decode(net(1000 + 50 * u))
    )


def test_scalar_inputs_and_points_that_are_all_on_the_boundary(tmp_path):
    method, u = gq.MeanField(small(boundary=torch.nn.PReLU().double())), torch.randn(20)
    method.normalize(u, 300 + u[:, None] * X)
    with method.net.at([0.0]):
        assert (method.sample(u, 3) == 300).all()
        with pytest.raises(ValueError, match="Save after"):
            gq.save(method, tmp_path / "model")
    gq.save(method, tmp_path / "model")
    assert gq.load(tmp_path / "model").sample(u, 1).shape == (1, 20, 40)


def test_the_basis_never_sees_validation_inputs_and_is_kept_by_later_fits():
    (u, v), method = pairs(40), gq.Deterministic(small())
    gq.fit(method, u, v, validation=(torch.randn(40, 25), v), epochs=1)
    basis = method.net.basis.clone()
    assert basis.any(0).sum() == 3
    method.normalize(torch.randn(40, 25), v)
    assert torch.equal(method.net.basis, basis)


def test_it_learns_an_operator_and_evaluates_it_between_the_nodes():
    method = gq.Deterministic(small(width=32, depth=2))
    gq.fit(method, *pairs(400), epochs=60, seed=0)
    points = torch.rand(17)
    u, v = pairs(50, points)
    with method.net.at(points):
        assert (method.sample(u, 1)[0] - v).norm() < 0.02 * v.norm()
    assert method.sample(u, 1).shape == (1, 50, 40)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("channels", [None, 2])
@pytest.mark.parametrize("kind", METHODS)
def test_every_method_keeps_the_boundary_anywhere_and_after_a_file(
    kind, channels, device, tmp_path
):
    (u, v), method = pairs(30), kind(small(channels=channels, weights=X + 0.1)).to(device)
    v = v if channels is None else torch.stack([v, 100 * v], 1)
    gq.fit(method, u, v, epochs=2, seed=0)
    SVI(method.model, method.guide, Adam({}), method.loss).step(u, v)
    drawn = Predictive(method.model, guide=method.guide, num_samples=3, parallel=True)(u)["y"]
    for draws in (method.sample(u, 3), drawn):
        assert draws.shape == (3, *v.shape) and draws[..., 1:-1].all()
        assert not draws[..., [0, -1]].any()
    assert gq.compare({"it": method}, u, v, num_samples=40).loc["it", "crps"] > 0
    gq.save(method, tmp_path / "model")
    loaded, points = gq.load(tmp_path / "model").to(device), torch.linspace(1, 0, 12)
    with method.net.at(points), loaded.net.at(points, boundary=envelope(points.double())):
        draws = loaded.sample(u, 3, seed=1)
        assert torch.equal(draws, method.sample(u, 3, seed=1))
        assert draws[..., 1:-1].all() and not draws[..., [0, -1]].any()


@pytest.mark.parametrize(("kind", "most"), [(gq.GenUQ, 2), (gq.MeanField, 40)])
def test_sampling_does_not_repeat_the_trunk_for_each_input(kind, most):
    method, u = kind(gq.nets.PODDeepONet(torch.rand(3000), modes=2, depth=1)), torch.randn(40, 3)
    method.normalize(u, torch.randn(40, 3000))
    examples, draws = method.block_sizes(u, 64)
    assert -(-40 // examples) * -(-64 // draws) <= most


def test_a_likelihood_leaves_the_boundary_out():
    (u, v), method = pairs(30), gq.MeanField(small(), noise=0.1)
    method.normalize(u, v)
    site = poutine.trace(method.model).get_trace(u, v).nodes["y"]
    mean = method.outputs.decode(site["fn"].center)
    expected = torch.distributions.Normal(mean, 0.1).log_prob(v)[:, 1:-1].sum(1)
    torch.testing.assert_close(site["fn"].log_prob(v), expected, rtol=1e-4, atol=1e-3)


def test_the_training_norm_has_the_weights_with_all_points_or_some():
    (u, v), weights = pairs(8), X**2
    whole = gq.Deterministic(small(weights=weights, training_points=None))
    whole.normalize(u, v)
    errors = (whole.sample(u, 1)[0] - v) / whole.outputs.scale
    expected = (errors**2 @ weights / weights.sum()).sum().item()
    assert whole.loss.loss(whole.model, whole.guide, u, v) == pytest.approx(expected, rel=1e-4)
    part = copy.deepcopy(whole)
    part.net.training_points = 5
    losses = torch.tensor([part.loss.loss(part.model, part.guide, u, v) for _ in range(300)])
    assert losses.std() > 0 and abs(losses.mean() - expected) < 4 * losses.std() / 300**0.5


def test_a_small_mesh_far_from_the_origin_keeps_its_digits():
    far = gq.nets.PODDeepONet(5e6 + 1e-2 * X.double())
    torch.testing.assert_close(far.points[:, 0], 2 * X - 1)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: gq.nets.PODDeepONet(torch.rand(2, 40)), "mesh.p.T"),
        (lambda: small(weights=X[1:]), "each of 40 points"),
        (lambda: small(weights=X - 0.5), "negative"),
        (lambda: small(boundary=0 * X), "zero at every point"),
        (lambda: small()(torch.zeros(2, 25)), "no basis yet"),
        (lambda: small(boundary=envelope(X)).at([0.5]).__enter__(), "new points too"),
        (lambda: small().at(torch.rand(20, 2)).__enter__(), "1 coordinates"),
        (lambda: gq.fit(gq.GenUQ(small(input_weights=X)), *pairs(9)), "40 input_weights"),
        (lambda: gq.fit(gq.GenUQ(small()), *pairs(9, X[1:])), "never broadcast"),
        (
            lambda: gq.fit(gq.GenUQ(small()), torch.randn(9), pairs(9)[1] + 0.02 * X),
            "boundary is zero",
        ),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()
