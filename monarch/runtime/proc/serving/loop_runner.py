"""Runs an actor that has async code, on an event loop of its own.

The loop takes one *step* at a time, and each step starts one call, so calls start in their order of
arrival. An async endpoint becomes a task. Unless it is concurrent or the mesh interleaves, the next
call waits until that task is done. Sync methods run with the loop hidden from them, so they can
block or run a loop of their own, as they could in a plain actor.
"""

import asyncio
import contextvars
import inspect
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import CoroutineType
from typing import TYPE_CHECKING, Any

from monarch.runtime.errors import MeshFailure
from monarch.runtime.messages import DETAIL, METHOD, Envelope
from monarch.runtime.proc import context
from monarch.runtime.proc.serving.runner import Runner, is_async
from monarch.runtime.util import switch_loop, use_gpu

if TYPE_CHECKING:
    from monarch.runtime.proc.serving.cell import Cell


class LoopRunner(Runner):
    def __init__(self, cell: "Cell") -> None:
        super().__init__(cell)
        self._loop = self._backend.new_event_loop()
        if cell.proc.gpu is not None:  # for `asyncio.to_thread`
            pool = ThreadPoolExecutor(None, "asyncio", use_gpu, (cell.proc.gpu,))
            self._loop.set_default_executor(pool)
        self._scope = contextvars.copy_context()
        self._step_due = True
        self._tasks: dict[asyncio.Task[None], None] = {}  # of endpoints and `__supervise__`
        self._exclusive: asyncio.Task[None] | None = None
        self._exclusive_name = ""
        self._supervising: asyncio.Task[None] | None = None
        self._teardown: asyncio.Task[None] | None = None

    def wake(self) -> None:
        if not self._step_due:
            self._step_due = True
            self._loop.call_soon_threadsafe(self._step, context=self._scope)

    def holdup(self) -> str:
        """Programs from before async endpoints queued hang in this state. Any thread may ask."""
        task, queued = self._exclusive, self._cell.inbox.copy()
        if task is None or not queued or not getattr(task.get_coro(), "cr_suspended", False):
            return ""
        return (
            f"{queued[0][DETAIL][METHOD]}() is queued behind {self._exclusive_name}(), which is"
            " waiting; async endpoints take turns only with configure(actor_queue_dispatch=False),"
            " interleave=True or @concurrent_endpoint"
        )

    def run(self) -> None:
        loop = self._loop
        loop.call_soon(self._construct, context=self._scope)
        self._step_soon()
        try:
            while self._teardown is None or not self._teardown.done():
                try:
                    loop.run_forever()
                except (SystemExit, KeyboardInterrupt) as error:
                    self._cell.fail(error, "a task")
        finally:
            self._step_due = True  # for good
            loop.close()

    def _step_soon(self) -> None:
        self._step_due = True
        self._loop.call_soon(self._step, context=self._scope)

    def _step(self) -> None:
        """Starts one thing. The next step queues behind it, so endpoints start in order."""
        cell = self._cell
        self._step_due = False
        if cell.ending is not None:
            if self._teardown is None:
                self._teardown = self._loop.create_task(self._tear_down())
                self._teardown.add_done_callback(lambda _: self._loop.stop())
            return
        if cell.failures and self._supervising is None:
            self._supervising = self._start(self._supervise(cell.failures.popleft()))
        elif cell.inbox and self._exclusive is None:
            self._dispatch(cell.inbox.popleft())
        else:
            return
        if cell.inbox and not self._step_due:
            self._step_soon()

    def _dispatch(self, call: Envelope) -> None:
        name = call[DETAIL][METHOD]
        method, asynchronous, concurrent = self._methods.get(name) or self._look_up(name)
        begin: Callable[[], Any] = partial(self._begin, call, method)
        try:
            if not asynchronous:
                value = self._without_loop(begin)
                if type(value) is not CoroutineType:
                    self._returned(call, value)
                    return
                begin = lambda: value  # noqa: E731
            task = self._start(self._call(call, begin))
            if not (concurrent or self._cell.interleave):
                self._exclusive, self._exclusive_name = task, name
        except BaseException as error:
            self._raised(call, error)
        finally:
            context.call_var.set(None)

    def _without_loop(self, function: Callable[[], Any]) -> Any:
        switch_loop(None)
        try:
            return function()
        finally:
            switch_loop(self._loop)

    async def _either_way(self, function: Callable[[], Any], original: object) -> Any:
        if is_async(original):
            return await function()
        # Outside this task, since sync code may run a loop of its own.
        done = self._loop.create_future()

        def run() -> None:
            try:
                if not done.cancelled():
                    done.set_result((self._without_loop(function), None))
            except BaseException as error:
                done.set_result((None, error))

        self._loop.call_soon(run)
        value, error = await done
        if error is not None:
            raise error
        return value

    def _start(self, coroutine: Any) -> "asyncio.Task[None]":
        task: asyncio.Task[None] = self._loop.create_task(coroutine)
        self._tasks[task] = None
        task.add_done_callback(self._on_task_done)
        return task

    def _on_task_done(self, task: "asyncio.Task[None]") -> None:
        del self._tasks[task]
        if task is self._exclusive:
            self._exclusive = None
        elif task is self._supervising:
            self._supervising = None
        if (self._cell.inbox or self._cell.failures) and not self._step_due:
            self._step_soon()

    async def _call(self, call: Envelope, begin: Callable[[], Awaitable[Any]]) -> None:
        try:
            value = begin()
            self._returned(call, await value if inspect.isawaitable(value) else value)
        except BaseException as error:
            self._raised(call, error)

    async def _supervise(self, failure: MeshFailure) -> None:
        supervisor = self._actor.__supervise__
        try:
            handled = await self._either_way(partial(supervisor, failure), supervisor)
            self._supervised(failure, handled)
        except BaseException as error:
            self._supervisor_raised(failure, error)

    async def _tear_down(self) -> None:
        await self._cell.stop_children()
        await _cancel(list(self._tasks))
        await self._cell.stop_children()
        if cleanup := self._cleanup():
            try:
                await self._either_way(cleanup, self._actor.__cleanup__)
            except BaseException as error:
                self._cleanup_raised(error)
        others = asyncio.all_tasks() - {self._teardown}
        await _cancel(sorted(others, key=hash))  # a set's own order would differ on replay
        await self._loop.shutdown_asyncgens()
        self._release()


async def _cancel(tasks: "list[asyncio.Task[Any]]") -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
