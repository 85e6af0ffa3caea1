"""Gives the script's code to a proc's own subprocesses, such as a DataLoader's workers.

A child that is forked has that code already. One that is spawned would get it by running the script
again, which here would start a second job. So once a proc has spawned a child, multiprocessing
sends the script's classes and functions by value, as our own messages do. As in plain Python, the
parent's later changes to a global never replace the child's.
"""

import os
import pickle
import sys
from functools import cache
from typing import Any

from monarch.runtime.proc import context
from monarch.runtime.proc.pickling import pickler
from monarch.runtime.proc.pickling.script import MAIN, Scripts, outside_procs

_spawners: set[int] = set()  # process ids, since a fork has spawned nothing itself


@cache
def send_script_to_children() -> None:
    from multiprocessing.context import get_spawning_popen
    from multiprocessing.reduction import ForkingPickler

    def reducer_override(_: object, obj: Any) -> Any:
        if get_spawning_popen() is not None:
            _spawners.add(os.getpid())
        if _spawners and callable(obj) and os.getpid() in _spawners and _is_script_code(obj):
            instance = context.running()
            if instance is not None and (scripts := instance.proc.serializer.scripts).main_module:
                data = pickler.dumps(obj, scripts, pickler.SUBPROCESS, in_band=True).data
                return _load, (scripts.controller, scripts.proc, data)
        return NotImplemented

    ForkingPickler.reducer_override = reducer_override  # type: ignore[method-assign]


def _is_script_code(obj: Any) -> bool:
    return getattr(obj, "__module__", None) == MAIN and hasattr(obj, "__qualname__")


def _load(controller: str, parent: str, data: bytes) -> Any:
    if context.running() is None and not outside_procs:
        scripts = Scripts(f"{parent}/{os.getpid()}", controller, launcher=controller)
        assert scripts.main_module is not None
        sys.modules[MAIN] = scripts.main_module
        outside_procs.append(scripts)
    return pickle.loads(data)
