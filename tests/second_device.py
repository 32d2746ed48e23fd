"""A pretended second device, to check placement on a machine that has only a CPU.

The meta device holds no values, so no whole fit could run on it. Here tensors stay on the CPU, and
a mark on their storage says that they are elsewhere. Mixing is judged by CUDA's rules.
"""

import traceback
from pathlib import Path

import torch
from torch import Tensor
from torch._C import _functorch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

DEVICE = torch.device("xpu", 0)
CROSSING = {"copy_", "_foreach_copy_", "_has_compatible_shallow_copy_type", "__set__", "backward"}
SHAPE_ONLY = {"expand_as", "view_as", "reshape_as", "_pack_padded_sequence"}
INDEXING = {"__getitem__", "__setitem__", "tensor_split"}


def storage(tensor):
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()


def is_away(tensor):
    return not torch.nn.parameter.is_lazy(tensor) and getattr(storage(tensor), "away", False)


def tensors(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


class SecondDevice(TorchFunctionMode):
    """Within it, ``DEVICE`` is there. ``faults`` lists the lines that a GPU would refuse."""

    def __init__(self):
        super().__init__()
        self.faults = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            return self.attribute(function, args[0])
        if name in ("to", "cpu"):
            return self.moved(name, args, kwargs)
        given = tensors((args, kwargs))
        away = [is_away(tensor) for tensor in given]
        near = any(not far and t.ndim for t, far in zip(given, away, strict=True))
        goes = any(away)
        if name in INDEXING:
            goes = away[0]
            if not goes and any(far and t.ndim for t, far in zip(given[1:], away[1:], strict=True)):
                self.fault(name, unless=name == "__setitem__" and sum(away) == away[-1])
        elif name in ("numpy", "__array__") and goes and not kwargs.get("force"):
            self.fault(name)
        elif name in CROSSING | SHAPE_ONLY:
            return function(*args, **kwargs)
        elif goes and (near or kwargs.get("generator") is not None):
            self.fault(name)
        if kwargs.get("device") is not None:
            goes, kwargs["device"] = torch.device(kwargs["device"]).type == DEVICE.type, "cpu"
            if name == "as_tensor" and goes != any(away):
                return function(*args, **kwargs).clone() if not goes else self.copied(args, kwargs)
        result = function(*args, **kwargs)
        if goes:
            own = {
                id(storage(t)): storage(t) for t, far in zip(given, away, strict=True) if not far
            }
            for tensor in tensors(result):
                if id(storage(tensor)) not in own:  # a CPU scalar may come back as it was
                    storage(tensor).away = True
        return result

    def copied(self, args, kwargs):
        result = torch.as_tensor(*args, **kwargs).clone()
        storage(result).away = True
        return result

    def attribute(self, getter, tensor):
        name, value = getattr(getter.__self__, "__name__", ""), getter(tensor)
        if name in ("device", "is_cpu", "grad") and is_away(tensor):
            if name == "grad" and value is not None:
                storage(value).away = True
            return {"device": DEVICE, "is_cpu": False}.get(name, value)
        return value

    def moved(self, name, args, kwargs):
        tensor, *rest = args
        wanted = [*rest, *kwargs.values(), *["cpu"] * (name == "cpu")]
        goes, dtype = is_away(tensor), tensor.dtype
        for value in wanted:
            if isinstance(value, Tensor):
                goes, dtype = is_away(value), value.dtype
            elif isinstance(value, torch.dtype):
                dtype = value
            elif isinstance(value, str | torch.device):
                goes = torch.device(value).type == DEVICE.type
        result = tensor.to(dtype, copy=kwargs.get("copy", False) or goes != is_away(tensor))
        storage(result).away = goes
        return result

    def fault(self, name, unless=False):
        ours = [f for f in traceback.extract_stack() if "pyro_genuq" in Path(f.filename).parts]
        if ours and not unless:
            self.faults.add(f"{Path(ours[-1].filename).name}:{ours[-1].lineno} {name}")
