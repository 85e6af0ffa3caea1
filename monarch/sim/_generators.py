"""The global random generators of Python, numpy and torch, as state to save and load.

This happens at every switch between procs. The public `getstate` and `get_state` cost 20 and
160 microseconds a pair, so where a probe proves the layout, the generators' memory is copied.
"""

import ctypes
import importlib.abc
import random
import struct
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple


class Generator(NamedTuple):
    seed: Callable[[int], object]
    save: Callable[[], Any]
    load: Callable[[Any], object]


def _memory(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")


def _python() -> Generator:
    instance: Any = random.random.__self__  # type: ignore[attr-defined]
    _, (*words, index), _ = instance.getstate()
    expected = struct.pack(f"i{len(words)}I", index, *words)
    offset = ctypes.string_at(id(instance), type(instance).__basicsize__).find(expected)
    if offset < 0:
        return Generator(random.seed, random.getstate, random.setstate)
    twister = _memory(id(instance) + offset, len(expected))

    def load(state: tuple[bytes, float | None]) -> None:
        twister[:], instance.gauss_next = state

    return Generator(random.seed, lambda: (twister.tobytes(), instance.gauss_next), load)


def _numpy(module: Any) -> Generator:
    def seed(number: int) -> None:
        module.seed(number % 2**32)

    bits, instance = module.get_bit_generator(), module.mtrand._rand
    if type(bits) is module.MT19937:
        state = module.get_state()
        marker = 1.2345678901234567e89
        module.set_state((*state[:3], 1, marker))
        found = ctypes.string_at(id(instance), type(instance).__basicsize__)
        offset = found.find(struct.pack("d", marker)) - 8  # has_gauss, padding, then gauss
        module.set_state(state)
        expected = state[1].tobytes() + struct.pack("i", state[2])
        twister = _memory(bits.ctypes.state_address, len(expected))
        if offset > 0 and found[offset:].startswith(struct.pack("i", 1)) and twister == expected:
            gauss = _memory(id(instance) + offset, 16)

            def load(state: tuple[bytes, bytes, object]) -> None:
                twister[:], gauss[:], _ = state

            # Each state holds `bits`, so that its memory outlives a `set_bit_generator`.
            return Generator(seed, lambda: (twister.tobytes(), gauss.tobytes(), bits), load)
    return Generator(seed, lambda: module.get_state(legacy=False), module.set_state)


def _torch(module: Any) -> Generator:
    generator = module.default_generator

    def seed(number: int) -> None:
        generator.manual_seed(number)
        module.set_default_dtype(module.float32)

    def load(state: tuple[Any, Any]) -> None:
        generator.set_state(state[0])
        if module.get_default_dtype() is not state[1]:
            module.set_default_dtype(state[1])

    return Generator(seed, lambda: (generator.get_state(), module.get_default_dtype()), load)


_LIBRARIES: dict[str, Callable[[Any], Generator]] = {"numpy.random": _numpy, "torch": _torch}
loaded: dict[str, Generator] = {"random": _python()}


def notice_libraries(on_new: Callable[[str], None]) -> None:
    for name, describe in _LIBRARIES.items():
        module = sys.modules.get(name)
        if name not in loaded and module is not None and _is_complete(name, module):
            loaded[name] = describe(module)
            on_new(name)


def _is_complete(name: str, module: ModuleType) -> bool:
    return name in ImportWatcher.executed or not getattr(module.__spec__, "_initializing", False)


class ImportWatcher(importlib.abc.MetaPathFinder):
    """Code may import a library and draw from it at once, before any switch could seed it."""

    executed: set[str] = set()  # noqa: RUF012

    def __init__(self, on_new: Callable[[str], None]) -> None:
        self._on_new = on_new

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in _LIBRARIES:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            loader = spec.loader

            def exec_module(module: ModuleType) -> None:
                del loader.exec_module
                loader.exec_module(module)
                self.executed.add(name)
                notice_libraries(self._on_new)

            loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec
