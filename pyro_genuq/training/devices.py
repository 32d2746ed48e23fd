"""Where a fit runs, and how its data get there."""

import os
from collections.abc import Iterable

import torch
from torch import Tensor

from ..memory import available
from ..methods import Predictor
from ..solvers import Solver
from .team import launched

type Device = torch.device | str | int
CPU = torch.device("cpu")
_ROOM = 0.25  # of a GPU's free memory, that the data may take


def checked_device(device: Device) -> torch.device:
    """That device, if it is there."""
    try:
        found = torch.device(device)
        if found.type == "cuda" and (found.index or 0) >= torch.cuda.device_count():
            raise RuntimeError("no such GPU")
        if found.type not in ("cpu", "cuda"):
            float(torch.zeros((), device=found))
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        present = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
        raise ValueError(
            f"There is no device {device!r} to compute on here. Choose from {', '.join(present)}."
        ) from error
    return CPU if found.type == "cpu" else found


def followed(*devices: torch.device) -> torch.device:
    """The first that is not the CPU, if any."""
    return next((device for device in devices if device.type != "cpu"), CPU)


def own_device(device: torch.device) -> torch.device:
    """The device with its index. Among several processes, ``"cuda"`` is the local rank's GPU."""
    rank, size = launched()
    if device.type == "cuda" and device.index is None and size > 1:
        local = int(os.environ.get("LOCAL_RANK", rank)) % torch.cuda.device_count()
        return torch.device("cuda", torch.cuda.current_device() or local)
    return torch.empty(0, device=device).device


def move(module: Predictor | Solver, device: torch.device) -> None:
    """``module.to``, unless it is there: that would make a method prepare itself again."""
    if module.device != device:
        module.to(device)


def has_room(tensors: Iterable[Tensor], device: torch.device) -> bool:
    """Whether the tensors fit on the device, with most of it left for training."""
    if device.type != "cuda":
        return True
    needed = sum(t.numel() * t.element_size() for t in tensors if t.device != device)
    return not needed or needed <= _ROOM * available(device)


def delivered(values: Tensor, device: torch.device | None) -> Tensor:
    """``values`` on the device, if there is one, without waiting for a GPU."""
    if device is None or values.device == device:
        return values
    if device.type == "cuda" and values.is_cpu:
        return values.contiguous().pin_memory().to(device, non_blocking=True)
    return values.to(device)
