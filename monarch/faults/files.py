"""Stand-ins for the file operations of actors, which let a fault strike between any two.

Python's own buffering is kept, so a crash loses just what had not been flushed.
"""

import builtins
import functools
import io
import os
import sys
from collections.abc import Callable
from typing import Any, Final, Protocol

_ATOMIC_WRITE_BYTES_MAX: Final = 4096  # a crash can cut a longer write short
_RENAMES: Final = ("rename", "replace", "link", "symlink")
_REMOVALS: Final = ("remove", "unlink", "rmdir", "mkdir", "truncate")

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


class _WatchedFile(io.FileIO):
    disk: Disk
    path: str

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        half = len(view) // 2 if len(view) > _ATOMIC_WRITE_BYTES_MAX else len(view)
        for part in (view[:half], view[half:]):
            if part:
                self.disk.before(len(part), self.path)
            while part and self.disk.alive:
                part = part[super().write(part) :]
        return len(view)


def _absolute(file: Any, folder_descriptor: int | None = None) -> str:
    try:
        if isinstance(file, int):
            return os.readlink(f"/proc/self/fd/{file}")
        folder = "" if folder_descriptor is None else _absolute(folder_descriptor)
        return os.path.abspath(os.path.join(folder, os.fsdecode(file)))
    except (OSError, TypeError):
        return ""


def stand_ins(find_disk: Callable[[], Disk | None]) -> list[StandIn]:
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
        if disk is None or not disk.covers(_absolute(file)) or for_logging:
            return real_open(file, mode, *arguments)
        nowhere = real_open(os.devnull, mode.replace("x", "w"), *arguments[:4])  # checks them
        if not disk.alive:
            return nowhere
        nowhere.close()
        path = file if isinstance(file, int) else os.fspath(file)
        raw = _WatchedFile(path, mode.replace("t", ""), closefd, opener)
        raw.disk, raw.path = disk, _absolute(file)
        if buffering == 0 and "b" in mode:
            return raw
        layer = io.BufferedRandom if "+" in mode else io.BufferedWriter
        buffered = layer(raw, buffering if buffering > 1 else io.DEFAULT_BUFFER_SIZE)
        if "b" in mode:
            return buffered
        text = io.TextIOWrapper(buffered, encoding, errors, newline, line_buffering=buffering == 1)
        text.mode = mode  # type: ignore[misc]
        return text

    def watching(name: str) -> StandIn:
        original = getattr(os, name)

        @functools.wraps(original)
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            if disk := find_disk():
                changed = args[1:2] if name in _RENAMES else args[:1]
                folder = kwargs.get("dir_fd", kwargs.get("dst_dir_fd"))
                if changed and disk.covers(path := _absolute(changed[0], folder)):
                    disk.before(0, path)
                    if not disk.alive:
                        return None
            return original(*args, **kwargs)

        return os, name, original, stand_in

    opens: list[StandIn] = [(module, "open", real_open, open) for module in (builtins, io)]
    return opens + [watching(name) for name in (*_RENAMES, *_REMOVALS, "fsync", "sendfile")]


def torch_stand_in(torch: Any, find_disk: Callable[[], Disk | None]) -> StandIn:
    """Given a path, `torch.save` writes from C++, out of our sight."""
    original = torch.serialization.save

    @functools.wraps(original)
    def save(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        disk = find_disk()
        to_path = isinstance(f, str | os.PathLike)
        if disk is None or not disk.covers(_absolute(f if to_path else getattr(f, "name", None))):
            original(obj, f, *args, **kwargs)
            return
        whole = io.BytesIO()
        original(obj, whole, *args, **kwargs)
        if to_path:
            with builtins.open(f, "wb") as file:
                file.write(whole.getbuffer())
        else:
            f.write(whole.getbuffer())
            f.flush()

    return torch, "save", original, save
