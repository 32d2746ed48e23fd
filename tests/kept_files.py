"""The files in ``files/``, which every later release must open.

``python -m tests.kept_files`` writes those that are missing, with what they predict. It replaces
none: for a new format, add files under new names.
"""

import json
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch

import pyro_genuq as gq
from pyro_genuq import nets, pde
from pyro_genuq.training.checkpoint import Stage

FOLDER = Path(__file__).parent / "files"
EXPECTED = FOLDER / "predictions.json"
# Multiples of 1/64, so that every machine computes the same bits.
X = (torch.arange(48 * 8).reshape(48, 8) ** 2 % 61 - 30) / 16
Y = 3 + X.roll(1, 1) / 2 + X.flip(0) / 4
POINTS = torch.tensor([[0.1], [0.5], [0.9], [0.999]], dtype=torch.float64)


def mlp():
    return nets.MLP(8, 8, hidden=(6,))


def genuq(net):
    return gq.GenUQ(net, latent_size=2, widths=(4,))


def boundary_layer(width):
    ends = pde.Condition(lambda s: s.u - s.x)
    return pde.Problem(pde.Box(x=(0, 1)), lambda s: width * s.u_xx - s.u_x, [ends])


METHODS = {
    "genuq": lambda: genuq(mlp()),
    "mean_field": lambda: gq.MeanField(mlp()),
    "full_covariance": lambda: gq.FullCovariance(mlp()),
    "flow": lambda: gq.Flow(mlp(), rank=2, transforms=1),
    "dropout": lambda: gq.Dropout(mlp()),
    "noise_input": lambda: gq.NoiseInput(mlp()),
    "deterministic": lambda: gq.Deterministic(nets.MLP(8, 8, hidden=(6,), bins=3)),
    "ensemble": lambda: gq.Ensemble([genuq(mlp()), gq.Ridge()], weights=[3, 1]),
    "ridge": gq.Ridge,
    "climatology": gq.Climatology,
    "mor_physics": lambda: genuq(nets.MORPhysics(width=4, depth=2)),
    "conv_net": lambda: genuq(nets.ConvNet(1, widths=(2, 4))),
    "pod_deeponet": lambda: genuq(nets.PODDeepONet(torch.arange(8) / 8, modes=4, width=4, depth=2)),
    "site_net": lambda: genuq(nets.SiteNet((8,), width=4)),
    "channels": lambda: genuq(nets.Channels(nets.ConvNet(1, 2, widths=(2, 4)), inputs="last")),
}
SOLVERS = {  # each with the width of its problem's layer
    "qep": (0.2, partial(gq.QEP, inducing_points=12)),
    "qep_patches": (1e-3, partial(gq.QEP, tolerance=1e-2, budget=200)),
    "pinn": (0.2, partial(gq.PINN, hidden=(8,), collocation_points=32)),
    "bayesian_pinn": (0.2, partial(gq.BayesianPINN, hidden=(8,), collocation_points=32)),
}


def inputs(name):
    return torch.stack([X, X.abs()], -1) if name == "channels" else X


def queries(name):
    return POINTS if name in SOLVERS else inputs(name)[:2]


def opened(name):
    """What the file of that name holds."""
    problem = boundary_layer(SOLVERS[name][0]) if name in SOLVERS else None
    return gq.load(FOLDER / f"{name}.safetensors", problem=problem)


def fitted_through(checkpoint):
    """A fit in whole batches and without noise, whose end no random stream decides."""
    method = gq.Deterministic(mlp())
    options = {"validation": (X[40:], Y[40:]), "batch_size": 40, "epochs": 6, "seed": 0}
    gq.fit(method, X[:40], Y[:40], checkpoint=checkpoint, **options)
    return method


def _write(name, path):
    if name == "checkpoint":
        due = [False, False, True, KeyboardInterrupt]
        with patch.object(Stage, "is_due", side_effect=due), suppress(KeyboardInterrupt):
            fitted_through(path)
        torch.manual_seed(0)
        return fitted_through(None)
    if name in SOLVERS:
        width, kind = SOLVERS[name]
        method = kind(boundary_layer(width))
        gq.fit(method, seed=0, epochs=None if isinstance(method, gq.QEP) else 1500)
    else:
        method = METHODS[name]()
        gq.fit(method, inputs(name), Y, epochs=40, seed=0)
    gq.save(method, path)
    return method


def main():
    expected = json.loads(EXPECTED.read_text()) if EXPECTED.exists() else {}
    for name in (*METHODS, *SOLVERS, "checkpoint"):
        if not (path := FOLDER / f"{name}.safetensors").exists():
            torch.manual_seed(0)
            p = _write(name, path).predict(queries(name), 50_000)
            expected[name] = {"mean": p.mean.tolist(), "std": p.std.tolist()}
            lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in expected.items())
            EXPECTED.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
