"""The benchmark's yardsticks compute what the library does, and its meters measure."""

import json
import math
import time

import pytest
import torch

import pyro_genuq as gq
from experiments.benchmark import (
    engression,
    fresh,
    meters,
    plain,
    scaling,
    scores,
    steps,
    workloads,
)
from experiments.benchmark.__main__ import main
from experiments.benchmark.findings import Target

CPU = torch.device("cpu")


@pytest.mark.parametrize(("name", "yardstick"), [("genuq", plain.Twin), ("random", plain.Literal)])
def test_plain_torch_gives_the_librarys_loss_and_gradients(name, yardstick):
    u, v = workloads.fields(5, 16)
    u, v = 3 * u + 1, 7 * v - 2  # so that a slip in the units would show
    method = steps.built(steps.METHODS[name], u, v)
    rival = yardstick(method)
    torch.manual_seed(1)
    ours = method.loss(method.model, method.guide)(u, v)
    torch.manual_seed(1)
    theirs = rival(*plain.normalized(method, u, v))
    torch.testing.assert_close(theirs, ours, rtol=1e-4, atol=0)
    (ours + theirs).backward()
    for own, copy in ((method.net, rival.net), (method.hyper.generators[0], rival.generator)):
        first, second = (torch.cat([p.grad.flatten() for p in m.parameters()]) for m in (own, copy))
        assert (first - second).norm() < 0.01 * first.norm()


def test_the_plain_loop_learns():
    u, v = workloads.fields(16, 16)
    method = steps.built(steps.METHODS["genuq"], u, v)
    twin, (x, y) = plain.Twin(method), plain.normalized(method, u, v)
    before = twin(x, y).item()
    plain.fit(twin, x, y, epochs=10, batch_size=8)
    assert twin(x, y).item() < 0.9 * before


def test_peers_compute_our_energy_score_unless_they_are_said_to_differ():
    draws, y = torch.randn(6, 4, 5), torch.randn(4, 5)
    ours = gq.scores.energy_score(draws, y).mean().item()
    for name, scorer in scores.energy_scorers().items():
        agrees = scorer.forward(draws, y)().mean().item() == pytest.approx(ours, rel=1e-5)
        assert agrees != bool(scorer.differs), name
        assert scorer.both_ways(draws, y)()[0].abs().sum() > 0
    assert not draws.requires_grad


def test_every_interface_runs_and_takes_its_size():
    size = workloads.Size(examples=3, points=8, draws=40)
    found = [*workloads.of_method("genuq", gq.GenUQ, CPU), *workloads.of_scores(CPU)]
    results = {each.interface: each.call(size)() for each in found}
    assert results["sample"].shape == results["Predictive"]["y"].shape == (40, 3, 8)
    assert results["crps"].shape == (3, 8) and len(results["fit"].validation) == 1


def test_growth_is_held_to_its_bound():
    figures = {"usual": {"ms": 2, "MB": 1}, "points": {"ms": 26, "MB": 9}}
    rows = {"slow": scaling.relative(figures), "fast": {"points": 3}, "flat": {}}
    [worst] = scaling.targets(rows, "points")
    assert worst.value == 13 and not worst.met and worst.title.endswith("slow")
    unreached = Target("time", math.inf, "<=", 0.5)
    assert "not reached" in str(unreached) and unreached.record()["value"] is None


def test_calls_take_turns_and_pauses_do_not_count(monkeypatch):
    now, order = [0.0], []
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def spend(name, seconds):
        order.append(name)
        now[0] += seconds

    costs = iter([1, 50, 2])
    calls = {"a": lambda: spend("a", next(costs)), "b": lambda: spend("b", 3)}
    assert meters.interleaved(calls, rounds=3) == {"a": 2000, "b": 3000}
    assert "".join(order) == "abbaab"
    watch = meters.Stopwatch()
    spend("counted", 1)
    with watch.paused():
        spend("not counted", 5)
    assert watch.seconds() == 1


def test_memory_is_the_peak_and_not_the_sum():
    def call():
        for _ in range(3):
            torch.empty(10**6) + 1

    assert meters.peak_megabytes(call, CPU) == pytest.approx(8, rel=0.01)


def test_a_fresh_process_has_a_peak_of_its_own_and_reports_failure():
    outcome = fresh.call("math:hypot", 3, 4)
    assert outcome.result == 5 and 0 < outcome.gigabytes < 0.1  # this process holds torch
    with pytest.raises(RuntimeError, match="ValueError"):
        fresh.call("math:sqrt", -1)


def test_a_race_ends_at_its_goal_or_at_its_time_limit():
    x = torch.randn(80, 2)
    race = engression.Race(x, 100 * (x + 0.1 * torch.randn(80, 2)), *torch.arange(80).split(50))
    goal, seconds = race.theirs(epochs=20)
    assert 0.2 < goal < 3 and seconds > 0  # in standardised units
    score, seconds = race.ours(goal / 2, seed=0, limit=math.inf)
    assert score <= goal / 2 and seconds > 0
    assert race.ours(0, seed=0, limit=0)[0] > score  # cut off after one epoch


def test_the_command_writes_its_figures_and_skips_what_it_cannot_run(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(scores, "SHAPES", {(4, 3, 5): 1.0})
    monkeypatch.setattr(scores, "SECONDS", 0)
    monkeypatch.setattr("experiments.benchmark.findings.find_spec", lambda name: None)
    main(["--out", str(tmp_path), "--repeats", "1", "--parts", "scores", "engression", "pinn"])
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    rows = metrics["scores"]["tables"]["Energy score, forward and backward, 4 × 3 × 5"]
    [target] = metrics["scores"]["targets"].values()
    fastest = min(row["ms"] for name, row in rows.items() if name.startswith("pyro"))
    assert len(rows) == 3 and target["value"] == fastest / rows["ours"]["ms"]
    assert "--data" in metrics["engression"]["notes"][0]
    assert "Skipped deepxde" in capsys.readouterr().out
