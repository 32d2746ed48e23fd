"""The loss, on models whose draws are known."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI
from pyro.optim import Adam

import pyro_genuq as gq

pytestmark = pytest.mark.parametrize("vectorize", [False, True])
Y = torch.tensor([[3.0, 4.0], [6.0, 8.0], [0.0, 1.0], [5.0, 12.0]])
NORMS = torch.tensor([5.0, 10.0, 1.0, 13.0])
ORIGIN = dist.Delta(torch.zeros(2), event_dim=1)


def no_guide(*args):
    pass


def loss_of(model, vectorize, particles=4):
    return gq.EnergyScore(particles, vectorize_particles=vectorize).loss(model, no_guide)


def plain():
    with pyro.plate("data", 4):
        pyro.sample("y", ORIGIN, obs=Y)


def test_each_example_has_its_own_norm(vectorize):
    assert loss_of(plain, vectorize) == pytest.approx(NORMS.sum())


def test_scale_and_mask_act_outside_the_norm(vectorize):
    keep = torch.tensor([True, False, True, False])
    model = poutine.scale(poutine.mask(plain, mask=keep), scale=torch.tensor([2.0, 1, 3, 1]))
    assert loss_of(model, vectorize) == pytest.approx(2 * 5 + 3 * 1)


def test_masked_points_may_be_nan(vectorize):
    y = Y.where(Y != 4, torch.nan)

    def model():
        with pyro.plate("data", 4):
            site = dist.Delta(torch.zeros(4, 2), validate_args=False)
            pyro.sample("y", site.mask(y.isfinite()).to_event(1), obs=y)

    assert loss_of(model, vectorize) == pytest.approx(3 + 10 + 1 + 13)


def test_a_subsample_is_shared_by_the_particles_and_scaled_up(vectorize):
    def model():
        with pyro.plate("data", 4, subsample_size=1) as rows:
            pyro.sample("y", ORIGIN, obs=Y[rows])

    assert {round(loss_of(model, vectorize), 3) for _ in range(40)} == set((4 * NORMS).tolist())


def test_sites_add_up_and_factors_are_penalties(vectorize):
    def model():
        plain()
        pyro.sample("other", dist.Delta(torch.tensor(1.0)), obs=torch.tensor(3.0))
        pyro.deterministic("ignored", torch.tensor(100.0))
        pyro.factor("penalty", torch.tensor(-0.5))

    assert loss_of(model, vectorize) == pytest.approx(NORMS.sum() + 2 + 0.5)


def test_quadrature_weights_act_inside_the_norm(vectorize):
    def model():
        with pyro.plate("data", 4):
            pyro.sample("y", ORIGIN, obs=Y, infer={"quadrature_weights": torch.tensor([4.0, 0])})

    assert loss_of(model, vectorize) == pytest.approx(2 * Y[:, 0].sum())


def test_nested_plates_give_the_crps_of_a_normal(vectorize):
    def model():
        with pyro.plate("rows", 300, dim=-2), pyro.plate("columns", 200, dim=-1):
            pyro.sample("y", dist.Normal(0.0, 1.0), obs=torch.zeros(300, 200))

    exact = (math.sqrt(2) - 1) / math.sqrt(math.pi)
    assert loss_of(model, vectorize, particles=2) / 60_000 == pytest.approx(exact, rel=0.03)


def test_svi_fits_a_law_that_has_no_density(vectorize):
    y = dist.Stable(2.0, 0.0, 0.5, 3.0).sample((2000,))

    class Sampler(dist.Stable):
        log_prob = None

    def model():
        loc = pyro.param("loc", torch.tensor(2.0))
        scale = pyro.param("scale", torch.tensor(1.0), constraint=dist.constraints.positive)
        with pyro.plate("data", len(y), subsample_size=200) as rows:
            pyro.sample("y", Sampler(2.0, 0.0, scale, loc), obs=y[rows])

    loss = gq.EnergyScore(3, vectorize_particles=vectorize)
    svi = SVI(model, no_guide, Adam({"lr": 0.015}), loss)
    for _ in range(200):
        svi.step()
    assert pyro.param("loc").item() == pytest.approx(3, abs=0.1)
    assert pyro.param("scale").item() == pytest.approx(0.5, abs=0.06)


@pytest.mark.parametrize(
    ("site", "data", "message"),
    [
        (dist.Normal(0.0, 1.0), None, "no observed site"),
        (dist.Poisson(1.0), torch.ones(4), "no rsample"),
        (dist.Delta(torch.zeros(4)), torch.ones(4, 1), "shape"),
        (dist.Delta(torch.zeros(2), event_dim=1), torch.ones(4, 1), "shape"),
        (dist.Delta(torch.zeros(4)), torch.full((4,), torch.inf), "infinite"),
    ],
)
def test_bad_sites_are_named(vectorize, site, data, message):
    def model():
        with pyro.plate("data", 4):
            pyro.sample("y", site, obs=data)

    with pytest.raises(ValueError, match=message):
        loss_of(model, vectorize)


def test_one_particle_is_refused(vectorize):
    with pytest.raises(ValueError, match="at least 2 particles"):
        gq.EnergyScore(1, vectorize_particles=vectorize)
