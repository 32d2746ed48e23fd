"""Run the defaults on two further operators, beside the best possible Gaussian."""

from functools import partial

from models import advection, diffusion

from . import figures, periodic_study, study
from .runs import METHODS, options


def main(arguments: list[str] | None = None) -> None:
    args = options(__doc__, "operators", ["genuq"]).parse_args(arguments)
    methods = {name: METHODS[name] for name in args.methods}
    for name, model in (("advection", advection), ("diffusion", diffusion)):
        print(f"The {name} operator")
        make = partial(periodic_study.draw, model.operator)
        result = study.run(make, methods, args.out / name, args.seeds, args.epochs, args.device)
        draws = {method: values[:, 0] for method, values in result.draws.items()}
        figures.methods(result.study.truth[:, 0], draws).savefig(args.out / name / "draws.png")
    print(f"Results are in {args.out}")


if __name__ == "__main__":
    main()
