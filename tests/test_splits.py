import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, TensorDataset

import pyro_genuq as gq
from pyro_genuq.training.splits import Split


def wandering(count, columns):
    values = torch.randn(count, columns)
    for row in range(1, count):
        values[row] += 0.9 * values[row - 1]
    return values


def windows(length, stride, count=300, channels=1):
    """Of white noise, so that only the copies give the order away."""
    return torch.randn(length + stride * (count - 1), channels).unfold(0, length, stride)


def automatic(x, y):
    return Split.of("auto", len(x), x, y)


@given(st.integers(2, 12), st.integers(1, 4), st.booleans(), st.sampled_from([1, 10]))
def test_no_training_window_shares_a_value_with_a_held_out_one(steps, stride, last, members):
    torch.manual_seed(0)
    x = windows(steps * stride, stride, channels=2)
    x = x.mT if last else x
    split = automatic(x, torch.randn(len(x)))
    assert (split.kind, split.gap) == ("blocks", steps - 1)
    for train, held in split.folds(None, members):
        assert not torch.isin(x[train].double().sum(0), x[held]).any()
        assert (train[:, None] - held).abs().min() == steps and len(train) > len(x) / 2


def test_rounded_windows_overlap_and_rounded_seasons_do_not():
    assert automatic(torch.randn(300, 3), (5 * windows(30, 5)[:, 0]).round()).gap == 5
    days = (20 * torch.linspace(0, 6, 300).sin()[:, None] + 3 * torch.randn(300, 50)).round()
    split = automatic(days, torch.randn(300))
    assert (split.kind, split.gap) == ("blocks", 0)


def sorted_tables():
    x = torch.randn(300, 4)
    y = x.sum(1)
    design = torch.cartesian_prod(*[torch.linspace(0, 1, n) for n in (4, 5, 15)])
    sweep = torch.linspace(1, 2, 300)[:, None] * torch.linspace(0, 3, 40).sin()
    by_column, by_output = x[:, 0].argsort(), y.argsort()
    return {
        "shuffled": (x, y),
        "by a column": (x[by_column], y[by_column]),
        "by the output": (x[by_output] + y[by_output, None], y[by_output]),
        "factorial": (design, design.sum(1).exp()),
        "one input": (design[:, 2].sort().values[:, None], wandering(300, 1)),
        "a sweep of fields": (sweep, sweep**2),
    }


@pytest.mark.parametrize("name", sorted_tables())
def test_a_sorted_table_is_split_at_random(name):
    assert automatic(*sorted_tables()[name]).kind == "random"


def test_a_series_is_split_in_blocks_through_a_shuffling_loader_too():
    x = wandering(200, 3)
    loader = DataLoader(TensorDataset(x, x[:, 0]), 50, shuffle=True)
    history = gq.fit(gq.GenUQ(gq.nets.MLP(3, (), (4,))), loader, epochs=1)
    assert history.split == "in blocks"


@given(st.lists(st.sampled_from("abcdefghijklmnop"), min_size=30, max_size=80), st.integers(1, 12))
def test_a_group_is_never_on_both_sides(labels, members):
    labels, rows = np.array([*labels, "y", "z"]), torch.zeros(1, 1)
    for train, held in Split.of(labels, len(labels), rows, rows).folds(None, members):
        assert len(held) and not set(labels[train.numpy()]) & set(labels[held.numpy()])
        assert sorted([*train.tolist(), *held.tolist()]) == list(range(len(labels)))


def test_last_holds_out_the_end_and_ten_members_hold_out_each_row_twice():
    x = torch.randn(100, 2)
    assert sorted(Split.of("last", 100, x, x).folds(0.1, 1)[0][1].tolist()) == list(range(90, 100))
    folds = Split.of("random", 100, x, x).folds(None, 10)
    assert (torch.cat([held for _, held in folds]).bincount() == 2).all()


def test_readings_that_share_a_days_inputs_are_split_in_blocks():
    assert automatic(torch.randn(40, 3).repeat_interleave(8, 0), torch.randn(320)).kind == "blocks"


def test_a_later_fit_holds_out_only_what_the_weights_have_not_seen():
    method, x, y = gq.GenUQ(gq.nets.MLP(1, 1, (4,))), torch.randn(100, 1), torch.randn(100, 1)
    gq.fit(method, x, y, epochs=1, seed=0)
    ensemble = gq.Ensemble(method, 2)
    gq.fit(ensemble, x.flip(0), y.flip(0), epochs=1, seed=1)
    for member in ensemble.members:
        assert set(member.spared_examples.tolist()) == set(method.spared_examples.tolist())
    gq.fit(method, x, y, validation=0, epochs=1)
    with pytest.warns(gq.CalibrationWarning, match="earlier fit trained on all"):
        assert not gq.fit(method, x, y, epochs=1).validation


def test_rows_without_targets_are_not_held_out_and_few_rows_are_reported():
    x, y = torch.randn(30, 1), torch.randn(30, 1)
    y[15:] = torch.nan
    with pytest.warns(gq.CalibrationWarning, match="rests on 5 held-out"):
        history = gq.fit(gq.GenUQ(gq.nets.MLP(1, 1)), x, y, split="last", epochs=1)
    assert history.validation[0] > 0


def test_near_copies_need_groups_for_honest_intervals():
    def coverage(grouped, seed):
        torch.manual_seed(seed)
        x, y = torch.randn(500, 20), torch.randn(500)
        *copies, groups = (v[:100].repeat_interleave(4, 0) for v in (x, y, torch.arange(500)))
        method = gq.GenUQ(gq.nets.MLP(20, (), (32,)), num_particles=4)
        split = groups if grouped else "random"
        options = {"epochs": 15, "learning_rate": 1e-2}
        gq.fit(method, *copies, split=split, validation=0.4, seed=seed, **options)
        return gq.diagnostics.coverage(method.sample(x[100:], 200), y[100:], 0.9)

    # Forty held-out groups leave one fit's coverage uncertain by about 0.05.
    honest, leaky = (sum(coverage(way, seed) for seed in range(3)) / 3 for way in (True, False))
    assert honest > 0.8 and honest > leaky + 0.03


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": "sorted"}, "Unknown split"),
        ({"split": [1, 2]}, "one label for each"),
        ({"split": [7] * 30}, "leaves none"),
        ({"split": "last", "validation": 0}, "Leave it out"),
    ],
)
def test_a_bad_split_is_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        gq.fit(gq.GenUQ(gq.nets.MLP(1, 1)), torch.randn(30, 1), torch.randn(30, 1), **options)
