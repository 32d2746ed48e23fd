"""Learn the GenUQ paper's ELU operator with every method, and score each against its true law."""

from functools import partial

from models import elu

from . import figures, periodic_study, study
from .runs import METHODS, options


def main(arguments: list[str] | None = None) -> None:
    args = options(__doc__, "elu", list(METHODS)).parse_args(arguments)
    methods = {name: METHODS[name] for name in args.methods}
    make = partial(periodic_study.draw, elu.operator)
    result = study.run(make, methods, args.out, args.seeds, args.epochs, args.device)
    study.compare_on_test(result, args.out, args.seeds[0])
    inputs, truth, shown = result.study.inputs, result.study.truth, result.study.typical_input()
    draws = {name: values[:, shown] for name, values in result.draws.items()}
    pictures = {
        "figure_1": figures.operator(inputs[shown], truth[:, shown]),
        "figure_2": figures.methods(truth[:, shown], draws),
        "figure_3": figures.joint_law(truth[:, shown], draws),
    }
    study.save_figures(pictures, result, args.out)


if __name__ == "__main__":
    main()
