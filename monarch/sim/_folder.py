"""A run's own temporary folder."""

import contextlib
import os
import shutil
import tempfile
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path

from monarch.sim._carriers import here
from monarch.sim._channel import Stays

_real_time = time.time


@contextlib.contextmanager
def outside_any_simulation() -> Iterator[None]:
    proc, here.proc = here.proc, None
    try:
        yield
    finally:
        here.proc = proc


@outside_any_simulation()
def _remove(path: str) -> None:
    shutil.rmtree(path, ignore_errors=True)


class Folder(Stays):
    """Made when first asked for, and removed when the simulation is collected or Python exits."""

    def __init__(self) -> None:
        self.written_elsewhere: str | None = None
        self.scratch: list[str] = []  # the user's folders that count as this one does
        self.remove: Callable[[], object] = lambda: None
        self._path: str | None = None
        self._names_seen: set[str] = set()
        self._began_s = _real_time()

    @property
    def path(self) -> Path:
        if self._path is None:
            with outside_any_simulation():
                self._path = tempfile.mkdtemp(prefix="monarch-sim-")
            self.remove = weakref.finalize(self, _remove, self._path)
        return Path(self._path)

    def notice(self, path: str) -> bool:
        """Is this path, which is about to be changed, inside?"""
        for folder in (self._path, *self.scratch):
            if folder is not None and (path + os.sep).startswith(folder + os.sep):
                self._names_seen.add(os.path.basename(path))
                return True
        if path.startswith("/") and not path.startswith("/dev/") and "__pycache__" not in path:
            self.written_elsewhere = self.written_elsewhere or path
        return False

    def files(self) -> list[Path]:
        folders = [Path(folder) for folder in (self._path, *self.scratch) if folder is not None]
        return sorted(path for folder in folders for path in folder.rglob("*") if path.is_file())

    def written_unseen(self) -> list[str]:
        """The names of the files that were written in this run by nothing with a stand-in."""
        fresh = {path.name for path in self.files() if path.stat().st_mtime > self._began_s}
        return sorted(fresh - self._names_seen)

    def conceal(self, text: str) -> str:
        return text if self._path is None else text.replace(self._path, "<tmp_path>")
