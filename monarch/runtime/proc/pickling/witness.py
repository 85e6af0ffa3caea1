"""A quick way to tell that a class would still pickle as it did: nothing in it has been replaced.

It holds the identity of all that the class refers to. That says everything only about objects
with no state but their references, so a class with any other in it has no witness.
"""

import copyreg
import gc
import sys
import types
from collections.abc import Callable, Iterable
from itertools import chain
from operator import is_
from typing import Any, Final

from monarch.runtime.proc.pickling.script import MAIN

_OBJECTS_MAX: Final = 1000
_CONSTANTS: Final = frozenset(
    {int, float, complex, str, bytes, bool, range, types.NoneType, types.EllipsisType}
    | {types.CodeType, types.ModuleType, types.MemberDescriptorType, types.GetSetDescriptorType}
    | {types.WrapperDescriptorType, types.MethodDescriptorType}
)
_CONTAINERS: Final = frozenset({dict, list, set})
_HOLDERS: Final = _CONTAINERS | (
    {tuple, frozenset, property, staticmethod, classmethod, types.CellType, types.MethodType}
    | {types.MappingProxyType, types.GenericAlias, types.UnionType, types.BuiltinFunctionType}
)
_PLAIN_MODULES: Final = frozenset({MAIN, "dataclasses", "enum", "typing"})
_PLAIN_BASES: Final = (object, int, float, str, tuple)
_UNCHANGING: Final = ("_abc_data", "_tuplegetter")


class Witness:
    def __init__(self, holders: list[object], names: list[tuple[dict[str, Any], str]]) -> None:
        self._holders = holders
        self._containers: list[Any] = [it for it in holders if type(it) in _CONTAINERS]
        self._dicts = [it for it in self._containers if type(it) is dict]
        self._names = names
        self._sizes = list(map(len, self._containers))
        self._seen = self._look()

    def is_unchanged(self) -> bool:
        now, before = self._look(), self._seen
        is_same_size = len(now) == len(before) and list(map(len, self._containers)) == self._sizes
        return is_same_size and all(map(is_, now, before))

    def _look(self) -> list[object]:
        found = gc.get_referents(*self._holders)
        found += chain.from_iterable(self._dicts)  # the collector passes over keys that are text
        found += [names.get(name) for names, name in self._names]
        return found


def witness_of(
    cls: type, names: list[tuple[dict[str, Any], str]], is_by_value: Callable[[Any], bool]
) -> Witness | None:
    """`names` are the script's globals that travel with it."""
    holders: dict[int, object] = {}
    pending: list[Any] = [cls, *(space.get(name) for space, name in names)]
    while pending:
        kind = type(it := pending.pop())
        if id(it) in holders or kind in _CONSTANTS or kind.__name__ in _UNCHANGING:
            continue
        inner: Iterable[object] = gc.get_referents(it)
        if kind is types.FunctionType or issubclass(kind, type):
            if not is_by_value(it):
                continue
            if kind is not types.FunctionType:
                # Pickle notes these on a class at its first instance, which is no change.
                copyreg._slotnames(it)  # type: ignore[attr-defined]
            else:
                home = it.__globals__.get("__name__") or ""
                if home != MAIN and not home.startswith("namedtuple_") and not _is_pythons(home):
                    return None
                inner = [o for o in inner if o is not it.__globals__ and o is not it.__builtins__]
        elif kind is object:
            return None  # a sentinel, whose identity holds only within one pickle
        elif kind not in _HOLDERS and not all(map(_is_plain, kind.__mro__)):
            return None
        if kind not in (tuple, frozenset):
            holders[id(it)] = it
        pending += inner
        if len(holders) + len(pending) > _OBJECTS_MAX:
            return None
    return Witness(list(holders.values()), names)


def is_shareable(value: object) -> bool:
    """Whether another global could share it, or a part of it, in a way that shows."""
    kind = type(value)
    return not (kind in _CONSTANTS or issubclass(kind, type | types.FunctionType))


def _is_pythons(module: str) -> bool:
    return module.partition(".")[0] in sys.stdlib_module_names


def _is_plain(cls: type) -> bool:
    return cls in _PLAIN_BASES or cls.__module__ in _PLAIN_MODULES
