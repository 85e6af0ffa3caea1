"""asyncio's own event loop, with the virtual clock and a doorbell in place of the selector."""

import asyncio
import itertools
import signal
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, Final, Self

from monarch.sim._carriers import here

if TYPE_CHECKING:
    from monarch.sim._backend import SimProc

# Code that polls with `await asyncio.sleep(0)` must not stop time for everyone else.
_BUSY_TURNS_MAX: Final = 200
_BUSY_PAUSE_S: Final = 1e-3
_DEFAULT_EXECUTOR_THREADS: Final = 32
_ENDS_A_SLEEP: Final = asyncio.futures._set_result_unless_cancelled  # type: ignore[attr-defined]


class _Numbered:
    """asyncio keeps tasks in sets, so their hashes decide the order of `wait` and its kin."""

    _number: int

    def __new__(cls, *args: Any, loop: "SimLoop", **kwargs: Any) -> Self:
        self = super().__new__(cls)
        self._number = next(loop.numbers)
        return self

    def __hash__(self) -> int:
        return self._number


class _Task(_Numbered, asyncio.Task[Any]):
    pass


class _Future(_Numbered, asyncio.Future[Any]):
    pass


class SimLoop(asyncio.BaseEventLoop):
    def __init__(self, proc: "SimProc") -> None:
        super().__init__()
        self.set_debug(False)
        self.numbers = itertools.count()
        self.tasks: dict[asyncio.Task[Any], None] = {}
        self._proc = proc
        self._bell = proc.doorbell()
        self._selector = self
        self._clock_resolution = 1e-7  # more than a float's error after years of virtual time
        self._busy_turns = 0
        self._idle = False
        self._signals_before: dict[int, Any] = {}
        self.set_task_factory(self._new_task)

    def time(self) -> float:
        return self._proc.now()

    def create_future(self) -> "asyncio.Future[Any]":
        return _Future(loop=self)

    def run_in_executor(self, executor: Any, func: Callable[..., Any], *args: Any) -> Any:  # type: ignore[override]
        if executor is None and self._default_executor is None:  # type: ignore[attr-defined]
            # The usual size depends on the machine's cores.
            self.set_default_executor(ThreadPoolExecutor(_DEFAULT_EXECUTOR_THREADS))
        return super().run_in_executor(executor, func, *args)

    def select(self, timeout_s: float | None) -> list[object]:
        if timeout_s == 0:
            self._busy_turns += 1
            self._proc.world.scheduler.events_run += 1  # against a search's budget
            if self._busy_turns < _BUSY_TURNS_MAX:
                return []
            timeout_s = _BUSY_PAUSE_S
        self._busy_turns = 0
        self._idle = True
        try:
            self._bell.wait(timeout_s, self)
        except Exception as error:
            if here.carrier is None:
                raise
            self.call_exception_handler({"message": "a signal handler raised", "exception": error})
        finally:
            self._idle = False
        return []

    def call_later(self, delay: float, callback: Any, *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        if callback is _ENDS_A_SLEEP:
            delay = self._proc.world.injector.stretch(self._proc.id, delay)
        return super().call_later(delay, callback, *args, context=context)

    def add_signal_handler(self, sig: int, callback: Any, *args: Any) -> None:  # type: ignore[override]
        def handler(number: int, frame: object) -> None:
            self.call_soon_threadsafe(callback, *args)

        self._signals_before.setdefault(sig, signal.signal(sig, handler))

    def remove_signal_handler(self, sig: int) -> bool:
        if (before := self._signals_before.pop(sig, None)) is not None:
            signal.signal(sig, before)
        return before is not None

    async def shutdown_default_executor(self, timeout: float | None = None) -> None:
        """Its threads are carriers, which need no joining."""

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        if not self._proc.dead:
            super().call_exception_handler(context)

    def close(self) -> None:
        if self._proc.dead:
            # Their `finally` blocks run now, not whenever the collector finds them.
            for task in list(self.tasks):
                try:
                    task.get_coro().close()
                except BaseException:
                    continue
        else:
            for number in list(self._signals_before):
                self.remove_signal_handler(number)
        self.tasks.clear()
        super().close()

    def __del__(self) -> None:
        pass  # it holds nothing of the operating system's

    def _new_task(self, loop: Any, coroutine: Any, **options: Any) -> "asyncio.Task[Any]":
        task = _Task(coroutine, loop=self, **options)
        self.tasks[task] = None
        task.add_done_callback(lambda _: self.tasks.pop(task, None))
        return task

    def _process_events(self, events: object) -> None:
        pass

    def _write_to_self(self) -> None:
        if self._idle:
            self._bell.ring()
