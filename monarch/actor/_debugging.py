"""Sends `breakpoint()` and `pdb.set_trace()` to `monarch.debugger` when an actor calls them."""

import functools
import importlib.util
import os
import sys
from collections.abc import Callable
from contextvars import ContextVar
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import TYPE_CHECKING, Any

from monarch.actor import _backend_choice
from monarch.runtime.proc import context
from monarch.runtime.proc.serving import Cell

if TYPE_CHECKING:
    from monarch.debugger import DebugClient

__all__ = ["debug_client", "debug_controller"]

# Set by threads that run remote functions: a controller that waits relays their breakpoints.
relayed_var: ContextVar[bool] = ContextVar("monarch_relayed", default=False)


def debug_client() -> "DebugClient":
    """Returns the job's one `DebugClient` actor, through which a program can list the ranks that
    are parked at breakpoints and open a console on them.

    After this call, a breakpoint in a simulation no longer opens the console by itself: the program
    does that, with `debug_client().enter.call_one().get()`.
    """
    debugger = _load("_client")
    if reception := debugger.local_reception(_backend_choice.latest().proc.job):
        reception.has_client = True
    if "pdb" in sys.modules:
        _divert_set_trace(sys.modules["pdb"])  # pytest may have replaced it since
    client: DebugClient = debugger.client()
    return client


debug_controller = debug_client


def _load(module: str) -> Any:
    return importlib.import_module(f"monarch.debugger.{module}")


class _Diverted:
    """A hook that goes to our debugger in an actor, and else to the hook that it replaced."""

    def __init__(self, original: Callable[..., Any], is_wanted: Callable[[], bool]) -> None:
        functools.update_wrapper(self, original)
        self._original = original
        self._is_wanted = is_wanted

    # A property, so that no frame of ours lies between the caller and the original: debuggers
    # stop in the frame that called them.
    @property
    def __call__(self) -> Callable[..., Any]:
        in_actor = isinstance(context.instance_var.get(), Cell)
        return _park if in_actor and self._is_wanted() else self._original

    def __reduce__(self) -> str:
        return "set_trace"  # the one that a shipped function can have imported


def _park(*, header: str | None = None, **_: object) -> None:
    caller: FrameType = sys._getframe(1)
    _load("_session").set_trace(context.instance_var.get(), caller, header)


def _means_pdb() -> bool:
    chosen = "" if sys.flags.ignore_environment else os.environ.get("PYTHONBREAKPOINT", "")
    return chosen in ("", "pdb.set_trace")


def _divert_set_trace(pdb: Any) -> None:
    if not isinstance(pdb.set_trace, _Diverted):
        pdb.set_trace = _Diverted(pdb.set_trace, lambda: True)
        pdb.set_trace.__module__ = "pdb"


class _WhenPdbIsImported:
    """Importing it here would cost every proc time, and fail beside a user's `code.py`."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != "pdb" or self._is_finding:
            return None
        self._is_finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_finding = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_divert(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == "pdb" and hasattr(module, "set_trace"):
                    _divert_set_trace(module)

            spec.loader.exec_module = execute_and_divert  # type: ignore[method-assign]
        return spec

    _is_finding = False


sys.breakpointhook = _Diverted(sys.breakpointhook, _means_pdb)
if "pdb" in sys.modules:
    _divert_set_trace(sys.modules["pdb"])
else:
    sys.meta_path.insert(0, _WhenPdbIsImported())
