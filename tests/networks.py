"""Networks as strangers write them. Each entry gives a network and the shape of its input."""

import torch
from torch import nn

import pyro_genuq as gq


class Custom(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def two_layers(function, outputs=2):
    return Custom(function, a=nn.Linear(3, 8), b=nn.Linear(8, outputs))


def around(middle):
    return nn.Sequential(nn.Linear(3, 8), middle, nn.Tanh(), nn.Linear(8, 2))


def tied():
    net = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))
    net[2].weight = net[0].weight
    return net


def frozen():
    net = around(nn.Linear(8, 8))
    net[0].requires_grad_(False)
    return net


def convolution():
    layers = nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.GELU(), nn.Conv2d(4, 3, 1)
    return nn.Sequential(*layers)


def lstm():
    parts = {"rnn": nn.LSTM(3, 8, batch_first=True), "head": nn.Linear(8, 2)}
    return Custom(lambda m, x: m.head(m.rnn(x)[0]), **parts)


def time_first():
    parts = {"rnn": nn.GRU(3, 8), "head": nn.Linear(8, 2)}
    return Custom(lambda m, x: m.head(m.rnn(x.transpose(0, 1))[0]).transpose(0, 1), **parts)


def attention():
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    return nn.Sequential(nn.Linear(3, 4), layer, nn.Linear(4, 2))


def spectral():
    def forward(m, x):
        return torch.fft.irfft(torch.fft.rfft(x) * m.modes, 8)

    return Custom(forward, modes=nn.Parameter(torch.randn(5, dtype=torch.cfloat)))


def branching(m, x):
    hidden = m.a(x)
    return m.b(hidden.tanh() if hidden.abs().max() < 1e6 else hidden)


def in_place(m, x):
    x *= 2
    out = m.b(m.a(x).relu_())
    out += x[:, :2]
    return out


NETWORKS = {
    "mlp": (lambda: gq.nets.MLP((2, 3), (2, 1, 2), hidden=(8, 8)), (2, 3)),
    "scalar": (lambda: gq.nets.MLP((), (), hidden=(8,)), ()),
    "mor_physics": (lambda: gq.nets.MORPhysics(width=8, depth=2), (9,)),
    "mor_physics_2d": (lambda: gq.nets.MORPhysics(2, 2, 3, width=8, depth=2), (2, 5, 6)),
    "batch_norm": (lambda: around(nn.BatchNorm1d(8)), (3,)),
    "dropout": (lambda: around(nn.Dropout(0.3)), (3,)),
    "convolution": (convolution, (2, 4, 4)),
    "lstm": (lstm, (4, 3)),
    "time_first": (time_first, (4, 3)),
    "attention": (attention, (4, 3)),
    "in_place": (lambda: two_layers(in_place), (3,)),
    "branching": (lambda: two_layers(branching), (3,)),
    "squeeze": (lambda: two_layers(lambda m, x: m.b(m.a(x).tanh()).squeeze(), 1), (3,)),
    "functional": (lambda: two_layers(lambda m, x: m.a(x) @ m.b.weight.T + m.b.bias), (3,)),
    "lazy": (lambda: nn.Sequential(nn.LazyLinear(8), nn.Tanh(), nn.LazyLinear(2)), (3,)),
    "tied": (tied, (3,)),
    "frozen": (frozen, (3,)),
    "complex": (spectral, (8,)),
}
