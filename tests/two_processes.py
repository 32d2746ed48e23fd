"""The jobs of test_processes.py. Run as a script, it does them all as one process of several."""

import contextlib
import io
import os
import sys
import warnings
from itertools import count
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset

import pyro_genuq as gq
from pyro_genuq.cli import main
from pyro_genuq.training import checkpoint
from pyro_genuq.training.step import Step

SOURCE = torch.Generator().manual_seed(0)
X = torch.randn(41, 3, generator=SOURCE).double()
Y = X[:, :2].sin() + 0.3 * torch.randn(41, 2, generator=SOURCE)
PAIRS = TensorDataset(X, Y)
METHODS = ("GenUQ", "MeanField", "FullCovariance", "Flow", "Dropout", "NoiseInput")


class Stream(IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


def mlp():
    return gq.nets.MLP(3, 2, (6,)).double()


def plain():
    net = mlp()
    net.unused = nn.Parameter(torch.ones(2).double())
    return gq.Deterministic(net)


def narrow_posterior():
    """Its draws are all but equal, so the loss is a function of the batch. The KL term stays."""
    method = gq.MeanField(mlp(), noise=0.3)
    method.normalize(X, Y)
    method.prepared(X)
    method.log_scale.data -= 30
    return method


def shuffling(size, rank):
    generator = torch.Generator().manual_seed(rank)
    return DataLoader(PAIRS, size, shuffle=True, generator=generator)


def sharded(rank, size):
    sampler = DistributedSampler(PAIRS, size, rank) if size > 1 else None
    return DataLoader(PAIRS, 16 // size, sampler=sampler, shuffle=size == 1)


# Fits without noise: how to build the method, and its arguments for a rank and a number of ranks.
EXACT = {
    "uneven": (plain, lambda *_: {"x": X, "y": Y, "batch_size": 7}),
    "empty": (plain, lambda *_: {"x": X[:5], "y": Y[:5], "batch_size": 2, "validation": 0}),
    "kl": (narrow_posterior, lambda *_: {"x": DataLoader(PAIRS, 20), "validation": 0}),
    "ensemble": (lambda: gq.Ensemble(plain(), 2), lambda *_: {"x": DataLoader(PAIRS, 10, True)}),
    "generator": (plain, lambda rank, _: {"x": shuffling(20, rank), "validation": (X[:3], Y[:3])}),
    "sampler": (plain, lambda *ranks: {"x": sharded(*ranks)}),
    "stream": (plain, lambda *_: {"x": Stream(), "batch_size": 20, "validation": Stream()}),
}


def fitted(method, *data, **options):
    history = gq.fit(method, *data, **{"epochs": 2} | options)
    return method.state_dict(), [*history.train, *history.validation, history.spread]


def exact(name, rank=0, size=1, device=None):
    build, arguments = EXACT[name]
    torch.manual_seed(rank)
    # SOAP's bases are arbitrary where a gradient has low rank, which would amplify rounding.
    options = {"schedule": "paper", "learning_rate": 0.1, "calibrate": False, "device": device}
    return fitted(build(), seed=rank, **options, **arguments(rank, size))


def noise(device):
    """What a random layer draws in the steps of a fit."""
    method, draws = plain(), []
    method.net.register_forward_hook(
        lambda *_: draws.append(torch.rand((), device=device).item()) if stepping else None
    )
    stepping, call = [], Step.__call__

    def step(*arguments):
        stepping.append(True)
        loss = call(*arguments)
        stepping.clear()
        return loss

    with mock.patch.object(Step, "__call__", step):
        fitted(method, X, Y, seed=0, device=device)
    return draws


def shuffled(device):
    """The first input of each example in this rank's steps on a stream that shuffles in parts."""

    class Shuffled(IterableDataset):
        def __iter__(self):
            for part in torch.arange(40).split(8):
                yield from (PAIRS[row] for row in part[torch.randperm(8)])

    seen, call = [], Step.__call__

    def step(self, batches, *rest):
        seen.extend(batches[0][0][:, 0].tolist())
        return call(self, batches, *rest)

    with mock.patch.object(Step, "__call__", step):
        fitted(plain(), Shuffled(), validation=0, batch_size=4, epochs=1, device=device)
    return seen


def resumed(rank, device):
    """An unbroken fit, and one that is stopped in its third epoch. Each rank has its own disk."""

    def job(name):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)).double()
        method = gq.GenUQ(net, num_particles=2)
        return fitted(method, X, Y, epochs=5, checkpoint=f"{name}{rank}", device=device)

    steps, call = count(), Step.__call__

    def step(*arguments):
        if next(steps) == 5:
            raise KeyboardInterrupt
        return call(*arguments)

    whole = job("whole")
    with (
        mock.patch.object(checkpoint, "_PAUSE", -1e9),
        mock.patch.object(checkpoint.Stage, "is_due", lambda _: True),
        mock.patch.object(Step, "__call__", step),
    ):
        with contextlib.suppress(KeyboardInterrupt):
            job("broken")
        return whole, job("broken"), next(steps)


def refusal(method, *data, **options):
    try:
        fitted(method, *data, **options)
    except ValueError as error:
        return str(error)
    return ""


def command(line):
    said = io.StringIO()
    with contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
        return main(line.split()), said.getvalue()


def everything(rank, size, device):
    found = {name: exact(name, rank, size, device) for name in EXACT}
    torch.manual_seed(100 + rank)
    unseeded = {name: getattr(gq, name)(mlp()) for name in METHODS}
    unseeded["Ensemble"] = gq.Ensemble([gq.GenUQ(mlp(), weights="random"), gq.Ridge()])
    found["methods"] = {
        name: fitted(method, X, Y, epochs=1, device=device) for name, method in unseeded.items()
    }
    found |= {"noise": noise(device), "resumed": resumed(rank, device)}
    found["shuffled"] = shuffled(device)
    halves = DataLoader(PAIRS, 8, sampler=range(rank, 40, 2))
    found["refusals"] = [
        refusal(plain(), X + rank, Y),
        refusal(plain(), X.roll(rank, 0), Y.roll(rank, 0)),
        refusal(plain(), halves, validation=0),
        refusal(plain(), X, Y, split=torch.arange(41) // (2 + rank)),
        refusal(plain(), X, Y, epochs=1 + rank),
        refusal(gq.GenUQ(mlp()) if rank else plain(), X, Y),
        refusal(plain(), X, Y / (1 - rank)),
    ]
    torch.manual_seed(rank)
    found["own"] = fitted(plain(), X + rank, Y, epochs=1 + rank, distributed=False)
    np.savez(f"data{rank}.npz", u=X, v=Y)
    line = f"data{rank}.npz --inputs u --outputs v --epochs 1 --ensemble 1 --device {device}"
    found["commands"] = [command(f"fit {line} --out model{rank}") for _ in range(2)]
    return found


if __name__ == "__main__":
    warnings.simplefilter("error")
    warnings.simplefilter("ignore", gq.CalibrationWarning)
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    torch.save(everything(rank, size, sys.argv[1]), Path(f"found{rank}.pt"))
