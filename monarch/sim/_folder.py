"""A run's own temporary folder."""

import os
import tempfile
from pathlib import Path

from monarch.sim._carriers import here


class Folder:
    """Made when first asked for, and removed when the simulation is collected or Python exits."""

    def __init__(self) -> None:
        self.written_elsewhere: str | None = None
        self._directory: tempfile.TemporaryDirectory[str] | None = None
        self._prefix = "\0"

    @property
    def path(self) -> Path:
        if self._directory is None:
            proc, here.proc = here.proc, None  # for the real `tempfile`
            try:
                self._directory = tempfile.TemporaryDirectory(prefix="monarch-sim-")
            finally:
                here.proc = proc
            self._prefix = self._directory.name + os.sep
        return Path(self._directory.name)

    def notice(self, path: str) -> bool:
        """Is this path, which is about to be changed, inside?"""
        if (path + os.sep).startswith(self._prefix):
            return True
        if path.startswith("/") and not path.startswith("/dev/") and "__pycache__" not in path:
            self.written_elsewhere = self.written_elsewhere or path
        return False

    def conceal(self, text: str) -> str:
        return text.replace(self._prefix.removesuffix(os.sep), "<tmp_path>")

    def remove(self) -> None:
        if self._directory is not None:
            self._directory.cleanup()
