"""A queue whose items are claimed by waiting, as a port's messages are.

Waking every waiter for each item would make many waiters quadratic. So they stand in *lines*, and
an item wakes only the first of each. When that one leaves, with an item or without, it wakes the
next if items remain. Each event loop has a line of its own, since a loop that is blocked must not
hold up waiters elsewhere.
"""

import asyncio
import threading
from collections import OrderedDict, deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Final, TypeVar

from monarch.runtime.proc.future import Future, raising

if TYPE_CHECKING:
    from monarch.runtime.proc.proc import Proc

T = TypeVar("T")

SPENT: Final = "this port was opened with once=True, and its message was received"


class Queue:
    """Items that waiters claim, one each. A wait that ends empty-handed takes nothing."""

    def __init__(
        self, proc: "Proc", on_claim: Callable[[Any], None] = lambda item: None, once: bool = False
    ) -> None:
        self.once = once
        self.spent = False
        self.proc = proc
        self.items: deque[Any] = deque()
        self.on_claim = on_claim
        self._lines: dict[object, OrderedDict[Claim[Any], None]] = {}

    def put(self, item: object) -> None:
        with self.proc.mailbox.lock:
            self.items.append(item)
            for name, line in list(self._lines.items()):
                if isinstance(name, asyncio.AbstractEventLoop) and name.is_closed():
                    del self._lines[name]
                else:
                    next(iter(line)).wake()

    def join(self, name: object, claim: "Claim[Any]") -> None:
        """One that is in that line already keeps its place."""
        with self.proc.mailbox.lock:
            self._lines.setdefault(name, OrderedDict())[claim] = None

    def leave(self, name: object, claim: "Claim[Any]") -> None:
        with self.proc.mailbox.lock:
            line = self._lines.get(name, OrderedDict())
            line.pop(claim, None)
            if not line:
                self._lines.pop(name, None)
            elif self.items or self.spent:
                next(iter(line)).wake()


class Claim(Future[T]):
    """The next item of a queue at the time that someone waits."""

    _reason = "a port"

    def __init__(self, queue: Queue, finish: Callable[[Any], T]) -> None:
        self._prepare(queue.proc.backend)
        self._queue = queue
        self._finish_item = finish
        self._lines: list[object] = []  # of each waiter

    def wake(self) -> None:
        for wake in self._wakers.copy():
            wake()

    def _add_waker(self, wake: Callable[[], None], loop: asyncio.AbstractEventLoop | None) -> None:
        super()._add_waker(wake, loop)
        self._lines.append(line := self._line_for(loop))
        self._queue.join(line, self)

    def _remove_waker(
        self, wake: Callable[[], None], loop: asyncio.AbstractEventLoop | None
    ) -> None:
        super()._remove_waker(wake, loop)
        self._lines.remove(line := self._line_for(loop))

        def leave() -> None:
            if line not in self._lines or self._finish is not None:
                self._queue.leave(line, self)

        if loop is None:
            leave()
        else:
            loop.call_soon(leave)  # once its task has taken an item, or waited again

    def _line_for(self, loop: asyncio.AbstractEventLoop | None) -> object:
        # A signal handler can wait on top of the main thread's own wait, and must not be behind it.
        is_main = threading.current_thread() is threading.main_thread()
        return loop or (self if is_main else None)

    def _ready(self) -> bool:
        queue = self._queue
        with queue.proc.mailbox.lock:
            if self._finish is None and queue.spent:
                self._resolve(raising(ValueError(SPENT)))
            elif self._finish is None and queue.items:
                item, queue.spent = queue.items.popleft(), queue.once
                queue.on_claim(item)
                self._resolve(partial(self._finish_item, item))
        return self._finish is not None

    def _worth_asking(self) -> bool:
        return self._finish is not None or self._queue.spent or bool(self._queue.items)
