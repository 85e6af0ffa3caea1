"""What a host has written and not synced, and so loses when it is lost.

The model is a journalling file system such as ext4. A file's data is safe once that file has been
synced. Changes of names reach the disk in order and at no set time, and any sync forces them all.
So a lost host loses all its unsynced data, and some of its latest changes of names.
"""

import contextlib
import dataclasses
import os
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from random import Random
from typing import Final

from monarch.sim._channel import Stays
from monarch.sim._folder import Folder, outside_any_simulation

_CHANGES_KEPT_MAX: Final = 64  # the older ones count as safe

Inode = tuple[int, int]
Action = Callable[[], object]


@dataclasses.dataclass
class _Dirty:
    """How to turn a file back into what was last synced."""

    host: object
    size: int
    overwritten: list[tuple[int, bytes]] = dataclasses.field(default_factory=list)

    def revert(self, content: bytes) -> bytes:
        data = bytearray(content)
        for offset, old in reversed(self.overwritten):
            data[offset : offset + len(old)] = old
        return bytes(data[: min(self.size, len(content))])


class Unsynced(Stays):
    def __init__(self, folder: Folder, chance: Random) -> None:
        self._folder = folder
        self._chance = chance
        self._files: dict[Inode | None, _Dirty] = {}
        self._changes: deque[tuple[object, Action]] = deque(maxlen=_CHANGES_KEPT_MAX)  # undoings

    def write(self, host: object, path: str, offset: int, size: int) -> None:
        if (inode := _inode(path)) is None:
            return
        dirty, size_now = self._files.get(inode), os.path.getsize(path)
        if dirty is None or dirty.host is not host:  # a shared file system would have flushed it
            dirty = self._files[inode] = _Dirty(host, size_now)
        dirty.size = min(dirty.size, size_now)
        if offset < dirty.size:
            with open(path, "rb") as file:
                old = os.pread(file.fileno(), min(size, dirty.size - offset), offset)
            dirty.overwritten.append((offset, old))

    def expect(self, host: object, change: str, path: str, source: str) -> Action | None:
        """That change is about to be made. Returns what to call if it succeeds."""
        if change == "sync":
            return partial(self.make_safe, path) if path else partial(self._sync_all, host)
        if change == "create" and not os.path.lexists(path):
            return lambda: self._log(host, _sole_inode(path), partial(_remove, path))
        if change not in ("remove", "rename") or source == path:
            return None
        inode, restore = _sole_inode(path), self._restorer(path)

        def undo() -> None:
            if source:
                os.rename(path, source)
            restore()

        return partial(self._log, host, inode, undo)

    def make_safe(self, path: str) -> None:
        self._files.pop(_inode(path), None)
        self._changes.clear()

    @outside_any_simulation()
    def lose(self, host: object) -> None:
        lost = {inode: dirty for inode, dirty in self._files.items() if dirty.host is host}
        for path in self._folder.files() if lost else ():
            if dirty := lost.pop(inode := _inode(path), None):
                path.write_bytes(dirty.revert(path.read_bytes()))
                del self._files[inode]
        undoings: list[Action] = []
        while self._changes and self._changes[-1][0] is host:
            undoings.append(self._changes.pop()[1])
        self._changes.clear()
        with contextlib.suppress(OSError):  # code out of our sight has built on that change
            for undo in undoings[
                : self._chance.choice((0, self._chance.randint(0, len(undoings))))
            ]:
                undo()

    def _sync_all(self, host: object) -> None:
        self._files = {inode: it for inode, it in self._files.items() if it.host is not host}
        self._changes.clear()

    def _log(self, host: object, forgotten: Inode | None, undo: Action) -> None:
        self._files.pop(forgotten, None)  # its number may be used again
        self._changes.append((host, undo))

    def _restorer(self, path: str) -> Action:
        """What puts back whatever is at that path now, as far as it has been synced."""
        if os.path.islink(path):
            return partial(os.symlink, os.readlink(path), path)
        if os.path.isdir(path):
            return partial(os.mkdir, path)
        if not os.path.isfile(path):
            return lambda: None
        content, dirty = Path(path).read_bytes(), self._files.get(_inode(path))
        return partial(Path(path).write_bytes, dirty.revert(content) if dirty else content)


def _inode(path: str | Path) -> Inode | None:
    try:
        status = os.lstat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _sole_inode(path: str) -> Inode | None:
    """None if the file has another name too, under which its record must stay."""
    return _inode(path) if os.path.isfile(path) and os.lstat(path).st_nlink == 1 else None


def _remove(path: str) -> None:
    (os.rmdir if os.path.isdir(path) and not os.path.islink(path) else os.remove)(path)
