"""Files that appear whole or not at all."""

import errno
import os
import platform
import re
import tempfile
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_PARTIAL = re.compile(r"\.pyro-genuq-(?P<host>\d+)-(?P<process>\d+)-[0-9a-f]{32}\.partial")
_ABANDONED = 24 * 3600  # seconds without a write


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield an empty file beside ``path``, which takes its place if the block ends well."""
    path = Path(path).resolve()  # write through a link, not over it
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(path.parent)
    partial = path.with_name(f".pyro-genuq-{_host()}-{os.getpid()}-{uuid.uuid4().hex}.partial")
    try:
        partial.touch(exist_ok=False)
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        if path.exists():
            partial.chmod(path.stat().st_mode)
        partial.replace(path)
    except OSError as error:
        if error.errno not in _FULL:
            raise
        raise OSError(
            error.errno,
            f"{path} could not be written: {os.strerror(error.errno)}. Any earlier file of that "
            "name is unchanged. Free some space, or choose another place.",
        ) from error
    finally:
        partial.unlink(missing_ok=True)


def _remove_abandoned(folder: Path) -> None:
    """Remove what killed writers left. Only its age tells that of another machine's file."""
    for partial in folder.glob(".pyro-genuq-*.partial"):
        if found := _PARTIAL.fullmatch(partial.name):
            import psutil

            dead = found["host"] == _host() and not psutil.pid_exists(int(found["process"]))
            with suppress(OSError):  # it may be gone by now, or another user's
                if dead or time.time() - partial.stat().st_mtime > _ABANDONED:
                    partial.unlink()


def _host() -> str:
    return str(zlib.crc32(platform.node().encode()))


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    """Write ``content``. A file that is already there is replaced whole or not at all."""
    with replacing(path) as partial:
        partial.write_bytes(content)


def check_writable(path: str | os.PathLike[str], overwrite: bool) -> None:
    """Refuse, before any long work, a path that could not be written. Nothing is left behind."""
    target = Path(os.path.realpath(path))
    if os.path.isdir(target) or os.fspath(path).endswith(("/", os.sep)):
        raise IsADirectoryError(f"{path} is a folder. Give the name of a file in it.")
    if os.path.lexists(target):
        if not (os.path.isfile(target) and os.access(target, os.W_OK)):
            raise PermissionError(f"{path} is read-only or not a plain file. Choose another name.")
        if not overwrite:
            raise FileExistsError(f"{path} exists. Choose another name, or ask to overwrite it.")
    folder = next((p for p in target.parents if os.path.lexists(p)), target.parent)
    try:
        # Only a trial shows a read-only disk or a name that the file system does not take.
        with tempfile.TemporaryDirectory(dir=folder, prefix=".") as trial:
            write_atomically(trial / target.relative_to(folder), b"")
    except OSError as error:
        raise type(error)(
            f"{path} cannot be written in {folder} ({error.strerror}). Choose another place."
        ) from error
