"""Run GenUQ's defaults on two further operators, beside the best possible Gaussian."""

from models import advection, diffusion

from . import study
from .runs import options


def main(arguments: list[str] | None = None) -> None:
    args = options(__doc__, "operators").parse_args(arguments)
    for name, model in (("advection", advection), ("diffusion", diffusion)):
        study.run(model.operator, args.out / name, args.seeds, args.epochs)


if __name__ == "__main__":
    main()
