"""Futures: the result of an operation, for any thread or event loop.

A Future is finished in two steps. The runtime *resolves* it, usually on the I/O thread, by storing
a function and waking the waiters. The first waiter then *settles* it, by calling that function and
keeping its value or error. So unpickling, which runs the user's code, happens on a user's thread,
and not at all if nobody waits.

A thread waits on its backend's doorbell, and a task on a future of its own loop. Neither takes the
mailbox's lock: a waiter adds its waker first and looks again afterwards, so no wake-up is lost.
"""

import asyncio
import contextvars
import inspect
import threading
import warnings
from collections.abc import Awaitable, Callable, Coroutine, Generator
from typing import Any, Generic, NoReturn, TypeVar

from monarch._public import public
from monarch.runtime.errors import ProcHalted
from monarch.runtime.proc import context
from monarch.runtime.seam import Doorbell, Threads
from monarch.runtime.util import uninterrupted

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

# A timed wait of at least the first length asks why it is late, for at most the second.
_INQUIRY_TIMEOUT_MIN_S = 0.1
_INQUIRY_MAX_S = 1.0

_running_loop = asyncio.events._get_running_loop
_warned_of_blocking = False
_starting = threading.Lock()


def raising(error: BaseException) -> Callable[[], NoReturn]:
    def finish() -> NoReturn:
        raise error

    return finish


@public("monarch.actor")
class Future(Coroutine[Any, Any, T_co], Generic[T_co]):
    """A result that may not have arrived yet, such as the reply to a call.

    Wait for it with `get()` from any thread, or with `await` in any event loop, as often as you
    like. asyncio also accepts it wherever it accepts a coroutine. Monarch's calls make Futures for
    you. One that you make yourself runs its function once, at the first wait.

    Args:
        impl: An async function of no arguments that computes the result.
        blocking_impl: A plain function that `get()` runs in place of `impl`.
        requires_loop: Accepted for compatibility, and ignored.

    Raises:
        TypeError: `impl` cannot be called.
    """

    # The I/O thread only stores `_finish`. A waiter calls it, since unpickling runs user code.
    _finish: Callable[[], T_co] | None
    _lazy: "_Lazy | None"
    _reason: object = "a Future"
    # Given this Future and some seconds, starts to find out why it is late. Gives what is learnt.
    _inquire: Callable[[Any, float], Callable[[], str]] | None = None
    _threads: Threads
    _wakers: list[Callable[[], None]]
    _outcomes: list[tuple[Any, BaseException | None, Any]]  # threads may race; the first counts

    def __init__(
        self,
        impl: Callable[[], Awaitable[T_co]] | None = None,
        blocking_impl: Callable[[], T_co] | None = None,
        *,
        requires_loop: bool = True,
    ) -> None:
        if not callable(impl):
            raise TypeError(f"Future needs impl, an async function of no arguments; got {impl!r}")
        self._prepare(context.threads())
        self._lazy = _Lazy(impl, blocking_impl)

    def get(self, timeout: float | None = None) -> T_co:
        """Blocks until the result is ready, and returns it or raises its error.

        Args:
            timeout: The most seconds to wait. None waits without limit.

        Raises:
            TimeoutError: The time ran out. Nothing is cancelled, and you can wait again.
        """
        if self._finish is None:
            self._block(timeout)
        value: T_co
        value, error, traceback = self._settle()
        if error is not None:
            raise error.with_traceback(traceback)
        return value

    def result(self, timeout: float | None = None) -> T_co:
        """Does what `get` does, with the same `timeout`, under the name that asyncio uses."""
        return self.get(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Blocks until the result is ready, and returns its error, or None if it has none.

        Args:
            timeout: The most seconds to wait. None waits without limit.

        Raises:
            TimeoutError: The time ran out.
        """
        if self._finish is None:
            self._block(timeout)
        return self._settle()[1]

    def as_asyncio(self) -> "asyncio.Future[T_co]":
        """Returns an asyncio future for the same result, on the running event loop.

        Raises:
            RuntimeError: No event loop is running on this thread.
        """
        loop = _running_loop()
        if loop is None:
            raise RuntimeError("as_asyncio() needs a running event loop; without one, use get()")
        return loop.create_task(self)

    def __await__(self) -> Generator[Any, None, T_co]:
        while not self._ready():
            yield from self._suspend().__await__()
        return self.get()

    # As a coroutine it holds no state, so any number of tasks can drive it.

    def send(self, value: object) -> Any:
        while not self._ready():
            waiter = self._suspend()
            if not waiter.done():
                return next(waiter.__await__())
        raise StopIteration(self.get())

    def throw(self, error: Any, value: Any = None, traceback: Any = None) -> NoReturn:
        raise error if value is None else value

    def close(self) -> None:
        pass

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Future cannot be pickled; wait for it and send its value")

    def __repr__(self) -> str:
        return f"<Future of {self._reason}, {'pending' if self._finish is None else 'done'}>"

    def _holdup(self) -> str:
        """Who is being waited for, if that is known."""
        return ""

    def _prepare(self, threads: Threads) -> None:
        self._finish = self._lazy = None
        self._threads = threads
        self._wakers = []
        self._outcomes = []

    def _resolve(self, finish: Callable[[], T_co]) -> None:
        if self._finish is None:
            self._finish = finish
            if self._wakers:
                for wake in self._wakers.copy():
                    wake()

    def _ready(self) -> bool:
        return self._finish is not None

    def _settle(self) -> tuple[Any, BaseException | None, Any]:
        finish = self._finish
        if not self._outcomes:
            assert finish is not None
            try:
                self._outcomes.append((finish(), None, None))
            except Exception as error:
                self._outcomes.append((None, error, error.__traceback__))
            self._finish = _settled  # frees the pickled form
        return self._outcomes[0]

    def _block(self, timeout: float | None) -> None:
        if self._ready():
            return
        in_loop = _running_loop() is not None
        if in_loop:
            _warn_of_blocking()
        if self._lazy is not None:
            self._lazy.start_for_get(self, in_loop, timeout)
        threads = self._threads
        deadline = None if timeout is None else threads.now() + timeout
        bell = threads.doorbell()
        ring = bell.ring
        self._add_waker(ring, None)
        try:
            learnt: Callable[[], str] = str
            if self._inquire and deadline and timeout and timeout >= _INQUIRY_TIMEOUT_MIN_S:
                # Ahead of the deadline, so that the error is not late itself.
                lead_s = min(timeout / 4, _INQUIRY_MAX_S)
                if not self._wait_until(deadline - lead_s, bell):
                    learnt = self._inquire(self, lead_s)
            if not self._wait_until(deadline, bell):
                facts = [f"no result from {self._reason} within {timeout} s", self._holdup()]
                raise TimeoutError("; ".join(filter(None, [*facts, learnt()])))
        finally:
            self._remove_waker(ring, None)

    def _wait_until(self, deadline: float | None, bell: Doorbell) -> bool:
        while self._finish is None and not self._ready():
            left_s = None if deadline is None else max(0.0, deadline - self._threads.now())
            if not bell.wait(left_s, self):
                return self._ready()
        return True

    def _suspend(self) -> "asyncio.Future[None]":
        """An asyncio future that finishes when `_ready` is worth asking again."""
        loop = asyncio.get_running_loop()
        waiter: asyncio.Future[None] = loop.create_future()

        def wake() -> None:
            try:
                loop.call_soon_threadsafe(_finish_waiter, waiter)
            except RuntimeError:
                pass  # the loop has closed, so nobody is waiting

        self._add_waker(wake, loop)
        waiter.add_done_callback(lambda _: self._remove_waker(wake, loop))
        if self._lazy is not None:
            self._lazy.start_for_await(self, loop)
        if self._worth_asking():
            waiter.set_result(None)
        else:
            self._threads.on_await(waiter)
        return waiter

    def _worth_asking(self) -> bool:
        return self._finish is not None

    def _add_waker(self, wake: Callable[[], None], loop: asyncio.AbstractEventLoop | None) -> None:
        """`loop` is the waiter's, if it is a task."""
        self._wakers.append(wake)

    def _remove_waker(
        self, wake: Callable[[], None], loop: asyncio.AbstractEventLoop | None
    ) -> None:
        self._wakers.remove(wake)


class Promise(Future[T_co]):
    """A Future that the runtime resolves, with the mailbox's lock held."""

    def __init__(self, threads: Threads, reason: object) -> None:
        self._prepare(threads)
        self._reason = reason

    def resolve(self, finish: Callable[[], T_co] = lambda: None) -> None:  # type: ignore[assignment,return-value]
        self._resolve(finish)


def resolved(threads: Threads, value: T) -> Future[T]:
    promise: Promise[T] = Promise(threads, value)
    promise.resolve(lambda: value)
    return promise


def failed(threads: Threads, error: Exception) -> Future[Any]:
    promise: Promise[Any] = Promise(threads, error)
    promise.resolve(raising(error))
    return promise


def on_done(future: Future[Any], callback: Callable[[], None]) -> None:
    """For the runtime, under the lock of the mailbox that resolves `future`."""
    if not future._worth_asking():
        future._add_waker(callback, None)
    else:
        callback()


def all_done(threads: Threads, reason: object, futures: list[Future[Any]]) -> Future[None]:
    """Resolves after all of `futures`, whatever their outcomes."""
    everything: Promise[None] = Promise(threads, reason)
    left = len(futures) + 1

    def count() -> None:
        nonlocal left
        left -= 1
        if left == 0:
            everything.resolve()

    for future in futures:
        on_done(future, count)
    count()
    return everything


class Mapped(Future[T_co]):
    """Ready when `source` is; a waiter then computes `finish(source)`."""

    def __init__(self, source: Future[T], finish: Callable[[Future[T]], T_co]) -> None:
        self._prepare(source._threads)
        self._reason = source._reason
        self._source = source
        self._compute = lambda: finish(source)

    def _ready(self) -> bool:
        if self._finish is None and self._source._ready():
            self._finish = self._compute
        return self._finish is not None

    def _worth_asking(self) -> bool:
        return self._source._worth_asking()

    def _add_waker(self, wake: Callable[[], None], loop: asyncio.AbstractEventLoop | None) -> None:
        self._source._add_waker(wake, loop)

    def _remove_waker(
        self, wake: Callable[[], None], loop: asyncio.AbstractEventLoop | None
    ) -> None:
        self._source._remove_waker(wake, loop)

    def _holdup(self) -> str:
        return self._source._holdup()


class _Lazy:
    """User code behind a Future, started by whoever waits first."""

    def __init__(self, impl: Callable[[], Any], blocking_impl: Callable[[], Any] | None) -> None:
        self._impl = impl
        self._blocking_impl = blocking_impl
        self._started = False
        self._task: asyncio.Task[None] | None = None

    def start_for_await(self, future: Future[Any], loop: asyncio.AbstractEventLoop) -> None:
        if self._claim():
            self._task = loop.create_task(self._run(future))

    def start_for_get(self, future: Future[Any], in_loop: bool, timeout: float | None) -> None:
        def body() -> None:
            if self._blocking_impl is None:
                with asyncio.Runner(loop_factory=future._threads.new_event_loop) as runner:
                    runner.run(self._run(future))
                return
            try:
                value = self._blocking_impl()
            except BaseException as error:
                self._fail(future, error)
            else:
                future._resolve(lambda: value)

        if not self._claim():
            return
        if timeout is None and (self._blocking_impl is not None or not in_loop):
            body()
        else:
            scope = contextvars.copy_context()
            future._threads.start_thread("future", lambda: scope.run(body))

    @uninterrupted
    def _claim(self) -> bool:
        with _starting:
            started, self._started = self._started, True
        return not started

    async def _run(self, future: Future[Any]) -> None:
        try:
            result = self._impl()
            value = await result if inspect.isawaitable(result) else result
        except BaseException as error:
            self._fail(future, error)
        else:
            future._resolve(lambda: value)

    def _fail(self, future: Future[Any], error: BaseException) -> None:
        if isinstance(error, Exception):
            future._resolve(raising(error))
            return
        if not isinstance(error, ProcHalted | GeneratorExit):
            cut_short = RuntimeError(f"this Future's function was cut short by {error!r}")
            future._resolve(raising(cut_short))
        raise error


def _settled() -> Any:
    """Stands for a `_finish` that has run; the outcome is already recorded."""


def _finish_waiter(waiter: "asyncio.Future[None]") -> None:
    if not waiter.done():
        waiter.set_result(None)


def _warn_of_blocking() -> None:
    global _warned_of_blocking
    if not _warned_of_blocking:
        _warned_of_blocking = True
        warnings.warn("get() blocks the running event loop; await the Future instead", stacklevel=4)
