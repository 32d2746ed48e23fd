"""Learn the GenUQ paper's ELU operator with every method, and score each against its true law."""

import pyro_genuq as gq
from models import elu

from . import figures, study
from .runs import METHODS, options


def main(arguments: list[str] | None = None) -> None:
    args = options(__doc__, "elu", list(METHODS)).parse_args(arguments)
    methods = {name: METHODS[name] for name in args.methods}
    result = study.run(elu.operator, methods, args.out, args.seeds, args.epochs)
    table = gq.compare(result.methods, *result.study.test, num_samples=128, seed=args.seeds[0])
    table.to_csv(args.out / "comparison.csv")
    print(f"On the test pairs:\n{table.to_string(float_format='{:.4g}'.format)}")
    inputs, truth = result.study.inputs, result.study.truth
    shown = int(truth.std(0).mean(1).argsort()[len(inputs) // 2])  # of median spread
    draws = {name: values[:, shown] for name, values in result.draws.items()}
    pictures = {
        "figure_1": figures.operator(inputs[shown], truth[:, shown]),
        "figure_2": figures.methods(truth[:, shown], draws),
        "figure_3": figures.joint_law(truth[:, shown], draws),
        "training": figures.training(result.histories),
    }
    for name, figure in pictures.items():
        figure.savefig(args.out / f"{name}.png")
    print(f"Results are in {args.out}")


if __name__ == "__main__":
    main()
