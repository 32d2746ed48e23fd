"""A method as one safetensors file. ``docs/model-files.md`` gives the format."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .. import nets
from ..methods import Ensemble, Method, Predictor
from ..pde import Problem
from ..resizable import Resizable
from ..seeding import forked_rng
from ..solvers import Solver
from ..tensor_file import module_state, read_tensors, write_tensors
from .stated_problem import check_same, describe

FORMAT_VERSION = 2
_KEY = "pyro_genuq"


def save(method: Predictor | Solver, path: str | os.PathLike[str]) -> None:
    """Write ``method`` to ``path``. A file that is already there is replaced whole or not at all.

    Example:
        >>> import tempfile, pyro_genuq as gq
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     save(gq.GenUQ(gq.nets.MORPhysics()), f"{folder}/model.safetensors")
        ...     type(load(f"{folder}/model.safetensors")).__name__
        'GenUQ'
    """
    if not isinstance(method, Predictor | Solver):
        raise TypeError(f"save takes a method and then a path, not a {type(method).__name__}.")
    header = {"format_version": FORMAT_VERSION} | _header(method)
    write_tensors(path, _KEY, header, module_state(method))


def _header(method: Predictor | Solver) -> dict[str, Any]:
    header: dict[str, Any] = {"method": type(method).__name__, "settings": method.settings()}
    if isinstance(method, Solver):
        return header | {"problem": describe(method.problem), "frozen": _frozen(method)}
    if isinstance(method, Ensemble):
        header["members"] = [_header(member) for member in method.members]
    if isinstance(method, Method):
        names = [name for name, _ in method.net.named_parameters()]
        header |= _net_header(method.net) | {"parameters": names, "frozen": _frozen(method.net)}
    return header | {"notes": method.notes}


def _net_header(net: Any) -> dict[str, Any]:
    name = type(net).__name__
    settings = net.settings() if getattr(nets, name, None) is type(net) else None
    if settings and "net" in settings:  # a wrapper
        inner = _net_header(settings["net"])
        settings = inner["net_settings"] and settings | {"net": inner}
    return {"net": name, "net_settings": settings}


def load(
    path: str | os.PathLike[str], *, net: nn.Module | None = None, problem: Problem | None = None
) -> Any:
    """Read a method that :func:`save` wrote. The file holds no code, and none is run.

    Args:
        path: The model file.
        net: For a network from outside ``pyro_genuq.nets``, a new instance of it, which is given
            the saved weights and precision. The method is placed on its device, or on the CPU.
            An ensemble's members each get a copy.
        problem: For a PDE solver, the problem that it solved. The solver is placed on the CPU.
    """
    header, state = read(path)
    if "problem" in header and not isinstance(problem, Problem):
        raise ValueError(
            f"{path} holds a PDE solver, but not the code of its problem. "
            "Load it with gq.load(path, problem=...)."
        )
    with blaming(path):
        if problem is not None and "problem" in header:
            return _solver(header, state, problem)
        with forked_rng(torch.device("cpu")):
            method = _rebuilt(header, state, net, path)
        _match_precision(method, state, "")
        method.to(method.device).load_state_dict(state)
    return method


@contextmanager
def blaming(path: str | os.PathLike[str]) -> Iterator[None]:
    """Name the file as the cause where its header or tensors are not what the block expects."""
    try:
        yield
    except (LookupError, TypeError, AttributeError, ArithmeticError, RuntimeError) as error:
        raise ValueError(
            f"{path} is damaged or comes from a release with other methods: {error!r}"
        ) from error


def read(path: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """A model file's header and tensors, brought up to the present format."""
    header, state = read_tensors(path, _KEY, FORMAT_VERSION, "model file")
    if header["format_version"] == 1 and "problem" not in header:
        header["notes"] = {}
        state |= {"spread": torch.tensor(1.0), "filler": torch.empty(0)}
        state |= {f"{kind}_examples": torch.empty(0).long() for kind in ("known", "spared")}
    return header, state


def _rebuilt(
    header: dict[str, Any],
    state: dict[str, Tensor],
    net: nn.Module | None,
    path: str | os.PathLike[str],
) -> Predictor:
    """A method of the right structure, for the state to be loaded into."""
    arguments: list[Any] = []
    if "members" in header:
        members = []
        for index, member in enumerate(header["members"]):
            prefix = f"members.{index}."
            own = {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}
            members.append(_rebuilt(member, own, copy.deepcopy(net), path))
        arguments = [members]
    elif "net" in header:
        net = _built_in(header, path) if net is None else net
        _check_fits(net, header["parameters"], state)
        for name, parameter in net.named_parameters():
            parameter.requires_grad = name not in header["frozen"]
        _match_precision(net, state, "net.")
        arguments = [net]
    method: Predictor = Predictor.kinds[header["method"]](*arguments, **header["settings"])
    method.notes = dict(header["notes"])
    return method


def _frozen(module: nn.Module) -> list[str]:
    return [name for name, p in module.named_parameters() if not p.requires_grad]


def _solver(header: dict[str, Any], state: dict[str, Tensor], problem: Problem) -> Solver:
    check_same(problem, header["problem"])
    with forked_rng(torch.device("cpu")):
        solver = Solver.kinds[header["method"]](problem, **header["settings"])
    solver.load_state_dict(state)
    for name, parameter in solver.named_parameters():
        parameter.requires_grad = name not in header["frozen"]
    return solver


def _built_in(header: dict[str, Any], path: str | os.PathLike[str]) -> nn.Module:
    if header["net_settings"] is None or header["net"] not in nets.__all__:
        raise ValueError(
            f"{path} holds the weights of your own network, but not its code. "
            f"Load it with gq.load(path, net={header['net']}(...))."
        )
    settings = header["net_settings"]
    inner = {"net": _built_in(settings["net"], path)} if "net" in settings else {}
    net: nn.Module = getattr(nets, header["net"])(**settings | inner)
    return net


def _check_fits(net: nn.Module, order: list[str], state: dict[str, Tensor]) -> None:
    """Refuse another architecture before any of its weights is overwritten."""
    own = module_state(net)
    saved = {key[4:]: value for key, value in state.items() if key.startswith("net.")}
    sized_by_data = {
        name
        for path, module in net.named_modules()
        if isinstance(module, Resizable)
        for name, _ in module.named_buffers(path, recurse=False)
    }
    differences = sorted(own.keys() ^ saved.keys()) + [
        f"{key}: {tuple(own[key].shape)} here, {tuple(saved[key].shape)} in the file"
        for key in sorted(own.keys() & saved.keys())
        if not nn.parameter.is_lazy(own[key]) and own[key].shape != saved[key].shape
        if key not in sized_by_data
    ]
    if not differences and [name for name, _ in net.named_parameters()] != order:
        differences = ["the order or the tying of the parameters"]
    if differences:
        raise ValueError(
            f"net is not the network that was saved. It differs in {differences[:5]}. "
            "Build it with the same layers and sizes."
        )


def _match_precision(module: nn.Module, state: dict[str, Tensor], prefix: str) -> None:
    for key, tensor in module_state(module, prefix).items():
        if key in state and tensor.dtype != state[key].dtype:
            tensor.data = tensor.data.to(state[key].dtype)
