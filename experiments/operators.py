"""Run the defaults on two further operators, beside the best possible Gaussian."""

from models import advection, diffusion

from . import figures, study
from .runs import METHODS, options


def main(arguments: list[str] | None = None) -> None:
    args = options(__doc__, "operators", ["genuq"]).parse_args(arguments)
    methods = {name: METHODS[name] for name in args.methods}
    for name, model in (("advection", advection), ("diffusion", diffusion)):
        print(f"The {name} operator")
        result = study.run(model.operator, methods, args.out / name, args.seeds, args.epochs)
        draws = {method: values[:, 0] for method, values in result.draws.items()}
        figures.methods(result.study.truth[:, 0], draws).savefig(args.out / name / "draws.png")
    print(f"Results are in {args.out}")


if __name__ == "__main__":
    main()
