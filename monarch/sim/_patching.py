"""Puts the stand-ins in place while any simulation is open, and the originals back after."""

import ctypes
import datetime
import gc
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from monarch.sim import _generators, _process_state
from monarch.sim._stand_ins import clock, disk
from monarch.sim._stand_ins.registry import STAND_INS, StandIn, open_worlds
from monarch.sim._waits import is_users

if TYPE_CHECKING:
    from monarch.sim._world import World

_in_place: list[tuple[StandIn, Any]] = []  # with what each one displaced
_library_modules: set[str] = set()


def _on_new_library(name: str) -> None:
    _process_state.on_new_library(name)
    if name == "torch":
        disk.register_torch(sys.modules[name])
        if _in_place:
            _install()


_import_watcher = _generators.ImportWatcher(_on_new_library)


def open_world(world: "World") -> None:
    _generators.notice_libraries(_on_new_library)
    open_worlds.append(world)
    if len(open_worlds) == 1:
        sys.meta_path.insert(0, _import_watcher)
        _install()
        _set_datetime_methods(clock.VIRTUAL_DATETIME_METHODS)
    _rebind_in_user_modules({id(s.original): s.replacement for s in STAND_INS})


def close_world(world: "World") -> None:
    open_worlds.remove(world)
    if not open_worlds:
        if _import_watcher in sys.meta_path:
            sys.meta_path.remove(_import_watcher)
        while _in_place:
            stand_in, displaced = _in_place.pop()
            setattr(stand_in.owner, stand_in.name, displaced)
        _set_datetime_methods(clock.REAL_DATETIME_METHODS)
        _rebind_in_user_modules({id(s.replacement): s.original for s in STAND_INS})


def _install() -> None:
    for stand_in in STAND_INS[len(_in_place) :]:
        _in_place.append((stand_in, getattr(stand_in.owner, stand_in.name)))
        setattr(stand_in.owner, stand_in.name, stand_in.replacement)


def _set_datetime_methods(methods: dict[str, Any]) -> None:
    # The class is changed in place, so that `from datetime import datetime` sees it too.
    (namespace,) = gc.get_referents(datetime.datetime.__dict__)
    namespace.update(methods)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(datetime.datetime))


def _rebind_in_user_modules(replacements: dict[int, Any]) -> None:
    """For `from time import sleep`."""
    for namespace in _user_namespaces():
        if not replacements.keys().isdisjoint(map(id, list(namespace.values()))):
            namespace.update({k: replacements.get(id(v), v) for k, v in list(namespace.items())})


def _user_namespaces() -> Iterator[dict[str, Any]]:
    for name in sys.modules.keys() - _library_modules:
        namespace = getattr(sys.modules.get(name), "__dict__", None)
        path = namespace.get("__file__") if isinstance(namespace, dict) else None
        is_own = isinstance(path, str) and is_users(path) and "-packages/" not in path
        if namespace and (name == "__main__" or is_own):
            yield namespace
        else:
            _library_modules.add(name)
