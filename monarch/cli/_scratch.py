"""`--scratch` and `--same`: the folder that a job writes, and the result that it must leave there.

A job can write by ways that no stand-in sees, so it never gets the user's own files. Their folder
is renamed aside, each run has a fresh copy under the old name, and the folder is renamed back at
the end. If we are killed first, it is still whole, and the next command says where.
"""

import contextlib
import os
import shutil
import signal
from collections.abc import Callable, Iterator
from pathlib import Path

import click


@contextlib.contextmanager
def _deferring_ctrl_c() -> Iterator[None]:
    landed: list[int] = []
    previous = signal.signal(signal.SIGINT, lambda number, _: landed.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        if landed:
            signal.raise_signal(signal.SIGINT)


class Scratch:
    def __init__(self, path: str, same: str | None, script: str) -> None:
        self._folder = Path(path).resolve()
        self.names = sorted({os.path.abspath(path), str(self._folder)})
        for what, needed in (("the working directory", "."), ("the script", script)):
            if Path(needed).resolve().is_relative_to(self._folder):
                raise click.UsageError(
                    f"--scratch {path} holds {what}; give the job its own folder"
                )
        if not self._folder.parent.is_dir():
            raise click.UsageError(f"--scratch: there is no folder {self._folder.parent}")
        self.same = None if same is None else Path(same).resolve()
        if self.same and self._folder not in self.same.parents:
            raise click.UsageError(f"--same {same} must be inside --scratch {path}")
        self._aside = self._folder.with_name(f"{self._folder.name}.monarch-aside")
        self._original = self._aside / "original"
        self._expected: bytes | None = None

    @contextlib.contextmanager
    def borrowed(self, on_kept: Callable[[Path], None] | None = None) -> Iterator[None]:
        """With `on_kept`, what the last run left gets a name of its own, and is not removed."""
        with contextlib.ExitStack() as undo:
            self._set_aside(undo, on_kept)
            yield

    @_deferring_ctrl_c()
    def _set_aside(
        self, undo: contextlib.ExitStack, on_kept: Callable[[Path], None] | None
    ) -> None:
        try:
            self._aside.mkdir()  # which also keeps a second command out
        except FileExistsError:
            raise click.ClickException(
                f"{self._aside} exists, so another command is using {self._folder}, or was killed."
                f" If it was killed, your files are in {self._original}: move that back in place"
                f" of {self._folder}, and remove {self._aside}."
            ) from None
        except OSError as error:
            raise click.ClickException(f"cannot set {self._folder} aside: {error}") from None
        try:
            with contextlib.suppress(FileNotFoundError):
                self._folder.rename(self._original)
        except OSError as error:
            self._aside.rmdir()
            raise click.ClickException(f"cannot set {self._folder} aside: {error}") from None
        undo.callback(self._put_back, on_kept)

    @_deferring_ctrl_c()
    def _put_back(self, on_kept: Callable[[Path], None] | None) -> None:
        kept, number = self._aside / "last", 0
        while on_kept and (not number or os.path.lexists(kept)):
            number += 1
            kept = self._folder.with_name(f"{self._folder.name}.run-{number}")
        with contextlib.suppress(FileNotFoundError):
            self._folder.rename(kept)
        if self._original.exists():
            self._original.rename(self._folder)
        _remove(self._aside / "last")
        self._aside.rmdir()
        if on_kept and kept.exists():
            on_kept(kept)

    def reset(self) -> None:
        assert self._aside.is_dir(), "the folder in place is the user's own"
        _remove(self._folder)
        if self._original.exists():
            shutil.copytree(self._original, self._folder, symlinks=True)
        else:
            self._folder.mkdir()

    def check_result(self) -> None:
        """The first result is the one that the others must equal."""
        if self.same is None:
            return
        if not self.same.is_file():
            raise AssertionError(f"the run left no file {self.same}")
        result = self.same.read_bytes()
        if self._expected is None:
            self._expected = result
        elif result != self._expected:
            is_short = max(len(result), len(self._expected)) <= 100
            detail = f": {result!r}, not {self._expected!r}" if is_short else ""
            raise AssertionError(f"{self.same.name} differs from the undisturbed run's{detail}")


def _remove(copy: Path) -> None:
    if copy.is_symlink() or copy.is_file():
        copy.unlink()
    elif copy.exists():
        copy.chmod(0o700)  # it has the original's modes, which may be read-only
        for entry in list(copy.iterdir()):
            if entry.is_dir():
                _remove(entry)
            else:
                entry.unlink()
        copy.rmdir()
