"""Keeps a script that has fake weights from replacing or pruning a real checkpoint.

A fake checkpoint holds shapes and is small. So a large file that is older than the estimate is the
user's own, and the script may not destroy it.
"""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, Final

from monarch.faults.imports import ImportWatcher

_PRECIOUS_BYTES: Final = 2**20
# These open their files in compiled code, which Python's audit does not see.
_WRITERS: Final = {"torch": ("save", "f"), "safetensors.torch": ("save_file", "filename")}


def guard_files(older_than_s: float, refuse: Callable[[str], None]) -> None:
    """For good, so only in a rank's own process."""

    def check(path: Any) -> None:
        if isinstance(path, str | bytes | os.PathLike):
            for each in _files_in(os.fsdecode(path)):
                if _is_precious(each, older_than_s):
                    refuse(
                        problem := f"the script was about to overwrite or remove {each}, though its"
                        " weights are fake. Point it at another folder, or give --scratch."
                    )
                    raise PermissionError(problem)

    def audit(event: str, args: tuple[Any, ...]) -> None:
        if event == "open" and args[2] & os.O_TRUNC:
            check(args[0])
        elif event == "os.rename":
            check(args[0])  # a rotation of checkpoints would go on to remove it
            check(args[1])
        elif event in ("os.remove", "os.truncate", "shutil.rmtree"):
            check(args[0])

    def watch(module: Any) -> None:
        name, parameter = _WRITERS[module.__name__]
        original = getattr(module, name)

        @functools.wraps(original)
        def write(*args: Any, **kwargs: Any) -> Any:
            check(args[1] if len(args) > 1 else kwargs.get(parameter))
            return original(*args, **kwargs)

        setattr(module, name, write)

    sys.addaudithook(audit)
    sys.meta_path.insert(0, watcher := ImportWatcher(_WRITERS.keys(), watch))
    watcher.catch_up()


def _files_in(path: str) -> Iterator[str]:
    yield path
    for folder, _, names in os.walk(path):
        yield from (os.path.join(folder, name) for name in names)


def _is_precious(path: str, older_than_s: float) -> bool:
    with contextlib.suppress(OSError):
        found = os.stat(path)
        return found.st_size > _PRECIOUS_BYTES and found.st_ctime < older_than_s
    return False
