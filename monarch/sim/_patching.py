"""Puts the stand-ins in place while any simulation is open, and the originals back after."""

import contextlib
import sys
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, Final

from monarch.faults import writers
from monarch.faults.imports import ImportWatcher
from monarch.runtime.util import Author, author_of, set_attribute
from monarch.sim import _generators, _process_state, _torch
from monarch.sim._stand_ins import disk, training
from monarch.sim._stand_ins.registry import METHODS, STAND_INS, StandIn, open_worlds

if TYPE_CHECKING:
    from monarch.sim._world import World

_in_place: list[tuple[StandIn, Any]] = []  # with what each one displaced
_INHERITED = object()
_library_modules: set[str] = set()
_unsupported_torch: list[str] = []  # why; torch is looked at once, but no simulation may open


def _on_new_library(name: str) -> None:
    _process_state.on_new_library(name)
    if name == "torch":
        _register_torch()
        if _in_place:
            _install()


def _on_new_writer(module: Any) -> None:
    disk.register_writer(module)
    if _in_place:
        _install()


_WATCHERS: Final = (
    _generators.watcher(_on_new_library),
    ImportWatcher(writers.STAND_INS.keys() - {"torch"}, _on_new_writer),
)
_finders: list[Any] = list(_WATCHERS)


def _register_torch() -> None:
    from monarch.sim._torch.stand_ins import PlainImports

    disk.register_writer(sys.modules["torch"])
    _finders.append(PlainImports(partial(_without_stand_ins, len(STAND_INS))))
    try:
        _torch.register_stand_ins()
    except RuntimeError as error:
        _unsupported_torch.append(str(error))
        raise
    training.register_torch(sys.modules["torch"])


def open_world(world: "World") -> None:
    for watcher in _WATCHERS:
        watcher.catch_up()
    if _unsupported_torch:
        raise RuntimeError(*_unsupported_torch)
    open_worlds.append(world)
    _process_state.note_directory()
    if len(open_worlds) == 1:
        _install()
        for cls, _, stand_ins in METHODS:
            _set_methods(cls, stand_ins)
    _rebind_in_user_modules({id(s.original): s.replacement for s in STAND_INS})


def close_world(world: "World") -> None:
    open_worlds.remove(world)
    if not open_worlds:
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder not in _finders]
        _uninstall(0)
        for cls, originals, _ in METHODS:
            _set_methods(cls, originals)
        _rebind_in_user_modules({id(s.replacement): s.original for s in STAND_INS})


def _install() -> None:
    sys.meta_path[:0] = [finder for finder in _finders if finder not in sys.meta_path]
    for stand_in in STAND_INS[len(_in_place) :]:
        _in_place.append((stand_in, vars(stand_in.owner).get(stand_in.name, _INHERITED)))
        set_attribute(stand_in.owner, stand_in.name, stand_in.replacement)


def _uninstall(kept: int) -> None:
    while len(_in_place) > kept:
        stand_in, displaced = _in_place.pop()
        if displaced is _INHERITED:
            delattr(stand_in.owner, stand_in.name)
        else:
            set_attribute(stand_in.owner, stand_in.name, displaced)


@contextlib.contextmanager
def _without_stand_ins(kept: int) -> Iterator[None]:
    _uninstall(kept)
    try:
        yield
    finally:
        if open_worlds:
            _install()


def _set_methods(cls: type, methods: dict[str, Any]) -> None:
    # The class is changed in place, so that `from datetime import datetime` sees it too.
    for name, method in methods.items():
        set_attribute(cls, name, method)


def _rebind_in_user_modules(replacements: dict[int, Any]) -> None:
    """For `from time import sleep`."""
    for namespace in user_namespaces():
        if not replacements.keys().isdisjoint(map(id, list(namespace.values()))):
            namespace.update({k: replacements.get(id(v), v) for k, v in list(namespace.items())})


def user_namespaces() -> Iterator[dict[str, Any]]:
    for name in sys.modules.keys() - _library_modules:
        namespace = getattr(sys.modules.get(name), "__dict__", None)
        path = namespace.get("__file__") if isinstance(namespace, dict) else None
        is_own = isinstance(path, str) and author_of(path) is Author.USER
        if namespace and (name == "__main__" or is_own):
            yield namespace
        else:
            _library_modules.add(name)
