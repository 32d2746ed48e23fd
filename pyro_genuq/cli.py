"""The ``pyro-genuq`` command. It imports the library only once the arguments are parsed."""

import sys
import warnings
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import App, CycloptsError, Parameter

import pyro_genuq as gq

Names = Annotated[list[str], Parameter(consume_multiple=True)]
type Kind = Literal[
    "genuq", "noise_input", "dropout", "flow", "full_covariance", "mean_field", "deterministic"
]
app = App(
    name="pyro-genuq",
    help="From a file of examples to calibrated draws.",
    default_parameter=Parameter(negative=()),
    suppress_keyboard_interrupt=False,
    result_action="return_value",
)


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Training:
    """How to read and to train.

    Args:
        inputs: The arrays or columns to predict from.
        outputs: Those to predict. Several become channels, in this order.
        example_axis: The axis of the examples, by index or by name, if it is not the first.
        split: How rows are held out. auto takes blocks for a series in time, else random rows.
        groups: An array of labels. Examples that share one are held out together.
        validation: The share to hold out. By default 0.15, or 0.2 from each ensemble member.
        ensemble: Members for each network, or 1 for none. By default it follows the data's size.
        epochs: The most passes over the data.
        device: Where to train, such as cpu. By default a GPU if there is one.
        seed: Fixes the result.
        overwrite: Replace existing files.
    """

    inputs: Names
    outputs: Names
    example_axis: str | None = None
    split: Literal["auto", "random", "blocks", "last"] = "auto"
    groups: str | None = None
    validation: float | None = None
    ensemble: int | None = None
    epochs: int | None = None
    device: str | None = None
    seed: int = 0
    overwrite: bool = False

    def read(self, files: tuple[Path, ...], stream: bool = False) -> tuple[Any, Any, Any, Any]:
        """The variables, ``x``, ``y`` and the split."""
        from .io.variables import Variables, read_groups

        if self.groups and self.split != "auto":
            raise ValueError("--groups is a split of its own. Leave --split out.")
        found = Variables.read(files, self.inputs, self.outputs, _axis(self.example_axis), stream)
        return *found, read_groups(files, self.groups) if self.groups else self.split

    def options(self) -> dict[str, Any]:
        """Arguments for ``auto_fit``."""
        names = ("validation", "ensemble", "epochs", "seed")
        return {name: getattr(self, name) for name in names} | {"device": _device(self.device)}


@app.command
def fit(
    *files: Path,
    training: Training,
    out: Path,
    method: Kind = "genuq",
    ridge: Annotated[bool, Parameter(negative="--no-ridge")] = True,
    resume: bool = False,
) -> None:
    """Choose a network, train and calibrate it, and save the model.

    Args:
        files: Training data: .npz, .npy, .pt, .h5, .nc, .mat or .csv.
        out: The model file to write. A checkpoint lies beside it until training ends.
        method: How the draws are made.
        ridge: Whether ridge regression may have a share in the model.
        resume: Go on from the checkpoint of the same command.
    """
    from .training.team import Team

    checkpoint, team = out.with_name(out.name + ".checkpoint"), Team.joined()
    with team.together():
        if team.leads:
            _check_free(out, training.overwrite, files)
            if checkpoint.exists() and not (resume or training.overwrite):
                raise FileExistsError(
                    f"{checkpoint} is an unfinished fit. Add --resume or --overwrite."
                )
            _check_free(checkpoint, True, files)
        variables, x, y, split = training.read(files, stream=True)
        options = training.options()
    if team.leads and not resume:
        checkpoint.unlink(missing_ok=True)
    model = gq.auto_fit(
        x, y, method=_kind(method), ridge=ridge, split=split, checkpoint=checkpoint, **options
    )
    if not team.leads:
        return
    model.notes["variables"] = asdict(variables)
    _check_free(out, training.overwrite, files)
    gq.save(model, out)
    checkpoint.unlink(missing_ok=True)
    print(*model.notes["choice"], f"Saved {out}.", sep="\n")


@app.command
def sample(
    model: Path,
    /,
    *files: Path,
    out: Path,
    inputs: Annotated[list[str] | None, Parameter(consume_multiple=True)] = None,
    num_samples: Annotated[int, Parameter(alias="-n")] = 1000,
    example_axis: str | None = None,
    device: str | None = None,
    seed: int | None = None,
    overwrite: bool = False,
) -> None:
    """Draw outputs for new inputs.

    Args:
        model: A file that fit wrote.
        files: The new inputs.
        out: A .npz or .nc file, for the array "draws" of shape (draws, examples, ...).
        inputs: The arrays or columns. By default those that the model was fitted on.
        num_samples: Draws per example.
        example_axis: The axis of the examples, by index or by name, if it is not the first.
        device: Where to draw, such as cpu. By default a GPU if there is one.
        seed: Fixes the draws.
        overwrite: Replace an existing file.
    """
    from .io.draws_file import check_draws_path, write_draws
    from .io.variables import Variables
    from .memory import check_room

    if not _leads():
        return
    check_draws_path(out)
    _check_free(out, overwrite, (model, *files))
    method = gq.load(model).to(_device(device))
    variables = Variables(**method.notes.get("variables", {"inputs": ()}))
    x = variables.new_inputs(files, inputs or (), _axis(example_axis))
    drawn, host = method.sample(x, num_samples, seed=seed), _device("cpu")
    check_room(drawn.nbytes * (drawn.device != host), host, "Writing the draws")
    draws = drawn.cpu().numpy()
    write_draws(out, {"draws": draws})
    order = f", with {', '.join(variables.outputs)} along axis 2" * (len(variables.outputs) > 1)
    print(f"Saved draws of shape {draws.shape} in {out}{order}.")


@app.command
def compare(
    *files: Path,
    training: Training,
    out: Path,
    methods: Annotated[tuple[Kind, ...], Parameter(consume_multiple=True)] = ("genuq",),
    test: Annotated[list[Path] | None, Parameter(consume_multiple=True)] = None,
    test_share: float = 0.2,
) -> None:
    """Score methods, ridge regression and climatology on test examples.

    Args:
        files: The data: .npz, .npy, .pt, .h5, .nc, .mat or .csv.
        out: A folder for scores.csv and report.html.
        methods: Those to fit. Each takes about as long as the fit command.
        test: Files of test examples, under the same names.
        test_share: Without those, the share of the examples to test on.
    """
    from .contest import contest, set_aside
    from .training.team import Team
    from .writing import write_atomically

    table_path, page_path, team = out / "scores.csv", out / "report.html", Team.joined()
    with team.together():
        for path in (table_path, page_path) if team.leads else ():
            _check_free(path, training.overwrite, (*files, *(test or ())))
        variables, x, y, split = training.read(files)
        options, axis = training.options(), _axis(training.example_axis)
        if test:
            train, held, how = (x, y), variables.pairs(test, axis), "as given"
        else:
            train, held, split, how = set_aside(x, y, test_share, split, training.seed)
    table, page = contest(
        {name: _kind(name) for name in methods},
        train,
        held,
        title=f"{', '.join(variables.outputs)} in {', '.join(file.name for file in files)}",
        notes=[
            f"Inputs: {', '.join(variables.inputs)}.",
            f"{len(train[0])} training examples, and {len(held[0])} test examples held out {how}.",
        ],
        output_names=variables.outputs if len(variables.outputs) > 1 else None,
        split=split,
        **options,
    )
    if not team.leads:
        return
    write_atomically(table_path, table.to_csv().encode())
    write_atomically(page_path, page.encode())
    shown = table[["energy_score", "difference", "difference_se", "crps", "rmse", "coverage"]]
    print(
        shown.to_string(float_format="{:.4g}".format),
        f"Saved {table_path} and {page_path}.",
        sep="\n",
    )


@app.command
def inspect(file: Path, /) -> None:
    """List a data file's arrays, or a model's settings.

    Args:
        file: A data file or a model file.
    """
    from .io.summary import summarize

    if _leads():
        print(*summarize(file), sep="\n")


def main(arguments: list[str] | None = None) -> int:
    """Run a command. A fault in what it was given is one line and an exit status of 1 or 2."""
    with warnings.catch_warnings():
        warnings.showwarning = _warn
        try:
            app(arguments, print_error=False, exit_on_error=False)
        except (CycloptsError, ValueError, TypeError, OSError) as error:
            _say(f"error: {error}".replace("num_samples", "--num-samples"))
            return 2 if isinstance(error, CycloptsError) else 1
        except KeyboardInterrupt:
            _say("Interrupted. To go on with a fit, repeat the command with --resume.")
            return 130
    return 0


def _leads() -> bool:
    """Whether this process writes. Under ``torchrun``, only the first does."""
    from .training.team import launched

    return launched()[0] == 0


def _warn(message: Any, *_: Any, **__: Any) -> None:
    if _leads():
        _say(f"warning: {message}")


def _say(message: str) -> None:
    print(" ".join(message.split()), file=sys.stderr)


def _check_free(path: Path, overwrite: bool, sources: tuple[Path, ...]) -> None:
    from .writing import check_writable

    if path.exists() and any(source.exists() and path.samefile(source) for source in sources):
        raise ValueError(f"{path} is one of the files to read. Choose another name to write to.")
    try:
        check_writable(path, overwrite)
    except FileExistsError:
        raise FileExistsError(f"{path} exists. Choose another name, or add --overwrite.") from None


def _axis(text: str | None) -> int | str | None:
    return int(text) if text and text.removeprefix("-").isdecimal() else text


def _kind(name: str) -> Any:
    return getattr(gq, "GenUQ" if name == "genuq" else name.title().replace("_", ""))


def _device(name: str | None) -> Any:
    import torch

    from .training.devices import checked_device

    return checked_device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
