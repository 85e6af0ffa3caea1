"""The file that remembers a running job, and the contexts that let one folder have several."""

import contextlib
import fcntl
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Final

from monarch.job._errors import JobError

StrPath = str | os.PathLike[str]

DEFAULT_JOB_PATH: Final = ".monarch/job_state.pkl"
DEFAULT_CONTEXT: Final = "default"
_DEFAULT = Path(DEFAULT_JOB_PATH)
_CONTEXTS = _DEFAULT.with_name("contexts")  # a folder for each
_CURRENT = _DEFAULT.with_name("context")  # a link to one of those; absent for the default


class Cache:
    def __init__(self, path: StrPath = DEFAULT_JOB_PATH) -> None:
        chosen = context_path(current_context()) if Path(path) == _DEFAULT else Path(path)
        self.path = chosen.absolute()  # the script may change directory

    @classmethod
    def of_context(cls, name: str) -> "Cache":
        return cls(context_path(name).absolute())

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Two scripts that start together must not both allocate."""
        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = os.open(f"{self.path}.lock", os.O_RDWR | os.O_CREAT, 0o600)
        except OSError as error:
            raise JobError(
                f"cannot keep a job in {self.path}: {error.strerror}."
                " Choose another cached_path, or None"
            ) from None
        try:
            with contextlib.suppress(OSError):  # some cluster file systems have no locks
                fcntl.flock(lock, fcntl.LOCK_EX)
            yield
        finally:
            os.close(lock)

    def read(self) -> bytes | None:
        try:
            with self.path.open("rb") as file:
                status, data = os.fstat(file.fileno()), file.read()
        except FileNotFoundError:
            return None
        except OSError as error:
            raise JobError(f"cannot read {self.path}: {error.strerror}") from None
        if status.st_uid != os.geteuid() or status.st_mode & 0o022:
            raise JobError(
                f"{self.path} names commands to run, and another user can change it."
                " If you trust it, make it yours, with mode 600"
            )
        # A user may have made an empty file to pass as `cached_path`. Ours is never written so.
        return data if data or self.path.name == _DEFAULT.name else None


def write_private(path: StrPath, data: bytes) -> None:
    """With mode 0600, and all at once."""
    path = Path(path)
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}-")
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)  # or a power cut could leave the name with nothing behind it
        os.replace(draft, path)
    except BaseException:
        os.unlink(draft)
        raise


def contexts() -> list[str]:
    return [DEFAULT_CONTEXT, *sorted(folder.name for folder in _CONTEXTS.glob("*/"))]


def current_context() -> str:
    return _CURRENT.readlink().name if _CURRENT.is_symlink() else DEFAULT_CONTEXT


def context_path(name: str) -> Path:
    return _DEFAULT if name == DEFAULT_CONTEXT else _CONTEXTS / name / _DEFAULT.name


def create_context(name: str) -> None:
    if not re.fullmatch(r"\w[\w.-]{0,99}", name):
        raise JobError(f"{name!r} cannot name a context: use letters, digits, '_', '-' and '.'")
    if name in contexts():
        raise JobError(f"context {name!r} already exists")
    _DEFAULT.parent.mkdir(mode=0o700, exist_ok=True)
    (_CONTEXTS / name).mkdir(parents=True)


def require_context(name: str) -> None:
    if name not in contexts():
        raise JobError(f"there is no context {name!r}; there are: {', '.join(contexts())}")


def use_context(name: str) -> None:
    require_context(name)
    _CURRENT.unlink(missing_ok=True)
    if name != DEFAULT_CONTEXT:
        _CURRENT.symlink_to(Path(_CONTEXTS.name, name))


def remove_context(name: str) -> None:
    require_context(name)
    if name == current_context():
        use_context(DEFAULT_CONTEXT)
    shutil.rmtree(_CONTEXTS / name)
