"""Runs a script or a module in this proc, as the `python` command would."""

import atexit
import contextlib
import io
import os
import runpy
import sys
import threading
from collections.abc import Sequence
from typing import Any

from monarch.runtime.util import standard_streams


def checked_argv(taker: str, given: Sequence[str | os.PathLike[str]]) -> list[str]:
    argv = [] if isinstance(given, str | os.PathLike) else [os.fspath(it) for it in given]
    if argv in ([], ["-m"]):
        raise ValueError(
            f'{taker} takes a list like ["train.py", ...] or ["-m", "train", ...]: {given!r}'
        )
    return argv


def run_as_main(argv: list[str]) -> dict[str, Any]:
    """`argv` is a path and its arguments, or "-m", a module and its arguments."""
    is_module = argv[0] == "-m"
    saved = sys.argv, list(sys.path)
    sys.argv = argv[is_module:]
    sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.realpath(argv[0])))
    try:
        if is_module:
            return runpy.run_module(argv[1], run_name="__main__", alter_sys=True)
        return runpy.run_path(argv[0], run_name="__main__")
    finally:
        sys.argv, sys.path[:] = saved


def exit_as_python(status: int, namespace: dict[str, Any]) -> None:
    """Ends this proc as Python does after a script with those globals. It does not return."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    flush_files(namespace)
    standard_streams.flush()
    os._exit(status)


def flush_files(namespace: dict[str, Any]) -> None:
    for value in list(namespace.values()):
        if issubclass(type(value), io.IOBase):
            with contextlib.suppress(OSError, ValueError):
                value.flush()
