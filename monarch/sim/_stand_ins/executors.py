"""`ThreadPoolExecutor`, with its threads as carriers and its waits on the virtual clock."""

import concurrent.futures
import contextvars
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, _base
from concurrent.futures.thread import BrokenThreadPool
from typing import Any

from monarch.runtime.errors import ProcHalted
from monarch.sim._backend import SimProc
from monarch.sim._stand_ins.registry import virtualize

_real_install_waiters = _base._create_and_install_waiters  # type: ignore[attr-defined]
_real_shutdown = ThreadPoolExecutor.shutdown


class _Event:
    """As much of `threading.Event` as `concurrent.futures` uses."""

    def __init__(self, proc: SimProc) -> None:
        self._bell = proc.doorbell()
        self._is_set = False

    def set(self) -> None:
        self._is_set = True
        self._bell.ring()

    def clear(self) -> None:
        self._is_set = self._bell.rung = False

    def wait(self, timeout: float | None = None) -> bool:
        timeout = None if timeout is None else max(0.0, timeout)
        return self._is_set or self._bell.wait(timeout, "an executor")


class _Future(concurrent.futures.Future[Any]):
    def __init__(self, proc: SimProc) -> None:
        super().__init__()
        self._proc = proc
        self._number = next(proc.world.serials)

    def __hash__(self) -> int:
        return self._number  # `wait` and `as_completed` go through sets

    def result(self, timeout: float | None = None) -> Any:
        self.join(timeout)
        return super().result(0)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self.join(timeout)
        return super().exception(0)

    def join(self, timeout: float | None = None) -> None:
        if not self.done():
            done = _Event(self._proc)
            self.add_done_callback(lambda _: done.set())
            done.wait(timeout)


class _Pool:
    def __init__(self, proc: SimProc, executor: Any) -> None:
        self.unfinished: dict[_Future, None] = {}
        self._proc = proc
        self._executor = executor
        self._queue: deque[tuple[_Future, Callable[[], Any]]] = deque()
        self._workers = 0

    def submit(self, work: Callable[[], Any]) -> _Future:
        future = _Future(self._proc)
        self.unfinished[future] = None
        future.add_done_callback(lambda _: self.unfinished.pop(future))
        self._queue.append((future, work))
        if self._workers < self._executor._max_workers:
            self._workers += 1
            self._proc.start_thread("executor", self._work)
        return future

    def _work(self) -> None:
        try:
            if initializer := getattr(self._executor, "_initializer", None):
                initializer(*self._executor._initargs)
            elif make_context := getattr(self._executor, "_create_worker_context", None):
                make_context().initialize()  # where Python 3.14 keeps it
        except Exception as error:
            self._executor._broken = f"A thread initializer failed: {error!r}"
            while self._queue:
                self._queue.popleft()[0].set_exception(BrokenThreadPool(self._executor._broken))
        while self._queue:
            future, work = self._queue.popleft()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(contextvars.copy_context().run(work))
                except ProcHalted:
                    raise
                except BaseException as error:
                    future.set_exception(error)
        self._workers -= 1


def _pool(proc: SimProc, executor: Any) -> _Pool:
    pools: dict[SimProc, _Pool] = vars(executor).setdefault("_monarch_pools", {})
    return pools.get(proc) or pools.setdefault(proc, _Pool(proc, executor))


def _submit(proc: SimProc, executor: Any, function: Any, /, *args: Any, **kwargs: Any) -> _Future:
    if executor._broken:
        raise BrokenThreadPool(executor._broken)
    if executor._shutdown:
        raise RuntimeError("cannot schedule new futures after shutdown")
    return _pool(proc, executor).submit(lambda: function(*args, **kwargs))


def _shutdown(
    proc: SimProc, executor: Any, wait: bool = True, *, cancel_futures: bool = False
) -> None:
    _real_shutdown(executor, wait, cancel_futures=cancel_futures)
    for future in list(_pool(proc, executor).unfinished):
        if not (cancel_futures and future.cancel()) and wait:
            future.join()


def _install_waiters(proc: SimProc, futures: Any, return_when: Any) -> Any:
    waiter = _real_install_waiters(futures, return_when)
    if all(isinstance(future, _Future) for future in futures):
        waiter.event = _Event(proc)
    return waiter


virtualize(ThreadPoolExecutor, "submit", _submit)
virtualize(ThreadPoolExecutor, "shutdown", _shutdown)
virtualize(_base, "_create_and_install_waiters", _install_waiters)
