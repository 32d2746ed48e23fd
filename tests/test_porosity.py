"""The porous bar's simulator, the measures of failure, and the experiment."""

import itertools
import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from experiments import failure
from experiments import porosity as experiment
from models import porosity


@given(st.integers(0, 2**16))
def test_layers_in_series_and_in_parallel_have_their_closed_forms(seed):
    k = np.random.default_rng(seed).uniform(0.01, 1, 5)
    strain, stress = porosity.stretch(np.tile(k, (2, 3, 1)))
    assert stress == pytest.approx(1 / np.mean(1 / k))
    np.testing.assert_allclose(strain, np.tile(stress / k, (2, 3, 1)))
    strain, stress = porosity.stretch(np.tile(k[:, None, None], (1, 3, 4)))
    assert stress == pytest.approx(k.mean())
    np.testing.assert_allclose(strain, 1)


def test_the_lattice_matches_a_dense_solve():
    k = np.random.default_rng(0).uniform(0.01, 1, (2, 3, 4))
    nodes = list(np.ndindex(k.shape))
    first, last = (2 * k.ravel() * [node[2] == end for node in nodes] for end in (0, 3))
    matrix = np.diag(first + last)
    for (i, a), (j, b) in itertools.permutations(enumerate(nodes), 2):
        if np.abs(np.subtract(a, b)).sum() == 1:
            matrix[i, [i, j]] += np.array([2, -2]) / (1 / k[a] + 1 / k[b])
    assert porosity.stretch(k)[1] == pytest.approx(first @ np.linalg.solve(matrix, 4 * last) / 6)


def test_the_pores_are_a_threshold_of_the_stated_gaussian_field():
    modes, gaps = porosity._modes(12), np.subtract.outer(range(12), range(12))
    np.testing.assert_allclose(modes @ modes.T, np.exp(-(gaps**2) / 4.5), atol=1e-12)
    rng = np.random.default_rng(0)
    assert np.mean([porosity.pores(rng) for _ in range(200)]) == pytest.approx(0.0312, abs=0.002)


@pytest.mark.parametrize("larger", [6, 17])
def test_the_bar_breaks_across_at_the_larger_of_two_pores(larger):
    pores = np.zeros((6, 6, 24))
    pores[2:4, 2:4, [6, 17]] = pores[1, 2:4, larger] = 1
    damage = porosity.damage(pores)
    assert failure.place(torch.tensor(damage)) == larger
    assert np.median(damage[..., larger]) > 0.9 and damage[..., 23 - larger].mean() < 0.3
    assert 0 <= damage.min() <= damage.max() <= 1


def test_the_simulator_is_the_one_behind_the_published_figures():
    assert [field.sum() for field in porosity.pair(0)] == pytest.approx([244.41, 411.422], rel=1e-5)


def test_best_of_n_has_its_closed_form_for_blind_guesses():
    fields = torch.eye(40)[:, None, None]
    found = failure.scores(
        lambda u, count: fields[torch.randint(40, (count, 1))], fields[2:38], fields[2:38]
    )
    for n in (1, 4, 16):
        assert found[f"accuracy_{n}"] == pytest.approx(1 - (35 / 40) ** n, abs=0.04)
        assert found[f"l2_{n}"] == pytest.approx(2**0.5 * (39 / 40) ** n, abs=0.08)


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(experiment, "SHAPE", (4, 4, 12))
    monkeypatch.setattr(experiment, "SAMPLES", 20)

    def metrics(*arguments):
        experiment.main(
            ["--out", str(tmp_path), "--cache", str(tmp_path), "--epochs", "1", *arguments]
        )
        return json.loads((tmp_path / "metrics.json").read_text())

    return metrics


def test_the_experiment_scores_both_methods_and_the_blind_guess(run, tmp_path):
    found = run()
    assert found["deterministic"]["accuracy_1"] == found["deterministic"]["accuracy_256"]
    assert all(
        found[name]["l2_256"] < found[name]["l2_1"] for name in ("genuq", "random_training_output")
    )
    assert (tmp_path / "figure_7.png").exists()


def test_own_arrays_may_have_the_bar_along_any_axis(run, tmp_path):
    u, v, scores = *np.random.default_rng(0).random((2, 12, 3, 4, 9)), []
    for axis in (1, 3):
        np.savez(tmp_path / "own.npz", a=np.moveaxis(u, 3, axis), v=50 * np.moveaxis(v, 3, axis))
        found = run("--data", str(tmp_path / "own.npz"), "--inputs", "a", "--methods", "genuq")
        scores.append(found["genuq"]["crps"])
    assert scores[0] == pytest.approx(scores[1], rel=1e-3)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": np.ones(3)}, "it holds ['a']"),
        ({"u": np.ones((12, 3)), "v": np.ones((12, 3))}, "(examples, x, y, z)"),
        ({"u": np.ones((12, 2, 2, 4)), "v": np.zeros((12, 2, 2, 4))}, "no damage"),
        ({"u": np.array([{}]), "v": np.ones(1)}, "Object arrays"),
        (None, "not a zip file"),
    ],
)
def test_a_bad_file_is_named(arrays, message, run, tmp_path, capsys):
    path = tmp_path / "own.npz"
    path.write_text("u,v\n") if arrays is None else np.savez(path, **arrays)
    with pytest.raises(SystemExit):
        run("--data", str(path))
    assert message in capsys.readouterr().err
