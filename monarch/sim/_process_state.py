"""State that a real process has to itself, swapped in while a simulated proc's code runs."""

import os
from typing import Any

from monarch.sim import _generators

_environ: Any = os.environ
_environb: Any = os.environb


class ProcessState:
    def __init__(self, seed: int, environment: dict[str, str] | None) -> None:
        """With no environment, it shares the real one."""
        self._seed = seed
        self._environment = environment
        self._encoded = _environ._data if environment is None else None
        self.generators: dict[str, Any] = {}

    def save(self) -> None:
        for name, generator in _generators.loaded.items():
            self.generators[name] = generator.save()

    def load(self) -> None:
        for name, generator in _generators.loaded.items():
            if (state := self.generators.get(name)) is None:
                generator.seed(self._seed)
            else:
                generator.load(state)
        if self._encoded is None:
            assert self._environment is not None
            self._encoded = {os.fsencode(k): os.fsencode(v) for k, v in self._environment.items()}
            self._environment = None
        _environ._data = _environb._data = self._encoded

    def adopt(self, library: str) -> None:
        _generators.loaded[library].seed(self._seed)


REAL = ProcessState(0, None)
_active = REAL


def activate(state: ProcessState) -> ProcessState:
    """Returns the one that was active."""
    global _active
    previous = _active
    if state is not previous:
        previous.save()
        state.load()
        _active = state
    return previous


def has_own_environment() -> bool:
    return _environ._data is not REAL._encoded


def on_new_library(name: str) -> None:
    if _active is not REAL:
        REAL.generators[name] = _generators.loaded[name].save()
        _active.adopt(name)


def active() -> ProcessState:
    return _active
