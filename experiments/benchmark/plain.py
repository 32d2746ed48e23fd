"""GenUQ's loss and training loop in torch alone, as yardsticks for the library.

Each loss starts from a copy of a method's weights, and takes data in normalised units.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap

import pyro_genuq as gq
from pyro_genuq.training.schedules import SCHEDULES, descend
from pyro_genuq.training.weights import Average


class PlainLoss(nn.Module):
    """The summed energy score of a network under generated offsets, in the root mean square."""

    pairs: Tensor

    def __init__(self, method: gq.GenUQ) -> None:
        super().__init__()
        self.net: Any = copy.deepcopy(method.net)
        self.generator = copy.deepcopy(method.hyper.generators[0])
        self.latent_size = method.hyper.latent_size
        self.count, self.beta = method.loss.num_particles, method.loss.beta
        pairs = torch.triu_indices(self.count, self.count, 1, device=method.device)
        self.register_buffer("pairs", pairs)

    def draws(self, x: Tensor, offsets: Tensor) -> Tensor:
        """``(examples, draws, points)``, from offsets of shape ``(examples, draws, weights)``."""
        raise NotImplementedError

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        noise = torch.randn(self.count, len(x), self.latent_size, dtype=x.dtype, device=x.device)
        errors = self.draws(x, self.generator(noise.transpose(0, 1))) - y[:, None]
        centred = errors - errors.detach().mean(1, keepdim=True)
        gram, (i, j) = centred @ centred.mT, self.pairs
        lengths = gram.diagonal(dim1=1, dim2=2)
        gaps = (lengths[:, i] + lengths[:, j] - 2 * gram[:, i, j]).clamp_min(1e-30)
        miss, spread = (s.pow(self.beta / 2).mean(1) for s in (errors.square().sum(2), gaps))
        return (miss - spread / 2).sum() / y.shape[1] ** (self.beta / 2)


class Literal(PlainLoss):
    """The paper as written: one run of the whole network for every example and draw."""

    def __init__(self, method: gq.GenUQ) -> None:
        super().__init__(method)
        self.entries, start = {}, 0
        for name, parameter in self.net.named_parameters():
            own = method.positions - start
            if len(own := own[(own >= 0) & (own < parameter.numel())]):
                self.entries[name] = own
            start += parameter.numel()

    def draws(self, x: Tensor, offsets: Tensor) -> Tensor:
        # Only tensors with a generated entry are copied for each draw. The others stay shared.
        parts = offsets.flatten(0, 1).split([len(own) for own in self.entries.values()], 1)
        weights = {}
        for (name, own), part in zip(self.entries.items(), parts, strict=True):
            base = self.net.get_parameter(name)
            copies = base.flatten().expand(len(part), -1).index_add(1, own, part)
            weights[name] = copies.view(len(part), *base.shape)
        inputs = x.repeat_interleave(self.count, 0)[:, None]
        outputs = vmap(lambda own, u: functional_call(self.net, own, (u,)))(weights, inputs)
        return outputs.reshape(len(x), self.count, -1)


class Twin(PlainLoss):
    """The default GenUQ on a one-channel MOR-Physics network, with its three heads written out."""

    def __init__(self, method: gq.GenUQ) -> None:
        super().__init__(method)
        branches = self.net.h, self.net.g_real, self.net.g_imag
        self.trunks, self.heads = [b[:-1] for b in branches], [b[-1] for b in branches]

    def draws(self, x: Tensor, offsets: Tensor) -> Tensor:
        points = x.shape[1]
        modes = torch.arange(points // 2 + 1, dtype=x.dtype, device=x.device) / 8  # as MORPhysics
        parts = offsets.split([self.net.width, 1] * 3, 2)
        h, real, imaginary = (
            (head.weight + weight) @ trunk(inputs[..., None]).mT + (head.bias + bias)
            for trunk, head, inputs, weight, bias in zip(
                self.trunks, self.heads, (x, modes, modes), parts[::2], parts[1::2], strict=True
            )
        )
        return torch.fft.irfft(torch.complex(real, imaginary) * torch.fft.rfft(h), points)


def normalized(method: gq.GenUQ, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """The data in the method's normalised units."""
    return method.inputs.encode(u), method.outputs.encode(v)


def fit(loss: PlainLoss, x: Tensor, y: Tensor, epochs: int, batch_size: int) -> None:
    """The steps of ``gq.fit``: shuffled batches, and its optimiser, rates and weight averaging."""
    schedule, average = SCHEDULES["auto"], Average(loss)
    optimizers, steps = schedule.optimizers(list(loss.parameters())), len(x) // batch_size
    for epoch in range(epochs):
        batches = torch.randperm(len(x), device=x.device).tensor_split(steps)
        for step, rows in enumerate(batches, epoch * steps):
            (loss(x[rows], y[rows]) / len(rows)).backward()
            descend(optimizers, schedule.learning_rate * schedule.rate(step, epochs * steps))
            average.update()
    average.restore()
