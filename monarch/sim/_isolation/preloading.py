"""Imports libraries in the template, and finds those that must not be imported there.

A library may read a variable such as `RANK` as it loads, or start a thread, which a fork would
lack. Each proc must then import it for itself, along with every module that imports it.
"""

import contextlib
import importlib
import os
import sys
import threading
import traceback
from collections.abc import Collection, Iterable
from typing import Any
from unittest import mock

from monarch.runtime.util import Author, author_of


def imported_libraries() -> list[str]:
    """In the order in which they were loaded."""
    specs = (
        (name, getattr(module, "__dict__", {}).get("__spec__"))
        for name, module in list(sys.modules.items())
    )
    return [
        name
        for name, spec in specs
        if spec and spec.name == name and spec.has_location and not name.endswith("__main__")
        if author_of(spec.origin) in (Author.LIBRARY, Author.FEATURE)
    ]


def preload(
    modules: Iterable[str], varying: Collection[str]
) -> tuple[set[str], dict[str, str | None]]:
    """Gives the modules that are unfit, and the variables that were read, with their values."""
    unfit: set[str] = set()
    read: dict[str, str | None] = {}
    environ: Any = os.environ
    start = threading.Thread.start

    def note_unfit() -> None:
        frames = (frame for frame, _ in traceback.walk_stack(None))
        unfit.update(it.f_globals["__name__"] for it in frames if it.f_code.co_name == "<module>")

    class Watched(dict[bytes, bytes]):
        def __getitem__(self, key: bytes) -> bytes:
            value = self.get(key)
            read.setdefault(name := os.fsdecode(key), None if value is None else os.fsdecode(value))
            if name in varying:
                note_unfit()
            return super().__getitem__(key)

    def start_thread(thread: threading.Thread) -> None:
        note_unfit()
        start(thread)

    with (
        mock.patch.object(environ, "_data", Watched(environ._data)),
        mock.patch.object(threading.Thread, "start", start_thread),
    ):
        for name in modules:
            with contextlib.suppress(Exception):  # the proc will meet that error for itself
                importlib.import_module(name)
    return unfit - {"__main__"}, read
