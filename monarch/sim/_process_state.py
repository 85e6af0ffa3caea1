"""State that a real process has to itself, swapped in while a simulated proc's code runs."""

import contextlib
import os
import sys
from collections import UserDict
from functools import cached_property
from types import ModuleType
from typing import Any, Protocol, TypeVar, cast

from monarch.sim import _generators

_environ: Any = os.environ
_environb: Any = os.environb
_real_variables = _environ._data
_real_chdir = os.chdir


class _Variables(UserDict[bytes, bytes]):
    """What `os.environ` keeps inside. Few procs look, so it is encoded only when one does."""

    def __init__(self, *layers: dict[str, str]) -> None:
        self._layers = layers

    @cached_property
    def data(self) -> dict[bytes, bytes]:  # type: ignore[override]
        return {os.fsencode(k): os.fsencode(v) for layer in self._layers for k, v in layer.items()}


class Overlay(Protocol):
    """Globals that few procs change, and that only those need to swap."""

    def swap(self) -> None:
        """Trades those in place with those that it holds."""


AnyOverlay = TypeVar("AnyOverlay", bound=Overlay)


class Script:
    """What a process sees as `sys.argv`, as `__main__` and as its working directory."""

    __slots__ = ("argv", "directory", "main")

    def __init__(self, argv: list[str], main: ModuleType, directory: str = "") -> None:
        self.argv = argv
        self.directory = directory
        self.main = main


class ProcessState:
    script = Script(sys.argv, sys.modules["__main__"])  # the real one, unless it has its own

    def __init__(self, seed: int, *environment: dict[str, str]) -> None:
        """The environment comes in layers. With none, it shares the real one."""
        self.seed = seed
        self.variables = _Variables(*environment) if environment else _real_variables
        self.generators: dict[str, Any] = {}
        self.overlays: dict[type, Overlay] = {}

    def overlay(self, kind: type[AnyOverlay]) -> AnyOverlay:
        """Only while this state is the active one."""
        if kind not in self.overlays:
            self.overlays[kind] = kind()
            self.overlays[kind].swap()
        return cast(AnyOverlay, self.overlays[kind])

    def drop_overlays(self) -> None:
        while self.overlays:
            _, overlay = self.overlays.popitem()
            if self is _active:
                overlay.swap()

    def adopt(self, library: str) -> None:
        _generators.loaded[library].seed(self.seed)


class Exports:
    """The variables that a program has changed.

    Libraries put the environment back by clearing it and setting all again, which changes none.
    """

    def __init__(self) -> None:
        self._set: set[str] = set()
        self._removed: dict[str, bytes | None] = {}  # with their last values

    def note(self, key: Any, value: Any = None) -> None:
        """Takes the arguments of `putenv` or `unsetenv`, before `os.environ` has changed."""
        name, current = os.fsdecode(key), _environ._data.get(os.fsencode(key))
        if value is None:
            self._removed[name] = current
        elif os.fsencode(value) != self._removed.pop(name, current):
            self._set.add(name)

    def names(self) -> set[str]:
        return self._set | self._removed.keys()


REAL = ProcessState(0)
_active = REAL
# Where a proc has this process to itself, C code sees its variables too. These are those that its
# program has set.
exported: Exports | None = None


def activate(state: ProcessState) -> ProcessState:
    """Returns the one that was active."""
    global _active
    previous = _active
    if state is not previous:
        theirs, ours = previous.generators, state.generators
        for name, (seed, save, load) in _generators.loaded.items():
            theirs[name] = save()
            if name in ours:
                load(ours[name])
            else:
                seed(state.seed)
        _environ._data = _environb._data = state.variables
        if (outgoing := previous.script) is not (incoming := state.script):
            outgoing.argv, outgoing.main = sys.argv, sys.modules["__main__"]
            sys.argv, sys.modules["__main__"] = incoming.argv, incoming.main
            if outgoing.directory != incoming.directory:
                with contextlib.suppress(OSError):  # it has been removed
                    _real_chdir(incoming.directory)
        if previous.overlays or state.overlays:
            for overlay in (*previous.overlays.values(), *state.overlays.values()):
                overlay.swap()
        _active = state
    return previous


def note_directory() -> None:
    """The working directory may have changed. Asking at each switch would cost a system call."""
    with contextlib.suppress(FileNotFoundError):
        _active.script.directory = os.getcwd()


def has_own_environment() -> bool:
    return _environ._data is not _real_variables


def real_variables() -> dict[str, str]:
    return {os.fsdecode(name): os.fsdecode(value) for name, value in _real_variables.items()}


def real_variable(name: str) -> str | None:
    value = _real_variables.get(os.fsencode(name))
    return None if value is None else os.fsdecode(value)


def on_new_library(name: str) -> None:
    if _active is not REAL:
        REAL.generators[name] = _generators.loaded[name].save()
        _active.adopt(name)


def active() -> ProcessState:
    return _active
