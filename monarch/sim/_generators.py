"""The global random generators of Python, numpy and torch, as state to save and load.

This happens at every switch between procs. The public `getstate` and `get_state` cost 20 and
160 microseconds a pair, so where a probe proves the layout, the generators' memory is copied.
"""

import ctypes
import random
import struct
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from monarch.faults.imports import ImportWatcher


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


def watcher(on_new: Callable[[str], None]) -> ImportWatcher:
    """Code may import a library and draw from it at once, before any switch could seed it."""

    def notice(module: ModuleType) -> None:
        loaded[module.__name__] = _LIBRARIES[module.__name__](module)
        on_new(module.__name__)

    return ImportWatcher(_LIBRARIES, notice)
