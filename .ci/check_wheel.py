"""Build the wheel, install it alone in a temporary folder, and run the main jobs from there.

Its dependencies are those of the interpreter that runs this file, so nothing is downloaded but the
build back end.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
COMMANDS = [
    "fit data.npz --inputs u --outputs v --epochs 1 --ensemble 1 --no-ridge --out model",
    "sample model data.npz -n 7 --out draws.npz",
]
SOLVE = """
import math, pathlib, sys
import pyro_genuq as gq

assert pathlib.Path(gq.__file__).is_relative_to(sys.argv[1]), gq.__file__
start = gq.pde.Condition(lambda s: s.u - 1, on="t_min")
solver = gq.QEP(gq.pde.Problem(gq.pde.Box(t=(0, 1)), lambda s: s.u_t - s.u, [start]))
gq.fit(solver, seed=0)
assert abs(solver.predict([[1.0]]).mean.item() - math.e) < 1e-5
"""


def pip(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "pip", *arguments, "--quiet", "--no-deps"], check=True)


def build(folder: Path) -> Path:
    """A wheel of the tracked files. In the checkout, an old ``build/`` could add stale ones."""
    listed = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True)
    tracked = [name for name in listed.split("\0") if (ROOT / name).is_file()]
    for name in tracked:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    pip("wheel", "--wheel-dir", folder, folder)
    (wheel,) = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
    wanted = {name for name in tracked if name.startswith("pyro_genuq/")}
    assert shipped == wanted, f"missing: {wanted - shipped}, stray: {shipped - wanted}"
    assert "pyro_genuq/py.typed" in shipped
    return wheel


def use(site: Path, folder: Path) -> None:
    def run(*arguments: str | Path) -> None:
        environment = os.environ | {"PYTHONPATH": str(site), "OMP_NUM_THREADS": "1"}
        subprocess.run(arguments, cwd=folder, env=environment, check=True)

    run(sys.executable, "-c", SOLVE, site)
    u = np.random.default_rng(0).random((80, 3))
    np.savez(folder / "data.npz", u=u[:, :2], v=u.cumsum(1))
    for command in COMMANDS:
        run(site / "bin/pyro-genuq", *command.split())
    with np.load(folder / "draws.npz") as file:
        assert file["draws"].shape == (7, 80, 3) and np.isfinite(file["draws"]).all()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary).resolve()
        pip("install", "--target", folder / "site", build(folder / "source"))
        use(folder / "site", folder)
    print("The wheel fits, samples and solves.")
