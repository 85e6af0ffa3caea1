"""Imports libraries in the template, and finds those that must not be imported there.

A library may read `sys.argv` or a variable such as `RANK` as it loads, or start a thread, which a
fork would lack. Each proc must then import it for itself, along with every module that imports it.
"""

import builtins
import importlib
import importlib.abc
import os
import sys
import threading
import traceback
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple
from unittest import mock

from monarch.runtime.util import Author, author_of


class Imports(importlib.abc.MetaPathFinder):
    """Notes the order in which a proc's imports begin, since circular ones work in no other."""

    def __init__(self) -> None:
        self._names: dict[str, None] = {}

    def find_spec(self, name: str, path: Any, target: Any = None) -> None:
        self._names[name] = None

    def of_libraries(self) -> list[str]:
        specs = ((it, getattr(sys.modules.get(it), "__spec__", None)) for it in list(self._names))
        return [
            name
            for name, spec in specs
            if spec and spec.name == name and spec.has_location
            if author_of(spec.origin) in (Author.LIBRARY, Author.FEATURE)
        ]


class Preloaded(NamedTuple):
    unfit: set[str]  # modules
    read: dict[
        str, set[str | None]
    ]  # variables, with the values that would have made no difference


def is_fit(module: str, unfit: set[str]) -> bool:
    parts = module.split(".")
    return unfit.isdisjoint(".".join(parts[: end + 1]) for end in range(len(parts)))


def preload(modules: Iterable[str], varying: Collection[str]) -> Preloaded:
    unfit: set[str] = set()
    read: dict[str, set[str | None]] = {}
    environ: Any = os.environ
    start, plain_import = threading.Thread.start, builtins.__import__

    def note_unfit() -> None:
        frames = (frame for frame, _ in traceback.walk_stack(None))
        unfit.update(it.f_globals["__name__"] for it in frames if it.f_code.co_name == "<module>")

    class Watched(dict[bytes, bytes]):
        def __getitem__(self, key: bytes) -> bytes:
            # It differs in each test, and libraries that scan all variables, as tqdm does, read it.
            if key == b"PYTEST_CURRENT_TEST":
                return super().__getitem__(key)
            value = self.get(key)
            read.setdefault(
                name := os.fsdecode(key), {None if value is None else os.fsdecode(value)}
            )
            if name in varying:
                note_unfit()
            return super().__getitem__(key)

    class Arguments(list[str]):
        def __getitem__(self, index: Any) -> Any:
            note_unfit()
            return super().__getitem__(index)

        def __iter__(self) -> Iterator[str]:
            note_unfit()
            return super().__iter__()

        def __contains__(self, item: object) -> bool:
            note_unfit()
            return super().__contains__(item)

        def __len__(self) -> int:
            note_unfit()
            return super().__len__()

    def start_thread(thread: threading.Thread) -> None:
        note_unfit()
        start(thread)

    def watched_import(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        """Finds dependents in this pass, since each further pass needs a new template."""
        module = plain_import(name, globals, locals, fromlist, level)
        if unfit:
            names = [f"{module.__name__}.{it}" for it in fromlist] if fromlist else [name]
            if not all(is_fit(it, unfit) for it in names):
                note_unfit()
        return module

    variables, watched = environ._data, Watched(environ._data)
    with (
        mock.patch.object(environ, "_data", watched),
        mock.patch.object(threading.Thread, "start", start_thread),
        mock.patch.object(builtins, "__import__", watched_import),
        mock.patch.object(sys, "argv", Arguments(sys.argv)),
    ):
        for name in modules:
            try:
                importlib.import_module(name)
            except ModuleNotFoundError as error:
                unfit.update([name] * (error.name != name))  # else it has just left the path
            except Exception:  # which may have left a package half made
                unfit.add(name)
    variables.update(watched)
    for name, values in read.items():
        values.add(os.environ.get(name))  # a library may have set it
    return Preloaded(unfit - {"__main__"}, read)
