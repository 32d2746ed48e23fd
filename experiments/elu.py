"""Learn the GenUQ paper's ELU operator and score the result against its true law."""

from models import elu

from . import study
from .runs import options


def main(arguments: list[str] | None = None) -> None:
    args = options(__doc__, "elu").parse_args(arguments)
    study.run(elu.operator, args.out, args.seeds, args.epochs)


if __name__ == "__main__":
    main()
