"""Makes a closed stdin, stdout or stderr harmless.

A new descriptor takes the lowest free number. A socket that took one of these three would receive
whatever the process prints, and libuv aborts when it is asked to close one.
"""

import contextlib
import os
import sys
from typing import Final

_NAMES: Final = ("stdin", "stdout", "stderr")


def plug() -> None:
    """Puts the null device where one is closed. Call it before opening anything that lasts."""
    with contextlib.suppress(OSError):  # whoever opens next will meet the same error
        while (descriptor := os.open(os.devnull, os.O_RDWR)) < len(_NAMES):
            os.set_inheritable(descriptor, True)
        os.close(descriptor)


def replace_missing() -> None:
    """For our own processes, where `sys.stdout` and the like should never be None."""
    plug()
    for descriptor, name in enumerate(_NAMES):
        if getattr(sys, name) is None:
            mode = "w" if descriptor else "r"
            stream = open(descriptor, mode, errors="backslashreplace", closefd=False)  # noqa: SIM115
            setattr(sys, name, stream)


def flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):  # it is closed, or None
            stream.flush()
