"""Stand-ins for the file operations of actors, which let a fault strike between any two.

Python's own buffering is kept, so a crash loses just what had not been flushed. `writers` leads
the libraries that write from C through these.
"""

import builtins
import errno
import functools
import io
import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Final, Protocol

from monarch.faults import calls
from monarch.faults.kinds import DiskError, Fault

_ATOMIC_WRITE_BYTES_MAX: Final = 4096  # a crash can cut a longer write short
_STANDARD_STREAMS: Final = (0, 1, 2)
# The functions of `os` that change a path: what each does to it, and which argument names it.
_CHANGES: Final = {
    **dict.fromkeys(("rename", "replace"), ("rename", 1)),
    **dict.fromkeys(("link", "symlink"), ("create", 1)),
    **dict.fromkeys(("remove", "unlink", "rmdir"), ("remove", 0)),
    **dict.fromkeys(("fsync", "fdatasync"), ("sync", 0)),
    "mkdir": ("create", 0),
    "truncate": ("truncate", 0),
}
_real_write, _real_pwrite = os.write, os.pwrite

StandIn = tuple[Any, str, Any, Callable[..., Any]]  # module, name, original, stand-in


class Disk(Protocol):
    """One proc's view of the watched folder."""

    @property
    def alive(self) -> bool:
        """What a dead proc still tries, as it is unwound, is dropped."""

    def covers(self, path: str) -> bool:
        """Asked of each absolute path that is about to be changed."""

    def before(self, size: int, path: str) -> None:
        """A write of `size` bytes, or with 0 some other change, comes next."""

    def making(self, change: str, path: str, source: str = "") -> AbstractContextManager[None]:
        """Encloses a change, in the words of `_CHANGES`. A "sync" of "" is of everything."""

    def writing(self, descriptor: int, size: int, offset: int | None) -> None:
        """Those bytes are written now. With no offset, it is at the descriptor's own."""


FindDisk = Callable[[], Disk | None]


def fail_if_struck(fault: Fault | None) -> None:
    if isinstance(fault, DiskError):
        raise calls.injected_error(fault.error or OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)))


def _write(disk: Disk, path: str, descriptor: int, data: Any, offset: int | None = None) -> int:
    view = memoryview(data).cast("B") if memoryview(data).nbytes else memoryview(b"")
    half = len(view) // 2 if len(view) > _ATOMIC_WRITE_BYTES_MAX else len(view)
    for part in (view[:half], view[half:]):
        if part:
            disk.before(len(part), path)
        while part and disk.alive:
            disk.writing(descriptor, len(part), offset)
            if offset is None:
                written = _real_write(descriptor, part)
            else:
                offset += (written := _real_pwrite(descriptor, part, offset))
            part = part[written:]
    return len(view)


class _WatchedFile(io.FileIO):
    disk: Disk
    path: str
    is_closing = False
    _failure: Exception | None = None  # of the latest write

    def write(self, data: Any) -> int:
        failure, self._failure = self._failure, None
        if failure is not None and self.is_closing:
            raise failure  # closing tries the same data again, which must not undo the fault
        try:
            return _write(self.disk, self.path, self.fileno(), data)
        except Exception as error:
            self._failure = calls.injected_error(error)  # a copy, which holds no frames
            raise


class _Closing:
    raw: Any

    def close(self) -> None:
        self.raw.is_closing = True
        super().close()  # type: ignore[misc]


class _Writer(_Closing, io.BufferedWriter):
    pass


class _ReaderAndWriter(_Closing, io.BufferedRandom):
    pass


def absolute(file: Any, folder_descriptor: int | None = None) -> str:
    try:
        if isinstance(file, int):
            return os.readlink(f"/proc/self/fd/{file}")
        folder = "" if folder_descriptor is None else absolute(folder_descriptor)
        return os.path.abspath(os.path.join(folder, os.fsdecode(file)))
    except (OSError, TypeError):
        return ""


def stand_ins(find_disk: FindDisk) -> list[StandIn]:
    changes = [_changing(name, find_disk) for name in _CHANGES if hasattr(os, name)]
    writes = [_writing(name, find_disk) for name in _WRITES if hasattr(os, name)]
    return [*_opening(find_disk), *changes, *writes, _syncing_all(find_disk)]


def _opening(find_disk: FindDisk) -> list[StandIn]:
    real_open = builtins.open

    @functools.wraps(real_open)
    def open(
        file: Any,
        mode: str = "r",
        buffering: int = -1,
        encoding: str | None = None,
        errors: str | None = None,
        newline: str | None = None,
        closefd: bool = True,
        opener: Any = None,
    ) -> Any:
        arguments = (buffering, encoding, errors, newline, closefd, opener)
        disk = None if set(mode).isdisjoint("wax+") else find_disk()
        # A log handler writes with its lock held, and so must not be made to wait.
        for_logging = disk is not None and sys._getframe(1).f_globals.get("__name__") == "logging"
        if disk is None or not disk.covers(absolute(file)) or for_logging:
            return real_open(file, mode, *arguments)
        nowhere = real_open(os.devnull, mode.replace("x", "w"), *arguments[:4])  # checks them
        if not disk.alive:
            return nowhere
        nowhere.close()
        path = file if isinstance(file, int) else os.fspath(file)
        with disk.making("create", absolute(file)):
            raw = _WatchedFile(path, mode.replace("t", ""), closefd, opener)
        raw.disk, raw.path = disk, absolute(file if opener is None else raw.fileno())
        disk.covers(raw.path)  # an opener, such as tempfile's, may have chosen another
        if buffering == 0 and "b" in mode:
            return raw
        layer = _ReaderAndWriter if "+" in mode else _Writer
        buffered = layer(raw, buffering if buffering > 1 else io.DEFAULT_BUFFER_SIZE)
        if "b" in mode:
            return buffered
        text = io.TextIOWrapper(buffered, encoding, errors, newline, line_buffering=buffering == 1)
        text.mode = mode  # type: ignore[misc]
        return text

    return [(module, "open", real_open, open) for module in (builtins, io)]


def _changing(name: str, find_disk: FindDisk) -> StandIn:
    original, (change, position) = getattr(os, name), _CHANGES[name]

    @functools.wraps(original)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        if (disk := find_disk()) is None or len(args) <= position:
            return original(*args, **kwargs)
        target = args[position]
        target = target.fileno() if change == "sync" and hasattr(target, "fileno") else target
        path = absolute(target, kwargs.get("dir_fd", kwargs.get("dst_dir_fd")))
        if not disk.covers(path):
            return original(*args, **kwargs)
        disk.before(0, path)
        if not disk.alive:
            return None
        source = absolute(args[0], kwargs.get("src_dir_fd")) if change == "rename" else ""
        with disk.making(change, path, source):
            return original(*args, **kwargs)

    return os, name, original, stand_in


def _syncing_all(find_disk: FindDisk) -> StandIn:
    original = os.sync

    @functools.wraps(original)
    def sync() -> None:
        if (disk := find_disk()) is None:
            original()
        else:
            with disk.making("sync", ""):
                original()

    return os, "sync", original, sync


def _read(descriptor: int, count: int, offset: int | None = None) -> bytes:
    count = min(count, os.fstat(descriptor).st_size or count)  # shutil asks for far more
    return os.read(descriptor, count) if offset is None else os.pread(descriptor, count, offset)


# The functions of `os` that write to a descriptor: which argument that is, and how to get the data
# and the offset from all of them.
_WRITES: Final[dict[str, tuple[int, Callable[..., tuple[Any, int | None]]]]] = {
    "write": (0, lambda _, data: (data, None)),
    "pwrite": (0, lambda _, data, offset: (data, offset)),
    "writev": (0, lambda _, buffers: (b"".join(buffers), None)),
    "pwritev": (0, lambda _, buffers, offset, flags=0: (b"".join(buffers), offset)),
    "sendfile": (0, lambda _, in_fd, offset, count: (_read(in_fd, count, offset), None)),
    "copy_file_range": (
        1,
        lambda src, _, count, offset_src=None, offset_dst=None: (
            _read(src, count, offset_src),
            offset_dst,
        ),
    ),
}


def _writing(name: str, find_disk: FindDisk) -> StandIn:
    original, (position, unpack) = getattr(os, name), _WRITES[name]

    @functools.wraps(original)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        descriptor = args[position] if len(args) > position else 0
        if descriptor not in _STANDARD_STREAMS and (disk := find_disk()):
            path = absolute(descriptor)
            if os.path.isfile(path) and disk.covers(path):
                return _write(disk, path, descriptor, *unpack(*args, **kwargs))
        return original(*args, **kwargs)

    return os, name, original, stand_in
