import copy

import numpy as np
import pytest
import torch
from networks import Custom
from pyro.infer import SVI
from pyro.optim import Adam
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

import pyro_genuq as gq


def small():
    return gq.GenUQ(gq.nets.MLP(3, 2, hidden=(16,)))


def data(count=40):
    x = torch.randn(count, 3)
    return x, x[:, :2] + 0.3 * torch.randn(count, 2)


def test_a_seed_reproduces_the_fit():
    first, pairs = small(), data()
    second, third = copy.deepcopy(first), copy.deepcopy(first)
    histories = [
        gq.fit(m, *pairs, epochs=3, seed=s) for m, s in ((first, 1), (second, 1), (third, 2))
    ]
    assert histories[0].train == histories[1].train != histories[2].train
    torch.testing.assert_close(first.state_dict(), second.state_dict(), atol=0, rtol=0)


def test_results_are_in_the_users_units_whatever_those_are():
    x, y = (values.double().numpy() for values in data(1500))
    x = np.column_stack([1e-8 * x[:, 0], 1e8 + x[:, 1], np.full(len(x), 7)])
    y = np.column_stack([1e8 + 1e-2 * y[:, 0], 1e-8 * y[:, 1], np.full(len(x), -3)])
    method = gq.GenUQ(gq.nets.MLP(3, 3, hidden=(32,)))
    gq.fit(method, x, y, epochs=25, seed=0)
    p = method.predict([[1e-8, 1e8 - 1, 7]], seed=0)
    np.testing.assert_allclose((p.mean[0, :2].numpy() - [1e8, 0]) / [1e-2, 1e-8], [1, -1], atol=0.1)
    np.testing.assert_allclose(p.std[0, :2].numpy() / [1e-2, 1e-8], 0.3, atol=0.07)
    assert (p.mean[0, 2], p.std[0, 2]) == (-3, 0)


def test_normalisation_uses_training_data_only_and_outlives_a_refit():
    method, (x, y) = small(), data()
    gq.fit(method, x, y, validation=(x + 9, y + 9), epochs=1)
    gq.fit(method, x - 5, y - 5, epochs=1)
    torch.testing.assert_close(method.inputs.loc, x.mean(0))
    torch.testing.assert_close(method.outputs.scale, y.std(0, correction=0))


def test_overfitting_stops_early_and_the_best_weights_are_kept():
    x, y = torch.randn(440, 3), torch.randn(440, 2)
    method = gq.GenUQ(gq.nets.MLP(3, 2))
    history = gq.fit(method, x[:40], y[:40], validation=(x[40:], y[40:]), seed=0)
    best = history.validation[history.best_epoch - 1]
    assert len(history.train) < 400
    assert best <= 1.005 * min(history.validation) < 0.9 * max(history.validation[20:])
    # A second run settled. The first, stopped in 400 of 1,200 epochs, would end above two thirds.
    assert history.learning_rate[-1] < 0.4 * max(history.learning_rate)
    score = method.loss.loss(method.model, method.guide, x[40:], y[40:]) / 400
    assert score == pytest.approx(best, rel=0.04)


def test_a_loader_is_never_read_beyond_its_sampler():
    x, y = data(900)
    y[600:] = torch.inf
    loader = DataLoader(TensorDataset(x, y), 50, sampler=SubsetRandomSampler(range(600)))
    method = small()
    history = gq.fit(method, loader, epochs=30, seed=0)
    assert len(history.validation) == 30
    assert (method.predict(x[600:]).mean - x[600:, :2]).abs().mean() < 0.12


def test_the_papers_schedule_steps_down_four_times():
    history = gq.fit(small(), *data(), schedule="paper", epochs=4)
    assert history.learning_rate == pytest.approx([1e-3, 1e-4, 1e-5, 1e-6])


def test_dropout_noise_does_not_stand_in_for_spread():
    net = nn.Sequential(nn.Linear(3, 32), nn.GELU(), nn.Dropout(0.2), nn.Linear(32, 2))
    method, (x, y) = gq.GenUQ(net), data(1500)
    gq.fit(method, x, y, epochs=30, seed=0)
    assert method.predict(x[:100]).std.mean().item() == pytest.approx(0.3, abs=0.04)


class Sabotage:
    """A network that trains for 20 steps and then meets trouble."""

    def __init__(self, trouble):
        self.trouble, self.steps = trouble, 0
        self.net = Custom(lambda m, x: m.b(m.a(x).tanh()), a=nn.Linear(3, 8), b=nn.Linear(8, 2))
        self.net.a.weight.register_hook(self.hook)

    def hook(self, grad):
        self.steps += 1
        return self.trouble(grad) if self.steps > 20 else grad


@pytest.mark.parametrize("validation", [0, 0.2])
def test_divergence_is_reported_and_the_best_weights_survive(validation):
    method, (x, y) = gq.GenUQ(Sabotage(lambda grad: grad * torch.nan).net), data()
    with pytest.warns(gq.DivergenceWarning, match="diverged"):
        history = gq.fit(method, x, y, validation=validation, seed=0)
    assert history.diverged and 0 < history.best_epoch < len(history.train)
    assert method.sample(x, 5).isfinite().all()


def test_too_high_a_learning_rate_is_reported():
    method, (x, y) = small(), data()
    with pytest.warns(gq.DivergenceWarning):
        gq.fit(method, x, y, learning_rate=1e4, seed=0)
    assert method.sample(x, 5).abs().max() < 20


def test_an_interrupt_leaves_usable_weights():
    def interrupt(grad):
        raise KeyboardInterrupt

    method, (x, y) = gq.GenUQ(Sabotage(interrupt).net), data()
    with pytest.raises(KeyboardInterrupt):
        gq.fit(method, x, y, seed=0)
    assert method.sample(x, 5).std(0).min() > 0


def spoiled(values, value):
    return values.index_put((torch.tensor(4), torch.tensor(1)), torch.tensor(value))


@pytest.mark.parametrize("interface", ["fit", "svi"])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x, y: (spoiled(x, torch.inf), y), r"1 infinite.*\(4, 1\)"),
        (lambda x, y: (x, spoiled(y, -torch.inf)), "1 infinite"),
        (lambda x, y: (x, y[:-1]), "Mismatched lengths"),
        (lambda x, y: (x, y[:, :1]), "never broadcast"),
        (lambda x, y: (x, y[:, 0]), "never broadcast"),
        (lambda x, y: (x[:, :2], y), r"takes \(examples, 3\)"),
        (lambda x, y: (x[:0], y[:0]), "no examples"),
    ],
)
def test_bad_data_are_named(interface, spoil, message):
    method, pairs = small(), spoil(*data())
    with pytest.raises(ValueError, match=message):
        if interface == "fit":
            gq.fit(method, *pairs)
        else:
            SVI(method.model, method.guide, Adam({}), method.loss).step(*pairs)
    assert not method.outputs.fitted


@pytest.mark.parametrize(
    ("ending", "shift", "bounds"),
    [
        (nn.Softplus(), 0.25, (0, torch.inf)),
        (nn.Sigmoid(), 0.25, (0, 1)),
        (nn.LogSigmoid(), -0.75, (-torch.inf, 0)),
        (nn.Softplus(), -5, None),
        (nn.Tanh(), 100, None),
    ],
)
def test_a_network_with_a_bounded_output_reaches_its_targets(ending, shift, bounds):
    x, options = torch.rand(600, 1), {"epochs": 25, "learning_rate": 1e-2}
    method = gq.GenUQ(nn.Sequential(gq.nets.MLP(1, 1, hidden=(16,)), ending), num_particles=4)
    gq.fit(method, x, shift + x / 2 + 0.03 * torch.randn_like(x), seed=0, **options)
    at = torch.tensor([[0.1], [0.5], [0.9]])
    torch.testing.assert_close(method.predict(at).mean, shift + at / 2, atol=0.025, rtol=0)
    if bounds:
        far = method.sample([[-50.0], [50.0]])
        assert bounds[0] <= far.min() and far.max() <= bounds[1]
