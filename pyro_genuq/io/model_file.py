"""A method as one safetensors file. ``docs/model-files.md`` gives the format."""

import json
import os
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from .. import nets
from ..methods import Method
from ..pde import Problem
from ..resizable import Resizable
from ..seeding import forked_rng
from ..solvers import Solver
from .stated_problem import check_same, describe
from .writing import write_atomically

FORMAT_VERSION = 1
_KEY = "pyro_genuq"
_COMPLEX = ":complex"  # safetensors has no complex128, so both parts go on a last axis


def save(method: Method | Solver, path: str | os.PathLike[str]) -> None:
    """Write ``method`` to ``path``. A file that is already there is replaced whole or not at all.

    Example:
        >>> import tempfile, pyro_genuq as gq
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     save(gq.GenUQ(gq.nets.MORPhysics()), f"{folder}/model.safetensors")
        ...     type(load(f"{folder}/model.safetensors")).__name__
        'GenUQ'
    """
    if not isinstance(method, Method | Solver):
        raise TypeError(f"save takes a method and then a path, not a {type(method).__name__}.")
    header = {
        "format_version": FORMAT_VERSION,
        "method": type(method).__name__,
        "settings": method.settings(),
    }
    if isinstance(method, Solver):
        header |= {"problem": describe(method.problem), "frozen": _frozen(method)}
    else:
        net: Any = method.net
        name = type(net).__name__
        header |= {
            "net": name,
            "net_settings": net.settings() if getattr(nets, name, None) is type(net) else None,
            "parameters": [name for name, _ in net.named_parameters()],
            "frozen": _frozen(net),
        }
    tensors: dict[str, Tensor] = {}
    for key, value in _state(method).items():
        if not isinstance(value, Tensor):
            raise TypeError(f"State {key!r} is not a tensor, and a model file holds only tensors.")
        # A copy each, since safetensors refuses tied tensors.
        copy = value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        tensors |= {key + _COMPLEX: torch.view_as_real(copy)} if copy.is_complex() else {key: copy}
    metadata = {_KEY: json.dumps(header, default=lambda number: number.tolist())}
    write_atomically(path, safetensors.torch.save(tensors, metadata))


def load(
    path: str | os.PathLike[str], *, net: nn.Module | None = None, problem: Problem | None = None
) -> Any:
    """Read a method that :func:`save` wrote. The file holds no code, and none is run.

    Args:
        path: The model file.
        net: For a network from outside ``pyro_genuq.nets``, a new instance of it, which is given
            the saved weights and precision. The method is placed on its device, or on the CPU.
        problem: For a PDE solver, the problem that it solved. The solver is placed on the CPU.
    """
    header, state = _read(Path(path))
    if "problem" in header and not isinstance(problem, Problem):
        raise ValueError(
            f"{path} holds a PDE solver, but not the code of its problem. "
            "Load it with gq.load(path, problem=...)."
        )
    try:
        if problem is not None and "problem" in header:
            return _solver(header, state, problem)
        kind, settings, order = (
            Method.kinds[header["method"]],
            header["settings"],
            header["parameters"],
        )
        with forked_rng(torch.device("cpu")):
            net = _built_in(header, path) if net is None else net
            _check_fits(net, order, state)
            for name, parameter in net.named_parameters():
                parameter.requires_grad = name not in header["frozen"]
            _match_precision(net, state, "net.")
            method = kind(net, **settings)
        _match_precision(method, state, "")
        method.to(method.device).load_state_dict(state)
    except (KeyError, TypeError, RuntimeError) as error:
        raise ValueError(
            f"{path} is damaged or comes from a release with other methods: {error!r}"
        ) from error
    return method


def _state(module: nn.Module, prefix: str = "") -> dict[str, Any]:
    state = module.state_dict(prefix=prefix, keep_vars=True)
    state.pop("_metadata", None)  # neuraloperator's models list their constructor's arguments here
    return state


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


def _read(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    if not path.is_file():
        raise FileNotFoundError(f"There is no model file at {path}.")
    try:
        with safe_open(path, framework="pt") as file:
            header = json.loads((file.metadata() or {})[_KEY])
            version = int(header["format_version"])
            stored = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(
            f"{path} is truncated, damaged or not a safetensors file ({error}). "
            "Copy it again, or save the model again."
        ) from error
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is a safetensors file, but not one from gq.save.") from error
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade pyro-genuq."
        )
    return header, {
        key.removesuffix(_COMPLEX): torch.view_as_complex(value)
        if key.endswith(_COMPLEX)
        else value
        for key, value in stored.items()
    }


def _built_in(header: dict[str, Any], path: str | os.PathLike[str]) -> nn.Module:
    if header["net_settings"] is None or header["net"] not in nets.__all__:
        raise ValueError(
            f"{path} holds the weights of your own network, but not its code. "
            f"Load it with gq.load(path, net={header['net']}(...))."
        )
    net: nn.Module = getattr(nets, header["net"])(**header["net_settings"])
    return net


def _check_fits(net: nn.Module, order: list[str], state: dict[str, Tensor]) -> None:
    """Refuse another architecture before any of its weights is overwritten."""
    own = _state(net)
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
    for key, tensor in _state(module, prefix).items():
        if key in state and tensor.dtype != state[key].dtype:
            tensor.data = tensor.data.to(state[key].dtype)
