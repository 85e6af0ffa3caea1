"""Decides what a mesh's procs should have imported when they start.

Procs are launched before their actors are named, and those that need no torch must not pay for it.
So where it is unclear, their launch waits a moment for the first `spawn`.

A class *needs* torch if unpickling it would import torch. An import inside a function does not
count, nor does a module that touches the environment as it loads: either may be there so that a
variable is set before torch reads it.
"""

import contextlib
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any, Final
from weakref import WeakKeyDictionary

from monarch.actor._actor import Actor
from monarch.runtime.proc import Proc
from monarch.runtime.proc.serving import EndpointFunction
from monarch.runtime.roster import ProcRoster

_TORCH: Final = "torch"
_SETS_VARIABLES: Final = frozenset({"environ", "putenv", "load_dotenv"})
_VISITS_MAX: Final = 400

_verdicts: WeakKeyDictionary[type, bool] = WeakKeyDictionary()


def at_launch(proc: Proc) -> tuple[list[str], bool]:
    """The modules to preload, and whether the launch should wait to hear of more."""
    setting = proc.settings.preload
    modules = list(setting) if isinstance(setting, tuple) else []
    if not _may_add_torch(proc) or _TORCH in modules:
        return modules, False
    users = [cls for cls in _subclasses(Actor) if not _is_ours(cls.__module__)]
    if users and all(map(_needs_torch, reversed(users))):
        return [_TORCH, *modules], False
    return modules, True


def before_spawn(proc: Proc, procs: ProcRoster, cls: type) -> None:
    if (owned := proc.owned.procs.get(procs.launch)) is not None:
        modules = [_TORCH] if _may_add_torch(proc) and _needs_torch(cls) else []
        with proc.mailbox.lock:
            owned.will_import(*modules)


def _may_add_torch(proc: Proc) -> bool:
    return proc.backend.preloads and bool(proc.settings.preload) and _TORCH in sys.modules


def _subclasses(cls: Any) -> Iterator[type]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] == "monarch"


def _needs_torch(cls: type) -> bool:
    if cls not in _verdicts:
        _verdicts[cls] = _leads_to_torch(cls)
    return _verdicts[cls]


def _leads_to_torch(cls: type) -> bool:
    """Once torch is found, the rest of the user's own code is still searched for variables."""
    level: list[Any] = [cls]
    visited, is_found = {id(cls): cls}, False
    while level and len(visited) < _VISITS_MAX:
        if any(isinstance(it, ModuleType) and _sets_variables(it) for it in level):
            return False
        found = [other for it in level for other in _brought_by(it, cls)]
        is_found = is_found or sys.modules[_TORCH] in found
        found = [it for it in found if not (is_found and (_is_library(it) or _name(it) == _TORCH))]
        level = [visited.setdefault(id(it), it) for it in found if id(it) not in visited]
    return is_found


def _is_library(thing: object) -> bool:
    name = _name(thing)
    return bool(name) and (_is_ours(name) or "-packages" in str(vars(thing).get("__file__")))


def _brought_by(thing: Any, actor: type) -> Iterator[Any]:
    """The modules, and the script's classes and functions, that come with it."""
    if isinstance(thing, ModuleType):
        # A package also holds the submodules that others happen to have imported.
        inner = f"{thing.__name__}."
        values = [it for it in list(vars(thing).values()) if not _name(it).startswith(inner)]
    elif isinstance(thing, FunctionType):
        names = thing.__globals__
        values = [names[name] for name in _names_in(thing.__code__) if name in names]
    elif thing.__module__ in sys.modules.keys() - {"__main__"}:
        yield sys.modules[thing.__module__]
        return
    else:
        members = vars(thing).values()
        functions = (it._method if isinstance(it, EndpointFunction) else it for it in members)
        values = [*thing.__bases__, *functions]
    for value in values:
        is_code = issubclass(type(value), type | FunctionType)
        home = _name(value) or str((value if is_code else type(value)).__module__)
        top = home.partition(".")[0]
        if home == "__main__":
            if not isinstance(thing, ModuleType) and not _name(value):
                yield value if is_code else type(value)
        elif top == _TORCH:
            yield sys.modules[_TORCH]
        elif home == "monarch" or (_is_ours(home) and not _is_ours(actor.__module__)):
            continue  # our packages hold much that was loaded only when it was asked for
        elif top not in sys.stdlib_module_names and home in sys.modules:
            yield sys.modules[home]


def _name(value: object) -> str:
    """Of a module. `isinstance` would wake lazy proxies."""
    return str(vars(value).get("__name__", "")) if issubclass(type(value), ModuleType) else ""


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _sets_variables(module: ModuleType) -> bool:
    """Only the user's own count, since a library cannot know that it comes before torch."""
    if not _is_library(module):
        with contextlib.suppress(Exception):  # not every loader has the code
            code = module.__spec__.loader.get_code(module.__name__)  # type: ignore[union-attr]
            return not _SETS_VARIABLES.isdisjoint(code.co_names)
    return False
