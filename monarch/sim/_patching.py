"""Puts the stand-ins in place while any simulation is open, and the originals back after."""

import ctypes
import datetime
import gc
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from monarch.runtime import serialization
from monarch.sim import _generators, _process_state
from monarch.sim._shims import DATETIME_SHIMS, SHIMS, open_worlds

if TYPE_CHECKING:
    from monarch.sim._world import World

_LIBRARY_FOLDERS = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    str(Path(__file__).parent.parent) + "/",
)
_import_watcher = _generators.ImportWatcher(_process_state.on_new_library)
_TO_STAND_IN = {id(original): stand_in for _, _, original, stand_in in SHIMS}
_TO_ORIGINAL = {id(stand_in): original for _, _, original, stand_in in SHIMS}
_replaced: list[Any] = []

# Whichever of the two a function refers to, its copy gets the one that is in place there.
for _module, _name, *_functions in SHIMS:
    serialization.displaced.update({id(f): (getattr, (_module, _name)) for f in _functions})


def open_world(world: "World") -> None:
    open_worlds.append(world)
    _generators.notice_libraries(_process_state.on_new_library)
    if len(open_worlds) == 1:
        sys.meta_path.insert(0, _import_watcher)
        for module, name, _, stand_in in SHIMS:
            _replaced.append(getattr(module, name))
            setattr(module, name, stand_in)
        _set_datetime_methods(1)
    _rebind_in_user_modules(_TO_STAND_IN)


def close_world(world: "World") -> None:
    open_worlds.remove(world)
    if not open_worlds:
        if _import_watcher in sys.meta_path:
            sys.meta_path.remove(_import_watcher)
        for (module, name, _, _), replaced in zip(SHIMS, _replaced, strict=True):
            setattr(module, name, replaced)
        _replaced.clear()
        _set_datetime_methods(0)
        _rebind_in_user_modules(_TO_ORIGINAL)


def _set_datetime_methods(which: int) -> None:
    # The class is changed in place, so that `from datetime import datetime` sees it too.
    (namespace,) = gc.get_referents(datetime.datetime.__dict__)
    namespace.update({name: methods[which] for name, methods in DATETIME_SHIMS.items()})
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(datetime.datetime))


def _rebind_in_user_modules(replacements: dict[int, Any]) -> None:
    """For `from time import sleep`."""
    for namespace in _user_namespaces():
        for name, value in list(namespace.items()):
            if id(value) in replacements:
                namespace[name] = replacements[id(value)]


_library_modules: set[str] = set()


def _user_namespaces() -> Iterator[dict[str, Any]]:
    for name in sys.modules.keys() - _library_modules:
        namespace = getattr(sys.modules.get(name), "__dict__", None)
        path = namespace.get("__file__") if isinstance(namespace, dict) else None
        if namespace and (name == "__main__" or (isinstance(path, str) and _is_users(path))):
            yield namespace
        else:
            _library_modules.add(name)


@cache
def _is_users(path: str) -> bool:
    return not path.startswith(_LIBRARY_FOLDERS) and "-packages/" not in path
