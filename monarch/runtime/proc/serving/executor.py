"""Runs one actor's code on its own thread: in a plain loop, or in an event loop if it is async."""

import contextvars
import inspect
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from monarch.runtime.errors import STOPPED, Cause, ProcHalted
from monarch.runtime.proc import context
from monarch.runtime.proc.serving import log_prefix
from monarch.runtime.proc.serving.gates import Abandoned
from monarch.runtime.proc.serving.loop_runner import LoopRunner
from monarch.runtime.proc.serving.runner import (
    EndpointFunction,
    PlainRunner,
    is_async,
    load_payload,
)
from monarch.runtime.util import Payload, use_gpu

if TYPE_CHECKING:
    from monarch.runtime.proc.serving.cell import Cell


def _needs_loop(cls: type) -> bool:
    members = (inspect.getattr_static(cls, name) for name in dir(cls) if name[:2] != "__")
    functions = [member._method for member in members if isinstance(member, EndpointFunction)]
    hooks = [getattr(cls, name, None) for name in ("__supervise__", "__cleanup__")]
    return any(map(is_async, functions + hooks))


class Executor:
    def __init__(self, cell: "Cell", spawn: Payload, gate: str | None) -> None:
        self.wake: Callable[[], None] = lambda: None
        self.holdup: Callable[[], str] = str  # why queued calls cannot start, if that may surprise
        self._cell = cell
        self._spawn = [spawn]
        self._gate = gate
        self._is_started = False

    def start(self) -> None:
        if self._is_started:
            return
        self._is_started = True
        log_prefix.install()
        body = partial(contextvars.Context().run, self._run)
        backend = self._cell.proc.backend
        # The main thread is for the user's first actor, unless the bootstrap is still using it.
        may_have_main = self._cell.proc.ready and not self._cell.name.startswith("monarch.")
        start = backend.start_actor_thread if may_have_main else backend.start_thread
        try:
            start(self._cell.id, body)
        except RuntimeError as error:
            self._cell.fail(error, "starting its thread")
            self._cell.finish()

    def _run(self) -> None:
        cell = self._cell
        context.instance_var.set(cell)
        try:
            if cell.proc.gpu is not None:
                use_gpu(cell.proc.gpu)
            cls, args, kwargs = load_payload(cell, self._spawn.pop(), self._gate)
            runner = LoopRunner(cell) if _needs_loop(cls) else PlainRunner(cell)
            cell.has_supervisor = hasattr(cls, "__supervise__")
            runner.constructor = partial(cls, *args, **kwargs)
            runner.spawn_gate = self._gate
            del args, kwargs
            self.wake = runner.wake
            if isinstance(runner, LoopRunner):
                self.holdup = runner.holdup
            runner.run()
        except ProcHalted:
            raise
        except Abandoned:
            cell.end(Cause(STOPPED, "its spawn was interrupted"))
        except BaseException as error:
            cell.fail(error, "loading or running the actor")
        cell.finish()
