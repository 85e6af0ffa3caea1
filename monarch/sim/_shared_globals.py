"""Notices a proc that assigns to a global of the user's modules, which all procs here share.

Procs run only while the controller waits, so a change across a wait is theirs. Looking costs a step
for each global, so a run may look at its first waits, and later as often as its events pay for.
"""

import operator
import sys
import traceback
from types import ModuleType
from typing import Any, Final

from monarch.sim._patching import user_namespaces

_FREE_STEPS: Final = 30_000
_STEPS_AN_EVENT: Final = 2
_ABSENT: Final = object()

Snapshot = list[tuple[dict[str, Any], dict[str, Any]]]  # each namespace, with a copy


class SharedGlobals:
    def __init__(self) -> None:
        self._steps = 0
        self._modules_known = 0
        self._namespaces: list[dict[str, Any]] = []

    def snapshot(self, events_run: int) -> Snapshot:
        if self._steps > _FREE_STEPS + _STEPS_AN_EVENT * events_run:
            return []
        if self._modules_known != len(sys.modules):
            self._modules_known = len(sys.modules)
            running = {id(frame.f_globals) for frame, _ in traceback.walk_stack(None)}
            self._namespaces = [
                it for it in user_namespaces() if id(it) in running or not _is_test(it)
            ]
        self._steps += 100 + sum(map(len, self._namespaces))
        return [(namespace, namespace.copy()) for namespace in self._namespaces]


def _is_test(namespace: dict[str, Any]) -> bool:
    """A large suite has many, and only the one that is running matters."""
    return str(namespace.get("__name__")).rpartition(".")[2].startswith("test_")


def first_change(snapshot: Snapshot) -> str | None:
    for now, before in snapshot:
        if len(now) == len(before) and all(map(operator.is_, now.values(), before.values())):
            continue
        for name, value in list(now.items()):
            is_data = not (name.startswith("__") or isinstance(value, ModuleType))
            # Each proc has a `__main__` of its own.
            if is_data and before.get(name, _ABSENT) is not value and now["__name__"] != "__main__":
                return f"{now['__name__']}.{name}"
    return None
