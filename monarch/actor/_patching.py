"""`patch_actor`, with which a test swaps one actor class for another."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from monarch.actor._actor import Actor
from monarch.runtime.nodes import Controller
from monarch.runtime.proc import Proc, context

F = TypeVar("F", bound=Callable[..., Any])
Patches = list[tuple[type[Actor], type[Actor]]]  # original and stand-in, the innermost last

# These may be entered before any job has started. Simulated procs share this module, so each
# launched proc keeps its own.
_of_script: Patches = []


def _of_proc(proc: Proc) -> Patches:
    return []


def _in_force() -> Patches:
    running = context.running()
    if running is None or isinstance(running.proc.root, Controller) or running.proc.is_inherited:
        return _of_script
    return running.proc.feature(_of_proc)


class patch_actor:
    """A context manager and decorator under which spawning one actor class spawns another.

    It holds in this process, and for good in the procs that are started meanwhile.

    Args:
        original: The class that the program spawns.
        mock: The class to spawn in its place, with the same arguments.
    """

    def __init__(self, original: type[Actor], mock: type[Actor]) -> None:
        for Class in (original, mock):
            if not (isinstance(Class, type) and issubclass(Class, Actor)):
                raise TypeError(f"patch_actor takes two subclasses of Actor, not {Class!r}")
        self._patch = (original, mock)
        self._entered: list[Patches] = []

    def __enter__(self) -> type[Actor]:
        self._entered.append(_in_force())
        self._entered[-1].append(self._patch)
        return self._patch[1]

    def __exit__(self, *_: object) -> None:
        patches = self._entered.pop()
        del patches[max(at for at, patch in enumerate(patches) if patch is self._patch)]

    def __call__(self, function: F) -> F:
        def run(*args: Any, **kwargs: Any) -> Any:
            with patch_actor(*self._patch):
                return function(*args, **kwargs)

        async def run_async(*args: Any, **kwargs: Any) -> Any:
            with patch_actor(*self._patch):
                return await function(*args, **kwargs)

        if isinstance(function, type):
            raise TypeError(f"patch_actor decorates functions; put it on the methods of {function}")
        wrapper: Any = run_async if inspect.iscoroutinefunction(function) else run
        return functools.wraps(function)(wrapper)  # type: ignore[return-value]


def class_to_spawn(Class: Any) -> Any:
    return next((mock for original, mock in reversed(_in_force()) if original is Class), Class)


def passing_on(bootstrap: Callable[[], object] | None) -> Callable[[], object] | None:
    """The bootstrap for new procs, which first takes over the patches that are in force."""
    patches = _in_force()
    return functools.partial(_take_over, patches.copy(), bootstrap) if patches else bootstrap


def _take_over(patches: Patches, bootstrap: Callable[[], object] | None) -> object:
    _in_force().extend(patches)
    return bootstrap and bootstrap()
