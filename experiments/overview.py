"""The README's figure: GenUQ beside the true ELU operator, and Q-EP on Burgers' shock."""

import argparse
from pathlib import Path

import torch
from matplotlib.axes import Axes

import pyro_genuq as gq
from models import burgers, elu
from models.periodic import GRID

from . import figures, periodic_study

VISCOSITY, TIME = 0.01 / torch.pi, 0.75
CURVES = 30


def draw_operator(left: Axes, right: Axes, epochs: int | None) -> None:
    """True and learned outputs for a new input of median spread."""
    study = periodic_study.draw(elu.operator)
    method, shown = gq.GenUQ(study.network()), study.typical_input()
    gq.fit(method, *study.train, validation=study.validation, epochs=epochs, seed=0)
    left.plot(GRID, study.truth[:CURVES, shown].T, color="black", linewidth=0.5)
    left.set(title="A random operator: outputs for one input", xlabel="x", ylabel="v")
    right.plot(GRID, method.sample(study.inputs[[shown]], CURVES)[:, 0].T, "C0", linewidth=0.5)
    right.set(title="GenUQ's draws for that input", xlabel="x")
    right.sharey(left)


def draw_shock(ax: Axes) -> None:
    """The solver's standard deviation and its real error, along one slice in time."""
    solver = gq.QEP(burgers.problem(VISCOSITY))
    gq.fit(solver, seed=0)
    x = torch.linspace(-0.99, 0.99, 600, dtype=torch.float64)
    points = torch.stack([x, torch.full_like(x, TIME)], 1)
    prediction = solver.predict(points)
    error = (prediction.mean - burgers.truth(points, VISCOSITY)).abs()
    ax.semilogy(x, error, ".", color="black", markersize=2, label="true error")
    ax.semilogy(x, prediction.interval(0.95)[1] - prediction.mean, "C1", label="95% error bar")
    ax.set(title=f"Q-EP on Burgers' shock, at t = {TIME}", xlabel="x")
    ax.legend(loc="lower center", fontsize="small")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("docs"), help="output folder")
    parser.add_argument("--epochs", type=int, help="a shorter or longer fit than the default")
    args = parser.parse_args(arguments)
    torch.manual_seed(0)
    figure, ((truth, learned, shock),) = figures.panels(1, 3)
    draw_operator(truth, learned, args.epochs)
    draw_shock(shock)
    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out / "overview.png", dpi=90)


if __name__ == "__main__":
    main()
