"""A training step: the same by every way, on its own device, and with no wait for the host."""

import copy
import traceback

import pyro
import pytest
import torch
from pyro.infer import Predictive, Trace_ELBO, TraceMeanField_ELBO
from second_device import DEVICE, SecondDevice
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, TensorDataset

import pyro_genuq as gq
from models import burgers
from pyro_genuq.infer.broadcast import Broadcast
from pyro_genuq.infer.split_stack import SplitStack
from pyro_genuq.training.schedules import SCHEDULES, descend
from pyro_genuq.training.step import Step

KINDS = [
    gq.GenUQ,
    gq.Deterministic,
    gq.MeanField,
    gq.FullCovariance,
    gq.Flow,
    gq.Dropout,
    gq.NoiseInput,
]
NETS = {
    "mlp": lambda: gq.nets.MLP(12, 12, (8, 8), bins=4),
    "mor_physics": lambda: gq.nets.MORPhysics(width=8, depth=2),
    "conv": lambda: gq.nets.ConvNet(1, widths=(4, 4)),
    "sites": lambda: gq.nets.SiteNet((12,), width=4),
    "mesh": lambda: gq.nets.PODDeepONet(
        torch.linspace(0, 1, 12), boundary=lambda p: p[:, 0], width=8, training_points=6
    ),
}
gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def data(count=24):
    x = torch.randn(count, 12).cumsum(1)
    return x, 3 * x.tanh() * torch.rand(count, 1) * torch.arange(12) + 1


def built(kind, net, x, y, **settings):
    method = kind(NETS[net](), **settings).to(x.device)
    method.normalize(x, y)
    method.prepared(x)
    return method


def value_and_grads(function, module):
    torch.manual_seed(1)
    value = function()
    own = [p for p in module.parameters() if p.requires_grad and p.numel()]
    return value, torch.autograd.grad(value, own, materialize_grads=True)


@pytest.mark.parametrize("net", NETS)
@pytest.mark.parametrize("kind", [gq.GenUQ, gq.Deterministic])
def test_the_shortcut_is_the_loss_of_the_pyro_model(kind, net):
    x, y = data()
    y[0, 3], x[1, 4] = torch.nan, torch.nan
    method = built(kind, net, x, y)
    bound = method.loss(method.model, method.guide)
    assert method.shortcut(method.loss, method.model, method.guide)
    found = value_and_grads(lambda: bound(x, y), method)
    plain = value_and_grads(
        lambda: method.loss.differentiable_loss(method.model, method.guide, x, y), method
    )
    torch.testing.assert_close(found, plain, rtol=2e-3, atol=2e-3)


def test_handlers_and_subclasses_are_not_cut_short():
    class Doubled(gq.GenUQ):
        def model(self, x, y=None):
            with pyro.poutine.scale(scale=2):
                return super().model(x, y)

    x, y = data()
    method = built(gq.GenUQ, "mlp", x, y)
    twin = copy.deepcopy(method)
    twin.__class__ = Doubled
    once, twice = (
        value_and_grads(lambda m=m: m.loss(m.model, m.guide)(x, y), m)[0] for m in (method, twin)
    )
    with pyro.poutine.scale(scale=3):
        thrice = value_and_grads(lambda: method.loss(method.model, method.guide)(x, y), method)[0]
    torch.testing.assert_close((twice, thrice), (2 * once, 3 * once), rtol=1e-4, atol=0)


@pytest.mark.parametrize("name", ["mean_field", "flow", "pinn"])
def test_the_elbo_is_pyros(name):
    if name == "pinn":
        method, given, elbo = gq.BayesianPINN(burgers.problem(), hidden=(4,)), (), Trace_ELBO()
    else:
        x, y = data()
        method = built(gq.MeanField if name == "mean_field" else gq.Flow, "mlp", x, y)
        given, elbo = (x[:8], y[:8]), TraceMeanField_ELBO(max_plate_nesting=1)
    found, expected = (
        value_and_grads(
            lambda e=e: e.differentiable_loss(method.model, method.guide, *given), method
        )
        for e in (method.loss, elbo)
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("points", [4, 80])
def test_broadcasting_scattered_weights_is_the_network_under_each_draw(seed, points):
    torch.manual_seed(seed)
    net = gq.nets.MORPhysics(width=16, depth=3).double()
    method, x = gq.GenUQ(net, weights="random", fraction=0.01), torch.randn(3, points).double()
    runner = (method.prepared(x), method._runner)[1]
    offsets = 0.3 * torch.randn(2, 3, len(method.positions)).double()
    route = runner.route(x)
    assert isinstance(route, Broadcast)
    assert any(isinstance(forward, SplitStack) for forward in route.forwards.values())
    found, expected = (
        value_and_grads(lambda way=way: way(x, offsets).sin().sum(), net)
        for way in (route, runner._one_by_one)
    )
    torch.testing.assert_close(found, expected)


def test_only_known_networks_broadcast():
    class Gated(gq.nets.MLP):
        def forward(self, x):
            outputs = super().forward(x)
            return outputs + 0 * outputs.softmax(1)

    x, hooked = torch.randn(4, 3), gq.nets.MLP(3, 2)
    hooked.layers.register_forward_hook(lambda *_: None)
    plain = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2))
    for net, broadcasts in ((plain, True), (Gated(3, 2), False), (hooked, False)):
        method = gq.GenUQ(net)
        method.prepared(x)
        assert isinstance(method._runner.route(x), Broadcast) == broadcasts


@pytest.mark.parametrize("kind", [gq.Dropout, gq.NoiseInput, gq.MeanField])
def test_predictive_gives_the_same_draws_in_blocks(kind, monkeypatch):
    x, y = data(5)
    method, draws = built(kind, "mor_physics", x, y), []
    for block in (2**23, 1000, 1):
        monkeypatch.setattr("pyro_genuq.methods.capacity._BLOCK", block)
        torch.manual_seed(1)
        draws.append(Predictive(method.model, guide=method.guide, num_samples=3, parallel=True)(x))
    torch.testing.assert_close(draws[1:], draws[:1] * 2, rtol=1e-4, atol=1e-4)


def test_a_later_hook_or_layer_is_heeded():
    net, x = nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 4)), torch.randn(5, 3)
    method = gq.GenUQ(net).eval()
    method.sample(x, 2)
    with net.register_forward_hook(lambda layer, given, output: output.softmax(1)):
        torch.testing.assert_close(method.sample(x, 2).sum(2), torch.ones(2, 5))
    net.append(nn.Softmax(1))
    torch.testing.assert_close(method.sample(x, 2).sum(2), torch.ones(2, 5))


@pytest.mark.parametrize("fraction", [0.02, 0.3])
@pytest.mark.parametrize("net", ["mlp", "mor_physics"])
def test_scattered_weights_train_under_autocast(net, fraction):
    x, y = data()
    method = built(gq.GenUQ, net, x, y, weights="random", fraction=fraction)
    loss = method.loss(method.model, method.guide)
    expected = value_and_grads(lambda: loss(x, y), method)[0]
    found = value_and_grads(torch.autocast("cpu", torch.bfloat16)(lambda: loss(x, y)), method)[0]
    torch.testing.assert_close(found, expected, rtol=0.05, atol=0)


def test_a_flow_meets_a_gap_that_its_first_pass_dropped():
    x, y = torch.randn(127, 3), torch.randn(127, 2)
    y[5, 0] = torch.nan
    for seed in range(5):
        loader = DataLoader(TensorDataset(x, y), 64, shuffle=True, drop_last=True)
        flow = gq.Flow(gq.nets.MLP(3, 2, (8,)))
        assert not gq.fit(flow, loader, validation=0, epochs=3, seed=seed).diverged


@pytest.mark.parametrize(("net", "still"), [("mor_physics", 4), ("mlp", 0)])
def test_noise_on_several_heads_waits_for_the_mean(net, still, monkeypatch):
    x, y = data(32)
    method, moved, plain = built(gq.GenUQ, net, x, y), [], Step.__call__
    start = copy.deepcopy(method.hyper.state_dict())

    def watched(*args):
        loss = plain(*args)
        moved.append(any(not v.equal(start[k]) for k, v in method.hyper.state_dict().items()))
        return loss

    monkeypatch.setattr(Step, "__call__", watched)
    gq.fit(method, x, y, validation=0, epochs=10, batch_size=16)
    assert moved == [False] * still + [True] * (20 - still)


class Waits(TorchDispatchMode):
    """Notes the operations that would make the host wait for a GPU."""

    names = ("_local_scalar_dense", "nonzero", "_linalg_check_errors", "unique", "masked_select")

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if any(name in function.__name__ for name in self.names):
            frames = [f for f in traceback.extract_stack() if "pyro_genuq" in f.filename]
            self.found.append(f"{function} {frames[-1].name if frames else ''}")
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("net", NETS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_step_stays_on_its_device_and_never_waits(kind, net, monkeypatch):
    def in_place(values, dtype=None, device=None, plain=torch.as_tensor):
        return plain(values, dtype=dtype, device=device or getattr(values, "device", None))

    monkeypatch.setattr(
        torch, "as_tensor", in_place
    )  # it would move a tensor to the default device
    x, y = data()
    method = built(kind, net, x, y)
    method.complete_targets, loss = True, method.loss(method.model, method.guide)
    optimizers = SCHEDULES["auto"].optimizers([p for p in loss.parameters() if p.requires_grad])
    with pyro.validation_enabled(False):
        loss(x, y).backward()
        descend(optimizers, 1e-3)
        # A tensor that is made without its device now lands on another one.
        with torch.device("meta"), Waits() as waits:
            value = loss(x, y)
            value.backward()
    assert value.is_cpu and value.isfinite() and not waits.found


@pytest.mark.parametrize("kind", [gq.PINN, gq.BayesianPINN])
def test_a_neural_solvers_step_never_waits(kind):
    solver = kind(burgers.inverse(10), hidden=(4,))
    loss = solver.loss(solver.model, solver.guide)
    with pyro.validation_enabled(False):
        loss()
        with Waits() as waits:
            loss().backward()
    assert not waits.found


def test_the_pretended_device_notices_a_stray_tensor():
    class Stray(nn.Linear):
        def forward(self, x):
            return super().forward(x) + torch.ones(2)

    with SecondDevice() as device:
        gq.Deterministic(Stray(3, 2)).to(DEVICE).sample(torch.ones(4, 3), 1)
    assert any(fault.endswith(" add") for fault in device.faults)


@pytest.mark.parametrize("kind", [*KINDS, gq.Ridge])
def test_a_method_follows_its_data_to_another_device(kind):
    method = kind() if kind is gq.Ridge else kind(NETS["mlp"]())
    with SecondDevice() as device:
        x, y = (values.to(DEVICE) for values in data(40))
        y[0, 3] = torch.nan
        gq.fit(method, x, y, epochs=1, calibrate=kind is gq.GenUQ)
        draws = method.sample(x.cpu(), 40)
        found = gq.scores.crps(draws, y.cpu()), gq.diagnostics.coverage(draws, y, 0.5)
        assert {values.device for values in (draws, *found)} == {DEVICE}
        gq.compare({"it": method}, x[:4], y[:4], num_samples=40, level=0.5)
    assert not device.faults


@pytest.mark.filterwarnings("ignore::pyro_genuq.UnresolvedWarning")
@pytest.mark.parametrize("size", [{"inducing_points": 30}, {"budget": 400}])
def test_a_solver_runs_on_another_device(size):
    with SecondDevice() as device:
        solver = gq.QEP(burgers.problem(), **size)
        gq.fit(solver, device=DEVICE, seed=0)
        assert solver.sample([[0.5, 0.5]], 3).device == DEVICE
    assert not device.faults


@gpu
@pytest.mark.parametrize("net", NETS)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_a_step_on_a_gpu_never_waits(kind, net, monkeypatch):
    x, y = (values.cuda() for values in data(50))
    steps, plain = [], Step.__call__

    def watched(*args):
        torch.cuda.set_sync_debug_mode("error" if steps else "default")
        try:
            steps.append(plain(*args))
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return steps[-1]

    monkeypatch.setattr(Step, "__call__", watched)
    gq.fit(built(kind, net, x, y), x, y, validation=0, epochs=2, batch_size=16, seed=0)
    assert len(steps) == 8 and all(loss.is_cuda and loss.isfinite() for loss in steps)
