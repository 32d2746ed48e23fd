"""The processes that take part in one fit, and how they keep in step."""

import atexit
import os
import socket
import threading
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, distributed, nn

from ..seeding import forked_rng, seeded
from ..tensor_file import module_state

_REMEDY = "For fits of their own, pass distributed=False."
_PATIENCE = 120.0  # seconds of waiting for the others, before saying so
_GROUPS: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()


class OtherProcessError(ValueError):
    """Another process of the same fit failed, or never came."""


@dataclass(frozen=True)
class _Failure:
    message: str


def launched() -> tuple[int, int]:
    """This process's rank, and the number of processes, without a word to the others."""
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    if os.environ.keys() >= {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1


@dataclass(frozen=True)
class Team:
    """This process among ``size``. All must call the same methods in the same order."""

    rank: int = 0
    size: int = 1

    @classmethod
    def joined(cls, wanted: bool = True) -> "Team":
        """All the processes of the job, if they are ``wanted``, and else this one alone."""
        team = cls(*launched()) if wanted else cls()
        if team.size > 1:
            waiting = f"Waiting for the other processes, which must all make this call. {_REMEDY}"
            reminder = threading.Timer(_PATIENCE, warnings.warn, [waiting, RuntimeWarning])
            reminder.start()
            try:
                if not distributed.is_initialized():
                    distributed.init_process_group("gloo")
                    atexit.register(_leave)
                team.gather(None)
            finally:
                reminder.cancel()
        return team

    @property
    def leads(self) -> bool:
        """Whether this is the process that writes."""
        return self.rank == 0

    def gather[T](self, value: T) -> list[T]:
        """Each process's value."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        try:
            distributed.all_gather_object(values, value, _group("gloo"))
        except RuntimeError as error:
            raise OtherProcessError(
                f"Process {self.rank} lost the others, which must all make this call. {_REMEDY}"
            ) from error
        for rank, other in enumerate(values):
            if isinstance(other, _Failure):
                raise OtherProcessError(f"Process {rank} failed: {other.message}")
        return values

    def first[T](self, value: T) -> T:
        """The leader's value."""
        box = [value]
        if self.size > 1:
            self.gather(None)  # the one exchange in which a failure can arrive
            distributed.broadcast_object_list(box, 0, _group("gloo"))
        return box[0]

    def agree(self, what: str, value: Any) -> None:
        """Raise in every process unless all have the same value."""
        values = self.gather(value)
        if others := [rank for rank, other in enumerate(values) if other != values[0]]:
            raise ValueError(
                f"Processes 0 and {others[0]} were given different {what}. Give all the same: "
                f"fit divides the batches among them. {_REMEDY}"
            )

    @contextmanager
    def together(self) -> Iterator[None]:
        """An error in one process is raised in all, so that none is left waiting.

        The block may exchange values through :meth:`gather`, :meth:`first` and :meth:`agree` only.
        """
        try:
            yield
        except OtherProcessError:
            raise
        except Exception as error:
            with suppress(OtherProcessError):
                self.gather(_Failure(str(error)))
            raise
        self.gather(None)

    def total(self, value: Tensor | float) -> float:
        """The sum over the processes."""
        if self.size == 1:
            return float(value)
        values = torch.tensor(float(value), dtype=torch.float64)
        distributed.all_reduce(values, group=_group("gloo"))
        return float(values)

    @torch.no_grad()
    def copy_first(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite tensors with the leader's."""
        alike = defaultdict(list)
        for tensor in tensors if self.size > 1 else ():
            if not nn.parameter.is_lazy(tensor) and tensor.numel() and _is_plain(tensor):
                alike[tensor.dtype].append(tensor)
        for parts in alike.values():
            flat = torch.cat([part.flatten().to(parts[0].device) for part in parts]).cpu()
            distributed.broadcast(flat.view(torch.uint8), 0, _group("gloo"))
            for part, values in zip(parts, flat.split([p.numel() for p in parts]), strict=True):
                if not self.leads:
                    part.copy_(values.view(part.shape))

    def share(self, module: nn.Module) -> None:
        """Give a module the leader's state, even where that decides the shapes."""
        if self.size == 1:
            return
        own = module_state(module)
        state = {
            name: value.detach().cpu() if isinstance(value, Tensor) else value
            for name, value in (own.items() if self.leads else ())
            if not nn.parameter.is_lazy(value)
        }
        with forked_rng(torch.device("cpu")):
            module.load_state_dict(self.first(state), strict=False)
        self.copy_first(buffer for name, buffer in module.named_buffers() if name not in own)

    def part(self, count: int) -> slice:
        """This process's places in a batch. The lowest ranks take any remainder."""
        each, rest = divmod(count, self.size)
        start = self.rank * each + min(self.rank, rest)
        return slice(start, start + each + (self.rank < rest))

    def own_noise(self, device: torch.device, *key: int) -> AbstractContextManager[None]:
        """A random stream for this process, set by ``key``. The shared one stands still."""
        if self.size == 1:
            return nullcontext()
        return seeded(hash((self.rank, *key)) % 2**63, device)

    def common_noise(self, device: torch.device, *key: int) -> AbstractContextManager[None]:
        """:meth:`own_noise`, but the same in every process."""
        return Team(-2, self.size).own_noise(device, *key)

    def gradient_group(self, device: torch.device) -> Any:
        """NCCL if each process has a GPU to itself, which it demands, and else gloo."""
        nccl = device.type == "cuda" and distributed.is_nccl_available()
        card = nccl and (socket.gethostname(), str(torch.cuda.get_device_properties(device).uuid))
        cards = self.gather(card)
        return _group("nccl" if all(cards) and len(set(cards)) == self.size else "gloo")


ALONE = Team()


def _is_plain(tensor: Tensor) -> bool:
    """Whether each entry has memory of its own to be written to."""
    return tensor.layout == torch.strided and all(
        step or length == 1 for step, length in zip(tensor.stride(), tensor.shape, strict=True)
    )


def _group(backend: str) -> Any:
    """All processes, over that backend. None stands for torch's default group."""
    if distributed.get_backend() == backend:
        return None
    groups = _GROUPS.setdefault(distributed.group.WORLD, {})
    if backend not in groups:
        groups[backend] = distributed.new_group(backend=backend)
    return groups[backend]


def _leave() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()
