import os
from itertools import count

import pytest
import torch
from torch import nn

import pyro_genuq as gq
from pyro_genuq.training import checkpoint
from pyro_genuq.training import step as stepping


def mlp():
    return gq.nets.MLP(3, 2, (16,))


def with_batch_norm():
    return nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 2))


@pytest.fixture
def interrupt(monkeypatch):
    """Saves after every epoch, and raises as Ctrl-C does at each of the given steps."""
    monkeypatch.setattr(checkpoint.Stage, "is_due", lambda self: True)
    monkeypatch.setattr(os, "fsync", lambda _: None)  # hundreds of saves would wait for the disk
    descend = stepping.descend

    def at(*steps):
        taken = count()

        def step(*arguments):
            if next(taken) in steps:
                raise KeyboardInterrupt
            descend(*arguments)

        monkeypatch.setattr(stepping, "descend", step)

    return at


def until_done(job):
    for attempt in count():
        torch.manual_seed(100 + attempt if attempt else 0)  # a new process has other random numbers
        try:
            return job(), attempt
        except KeyboardInterrupt:
            continue


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (lambda: gq.GenUQ(with_batch_norm()), {"epochs": 10}),
        (lambda: gq.Ensemble(gq.GenUQ(mlp()), 3), {"epochs": 10}),
        (lambda: gq.Flow(mlp()), {"epochs": 10}),
        (lambda: gq.MeanField(mlp()), {"epochs": 10, "schedule": "paper"}),
        (lambda: gq.Deterministic(mlp()), {"batch_size": 2, "learning_rate": 0.02}),
    ],
)
def test_a_resumed_fit_ends_with_the_same_weights(build, options, interrupt, tmp_path):
    x, y = torch.randn(50, 3), torch.randn(50, 2)

    def job(name):
        method = build()
        return method, gq.fit(method, x, y, checkpoint=tmp_path / name, **options)

    (whole, history), _ = until_done(lambda: job("whole"))
    steps = len(history.train) * (3 if "epochs" in options else 20)
    interrupt(steps // 4, steps // 2, steps - 1)
    (resumed, again), breaks = until_done(lambda: job("broken"))
    assert breaks >= 3 and (again.train, again.spread) == (history.train, history.spread)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), atol=0, rtol=0)


def test_a_resumed_choice_is_the_same(interrupt, tmp_path):
    x = torch.randn(60, 2)
    options = {"epochs": 4, "ensemble": 2, "ridge": False, "seed": 1}
    whole = gq.auto_fit(x, x.prod(1), **options)
    interrupt(5, 20, 36)
    resumed, breaks = until_done(
        lambda: gq.auto_fit(x, x.prod(1), checkpoint=tmp_path / "c", **options)
    )
    assert breaks == 3 and resumed.notes == whole.notes
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), atol=0, rtol=0)


def test_another_jobs_file_is_refused_and_kept(tmp_path):
    x, y, path = torch.randn(30, 3), torch.randn(30, 2), tmp_path / "checkpoint"
    gq.fit(gq.GenUQ(mlp()), x, y, epochs=1, checkpoint=path, seed=0)
    for targets, options in ((y + 1, {}), (y, {"seed": 1}), (y, {"epochs": 2})):
        with pytest.raises(ValueError, match="other data, settings or seed"):
            gq.fit(gq.GenUQ(mlp()), x, targets, checkpoint=path, **{"epochs": 1} | options)
    gq.save(gq.GenUQ(mlp()), path)
    with pytest.raises(ValueError, match="not a checkpoint"):
        gq.fit(gq.GenUQ(mlp()), x, y, checkpoint=path)
    assert isinstance(gq.load(path), gq.GenUQ)
