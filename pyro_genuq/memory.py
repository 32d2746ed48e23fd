"""Refusing work that cannot fit in memory.

An allocation's success proves nothing: Linux grants more than it has, and kills the process later.
"""

import math
from contextlib import suppress
from pathlib import Path

import torch

FEWER_DRAWS = "Lower num_samples, or give fewer inputs at a time."
_SMALL = 2**27  # bytes, below which the system is not asked
_OWN_GROUP, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


class TooLargeError(ValueError):
    """A request needs more memory than is available."""


def check_room(size: float, device: torch.device, what: str, remedy: str = FEWER_DRAWS) -> None:
    """Raise unless ``size`` more bytes fit on the device."""
    if size > _SMALL and size > (room := available(device)):
        raise TooLargeError(
            f"{what} would need {size / 1e9:,.2f} GB of memory, and {room / 1e9:,.2f} GB is "
            f"available on {device}. {remedy}"
        )


def available(device: torch.device) -> float:
    """The bytes that new tensors can take on the device without swapping."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    import psutil

    return min(psutil.virtual_memory().available, _room_in_control_groups())


def _room_in_control_groups() -> float:
    """What a container's or a batch job's limit leaves. psutil sees only the whole machine."""
    room = math.inf
    with suppress(OSError):
        own = Path(_OWN_GROUP.read_text().rpartition("0::/")[2].strip())
        for group in (_GROUPS / level for level in (own, *own.parents)):
            with suppress(OSError, ValueError):  # a group without a limit says "max"
                limit = int((group / "memory.max").read_text())
                usage = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                # The rest is mostly cached files, which the system gives up when asked.
                room = min(room, limit - int(usage["anon"]) - int(usage["shmem"]))
    return max(0, room)
