"""Changes which event loop a thread is running, in the middle of one of its tasks."""

import asyncio
import contextlib
import sys
from asyncio import AbstractEventLoop
from asyncio.events import _get_running_loop, _set_running_loop
from collections.abc import Iterator
from typing import Any

_tasks: Any = asyncio.tasks
_set_aside: dict[AbstractEventLoop, object] = {}


def _switch_loop_and_task(loop: AbstractEventLoop | None) -> None:
    if (old := _get_running_loop()) and (task := _tasks._swap_current_task(old, None)) is not None:
        _set_aside[old] = task
    _set_running_loop(loop)
    if loop in _set_aside:
        _tasks._swap_current_task(loop, _set_aside.pop(loop))


# From Python 3.14 on, the current task belongs to the thread and not to the loop.
switch_loop = _switch_loop_and_task if sys.version_info >= (3, 14) else _set_running_loop


@contextlib.contextmanager
def without_loop() -> Iterator[None]:
    loop = _get_running_loop()
    switch_loop(None)
    try:
        yield
    finally:
        switch_loop(loop)
