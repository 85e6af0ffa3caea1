"""The list of stand-ins, and the question that each one asks."""

import functools
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any, Final, NamedTuple

from monarch.runtime.proc.pickling import displaced
from monarch.runtime.util import Author, author_of
from monarch.sim._carriers import here
from monarch.sim._outside import SEE_THE_REAL_WORLD

if TYPE_CHECKING:
    from monarch.sim._backend import SimProc
    from monarch.sim._world import World

_ACT_FOR_THEIR_CALLER: Final = frozenset({"uuid", "random", "secrets", "tempfile", "pathlib"})


class StandIn(NamedTuple):
    owner: Any
    name: str
    original: Any
    replacement: Any


STAND_INS: list[StandIn] = []
METHODS: list[tuple[type, dict[str, Any], dict[str, Any]]] = []  # class, originals, stand-ins
open_worlds: "list[World]" = []


def viewer() -> "SimProc | None":
    """The proc whose world the caller of a stand-in should see. Call it from the stand-in."""
    proc = here.proc
    if proc is None:
        return None
    frame: Any = sys._getframe(1)
    while frame is not None:
        module = frame.f_globals.get("__name__") or ""
        package = module.partition(".")[0]
        if package not in _ACT_FOR_THEIR_CALLER and not module.startswith(_OURS):
            return None if package in SEE_THE_REAL_WORLD else proc
        frame = frame.f_back
    return proc


def is_importing() -> bool:
    """All procs share a module, so none may wait halfway through making one."""
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != "_load_unlocked":
        frame = frame.f_back
    return frame is not None


def is_importing_library() -> bool:
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    is_library = frame is not None and author_of(frame.f_code.co_filename) is Author.LIBRARY
    return is_library and is_importing()


_OURS: Final = ("monarch.sim._stand_ins", "monarch.faults")


def register(owner: Any, name: str, original: Any, function: Callable[..., Any]) -> StandIn:
    replacement: Any = function
    if isinstance(owner, ModuleType):
        # A builtin does not bind when a class keeps it as an attribute, so neither may this.
        replacement = staticmethod(function) if isinstance(function, FunctionType) else function
        # Whichever of them a pickled function refers to, its copy gets what is in place there.
        for form in (original, function, replacement):
            displaced.setdefault(id(form), (getattr, (owner, name)))
    STAND_INS.append(StandIn(owner, name, original, replacement))
    return STAND_INS[-1]


def register_methods(cls: type, methods: dict[str, Any]) -> None:
    """For a class that is written in C, which is then changed in place."""
    METHODS.append((cls, {name: vars(cls)[name] for name in methods}, methods))


def virtualize(
    owner: Any, name: str, virtual: Callable[..., Any], workers_only: bool = False
) -> None:
    """`virtual` takes the proc, then the original's arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        proc = viewer()
        if proc is None or (workers_only and proc.is_controller):
            return original(*args, **kwargs)
        return virtual(proc, *args, **kwargs)

    register(owner, name, original, stand_in)
