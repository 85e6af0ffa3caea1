"""Keeps the script's globals tied to each other when they reach a proc at different times.

Say that `model` has arrived, and that `optimizer`, which holds its parameters, arrives later. The
second message brings a new `model` too, which the proc throws away because it has one. The
optimizer must then hold the parameters of the model that was kept, and not those of the copy.

So the sender looks for objects that a global shares with another global, or with a definition. It
sends each with its *places*: a global's name, and the path from there to the object. If the
receiver keeps one of those globals, it uses what it finds at that place.
"""

import contextlib
import enum
import io
import pickle
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, Final, NamedTuple

from monarch.runtime.proc.pickling.editions import Version
from monarch.runtime.proc.pickling.script import Namespace

# These have no state to share, or keep their identity by other means.
_NEVER_SHARED: Final = (
    str | bytes | tuple | frozenset | type | enum.Enum | FunctionType | BuiltinFunctionType
) | ModuleType
_ATOMS: Final = frozenset({int, float, bool, str, bytes, type(None)})

Step = tuple[bool, Any]  # whether it is an attribute rather than an item, and its name or key


class Place(NamedTuple):
    namespace: Namespace
    name: str
    sender: str
    version: Version
    path: tuple[Step, ...] = ()


def shared_between(ours: Mapping[int, object], theirs: Mapping[int, object]) -> set[int]:
    """Each is the objects in one value, by their id()."""
    return {id for id in ours.keys() & theirs.keys() if _has_identity(ours[id])}


def _has_identity(value: object) -> bool:
    is_stateful = hasattr(value, "__dict__") or hasattr(type(value), "__setitem__")
    is_stateful = is_stateful or isinstance(value, set) or type(value) is object
    return is_stateful and not isinstance(value, _NEVER_SHARED)


def paths_to(wanted: set[int], root: object) -> Iterator[tuple[int, tuple[Step, ...]]]:
    """The shortest path to each of the objects with those ids, if it has one."""
    left, seen = set(wanted), {id(root)}
    queue: deque[tuple[Any, tuple[Step, ...]]] = deque([(root, ())])
    while queue and left:
        value, path = queue.popleft()
        if id(value) in left:
            left.remove(id(value))
            yield id(value), path
        for step, inner in _steps_from(value):
            if type(inner) not in _ATOMS and id(inner) not in seen:
                seen.add(id(inner))
                queue.append((inner, (*path, step)))


def _steps_from(value: object) -> Iterator[tuple[Step, object]]:
    if isinstance(value, dict):
        yield from (((False, key), it) for key, it in value.items() if type(key) in _ATOMS)
    elif isinstance(value, list | tuple):
        yield from (((False, index), it) for index, it in enumerate(value))
    if not isinstance(value, _NEVER_SHARED):
        yield from (((True, name), it) for name, it in getattr(value, "__dict__", {}).items())


class WithPlaces:
    """A pickle whose persistent ids are pairs of an object's places and a copy of it."""

    def __init__(self, data: bytes, buffers: Sequence[pickle.PickleBuffer]) -> None:
        self._parts = data, buffers

    def __reduce__(self) -> tuple[Any, ...]:
        return _load, self._parts


def _load(data: bytes, buffers: Sequence[Any]) -> Any:
    return _Unpickler(io.BytesIO(data), buffers=buffers).load()


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, pair: tuple[Sequence[Place], object]) -> object:
        places, copy = pair
        for namespace, name, sender, version, path in places:
            if namespace.keeps(name, sender, version):
                with contextlib.suppress(LookupError, TypeError):  # the proc has rearranged it
                    found = namespace.names[name]
                    for is_attribute, key in path:
                        found = _item(vars(found) if is_attribute else found, key)
                    if type(found) is type(copy):
                        return found
        return copy


def _item(container: Any, key: object) -> object:
    if isinstance(container, dict) and key not in container:  # a defaultdict would add it
        raise KeyError(key)
    return container[key]
