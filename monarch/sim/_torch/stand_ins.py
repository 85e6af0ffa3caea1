"""Stand-ins for torch's functions and classes, which its own tables take for the originals.

Many of the targets are private to torch, and any release may drop one. The simulator would then go
on without that stand-in, and be wrong in silence. So every target is required, unless `optional`
says why some supported torch lacks it.
"""

import contextlib
import functools
import importlib.abc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import MethodType, ModuleType
from typing import Any

import torch

from monarch.sim._carriers import here
from monarch.sim._stand_ins.registry import register
from monarch.sim._torch import thread_state

_missing: list[str] = []


class _Function:
    """Hands the call to `virtual(proc, original, ...)` if a simulated proc makes it."""

    def __init__(self, original: Any, virtual: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original, updated=())
        self._original = original
        self._virtual = virtual

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (proc := here.proc) is None:
            return self._original(*args, **kwargs)
        return self._virtual(proc, self._original, *args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._original

    def __hash__(self) -> int:
        return hash(self._original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("_original"), name)

    def __reduce__(self) -> Any:
        return _itself, (self._original,)

    def __repr__(self) -> str:
        return repr(self._original)


def _itself(original: Any) -> Any:
    return original


class _Method(_Function):
    def __get__(self, instance: object, owner: object = None) -> Any:
        return self if instance is None else MethodType(self, instance)


@contextlib.contextmanager
def requiring_targets() -> Iterator[None]:
    """Raises at its end if any target was missing, so that one error names them all."""
    _missing.clear()
    yield
    if _missing:
        raise RuntimeError(
            f"Monarch's simulator must stand in for {', '.join(_missing)}, which torch"
            f" {torch.__version__} does not have. Install a version of torch that Monarch supports."
        )


def note_missing(owner: Any, name: str) -> None:
    module = f"{owner.__module__}." if isinstance(owner, type) else ""
    _missing.append(f"{module}{owner.__name__}.{name}")


def target(owner: Any, name: str, optional: str = "") -> Any:
    """What a stand-in is to replace, or None. `optional` is the reason why it may be absent."""
    original = getattr(owner, name, None)
    if original is None and not optional:
        note_missing(owner, name)
    return original


def replace(owner: Any, name: str, virtual: Callable[..., Any], *, optional: str = "") -> Any:
    """Returns the stand-in, or None if it has no `target`."""
    if (original := target(owner, name, optional)) is None:
        return None
    stand_in = (_Method if isinstance(owner, type) else _Function)(original, virtual)
    return register(owner, name, original, stand_in).replacement


def replace_class(
    owner: Any, name: str, make: Callable[..., Any], *also: type, optional: str = ""
) -> None:
    """`make` is as `virtual` is for a function. Instances of `also` pass for the class's."""
    if (original := target(owner, name, optional)) is None:
        return
    construct = _Function(original, make)

    class Meta(type(original)):  # type: ignore[misc]
        def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
            return (construct if cls is stand_in else super().__call__)(*args, **kwargs)

        def __instancecheck__(cls, instance: object) -> bool:
            if cls is stand_in:
                return isinstance(instance, (original, *also))
            return bool(super().__instancecheck__(instance))

    stand_in = Meta(name, (original,), {"__module__": original.__module__})
    register(owner, name, original, stand_in)


class PlainImports(importlib.abc.MetaPathFinder):
    """Much of torch is imported late, and builds tables that must hold the originals."""

    def __init__(self, without_stand_ins: Callable[[], AbstractContextManager[None]]) -> None:
        self._without_stand_ins = without_stand_ins
        self._is_inside = False

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if self._is_inside or not name.startswith("torch."):
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec is None or not isinstance(loader := spec.loader, SourceFileLoader):
            return None

        def exec_module(module: ModuleType) -> None:
            del loader.exec_module
            self._is_inside = True
            try:
                with self._without_stand_ins(), thread_state.set_aside():
                    loader.exec_module(module)
            finally:
                self._is_inside = False

        loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec
