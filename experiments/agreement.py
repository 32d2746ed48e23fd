"""Plain SVI against fit and the closed-form Gaussian process, on -u'' = f with fixed scales."""

import argparse
import json
from pathlib import Path

import torch
from pyro.infer import SVI
from pyro.optim import ClippedAdam
from torch import Tensor

import pyro_genuq as gq
from pyro_genuq import pde

from .runs import Scores

LENGTHSCALE, AMPLITUDE, NOISE = 0.2, 1.0, (2.0, 0.05)


def forcing(x: Tensor) -> Tensor:
    """With as much noise as the model states, from a wave far too fast to resolve."""
    return 30 * torch.sin(5 * x) + NOISE[0] * 2**0.5 * torch.sin(1e6 * x)


PROBLEM = pde.Problem(
    pde.Box(x=(0, 1)),
    equation=lambda s: s.u_xx + forcing(s.x),
    conditions=[pde.Condition(lambda s: s.u)],
)


def solver(q: float) -> gq.QEP:
    """The same small model for every way of training."""
    return gq.QEP(
        PROBLEM,
        q,
        inducing_points=24,
        collocation_points=60,
        lengthscale=LENGTHSCALE,
        amplitude=AMPLITUDE,
        noise=NOISE,
    )


def closed_form(inside: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and standard deviation of the full Gaussian process."""
    ends = torch.tensor([0.0, 1.0], dtype=torch.float64)

    def covariance(x: Tensor, z: Tensor, order: int) -> Tensor:  # an even derivative of the kernel
        d = (x[:, None] - z) / LENGTHSCALE
        hermite = torch.special.hermite_polynomial_he(d, order)
        return AMPLITUDE**2 * hermite * torch.exp(-(d**2) / 2) / LENGTHSCALE**order

    def with_data(x: Tensor, order: int) -> Tensor:
        return torch.cat([covariance(x, inside, order + 2), covariance(x, ends, order)], 1)

    noise = torch.cat([torch.full_like(inside, NOISE[0]), torch.full_like(ends, NOISE[1])])
    cross = with_data(points, 0)
    gain = torch.linalg.solve(
        torch.cat([with_data(inside, 2), with_data(ends, 0)]) + noise.diag() ** 2, cross.T
    ).T
    mean = gain @ torch.cat([-forcing(inside), 0 * ends])
    return mean, (AMPLITUDE**2 - (gain * cross).sum(1)).sqrt()


def gaps(q: float, steps: int) -> Scores:
    """The largest gaps to the closed form and between the two, in standard deviations."""
    fitted, stepped, points = solver(q), solver(q), PROBLEM.domain.grid(41)
    gq.fit(fitted, seed=0)
    stepped.collocation.load_state_dict(fitted.collocation.state_dict())
    stepped.log_spread.data += 1  # or it would start with the right covariance
    optimizer = ClippedAdam({"lr": 0.03, "lrd": 0.01 ** (1 / steps), "clip_norm": 1e9})
    svi = SVI(stepped.model, stepped.guide, optimizer, stepped.loss)
    for _ in range(steps):
        svi.step()
    exact = closed_form(fitted.collocation.placed()[0].points[:, 0], points[:, 0])
    by_fit, by_svi = ((p.mean, p.std) for p in (fitted.predict(points), stepped.predict(points)))
    pairs = {"fit": (by_fit, exact), "svi": (by_svi, exact), "svi_to_fit": (by_svi, by_fit)}
    return {
        f"{name}_{moment}": float(((one[index] - other[index]) / other[1]).abs().max())
        for name, (one, other) in pairs.items()
        for index, moment in enumerate(("mean", "std"))
    }


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results/agreement"), help="output folder")
    parser.add_argument("--steps", type=int, default=5000)
    args = parser.parse_args(arguments)
    torch.manual_seed(0)
    metrics = json.dumps({f"q={q}": gaps(q, args.steps) for q in (2.0, 1.0)}, indent=2)
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "metrics.json").write_text(metrics + "\n")
    print(metrics)


if __name__ == "__main__":
    main()
