"""State that a real process has to itself, swapped in while a simulated proc's code runs."""

import os
from collections import UserDict
from functools import cached_property
from typing import Any

from monarch.sim import _generators

_environ: Any = os.environ
_environb: Any = os.environb
_real_variables = _environ._data


class _Variables(UserDict[bytes, bytes]):
    """What `os.environ` keeps inside. Few procs look, so it is encoded only when one does."""

    def __init__(self, *layers: dict[str, str]) -> None:
        self._layers = layers

    @cached_property
    def data(self) -> dict[bytes, bytes]:  # type: ignore[override]
        return {os.fsencode(k): os.fsencode(v) for layer in self._layers for k, v in layer.items()}


class ProcessState:
    def __init__(self, seed: int, *environment: dict[str, str]) -> None:
        """The environment comes in layers. With none, it shares the real one."""
        self._seed = seed
        self._variables = _Variables(*environment) if environment else _real_variables
        self.generators: dict[str, Any] = {}

    def take_over_from(self, previous: "ProcessState") -> None:
        theirs, ours = previous.generators, self.generators
        for name, (seed, save, load) in _generators.loaded.items():
            theirs[name] = save()
            if name in ours:
                load(ours[name])
            else:
                seed(self._seed)
        _environ._data = _environb._data = self._variables

    def adopt(self, library: str) -> None:
        _generators.loaded[library].seed(self._seed)


REAL = ProcessState(0)
_active = REAL


def activate(state: ProcessState) -> ProcessState:
    """Returns the one that was active."""
    global _active
    previous = _active
    if state is not previous:
        state.take_over_from(previous)
        _active = state
    return previous


def has_own_environment() -> bool:
    return _environ._data is not _real_variables


def on_new_library(name: str) -> None:
    if _active is not REAL:
        REAL.generators[name] = _generators.loaded[name].save()
        _active.adopt(name)


def active() -> ProcessState:
    return _active
