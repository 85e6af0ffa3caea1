"""Virtual time and the queue of events.

Time is whole nanoseconds, and moves only when nothing is left to run at the present one. Events
run on the controller's thread, while it waits. Each belongs to a node, and shares its fate: the
events of a dead node are dropped, and those of a frozen one keep until it thaws.
"""

import itertools
import math
from collections.abc import Callable
from functools import lru_cache
from heapq import heapify, heappop, heappush
from typing import Final

from monarch.sim._channel import Stays

NS_PER_S: Final = 1_000_000_000
EPOCH_NS: Final = 1_767_225_600 * NS_PER_S  # the wall clock starts at 2026-01-01 00:00 UTC
_CANCELLED_KEPT_MAX: Final = 1024

Action = Callable[[], None]


@lru_cache(maxsize=256)
def nanoseconds(seconds: float) -> int:
    return math.ceil(round(seconds * NS_PER_S, 3))


class Node:
    """A simulated process: a proc or a host agent."""

    def __init__(self) -> None:
        self.dead = False
        self.freezes = 0
        self.overdue: list[Action] = []


class Timer(Stays):
    """An event that can be called off."""

    __slots__ = ("action", "scheduler")

    def __init__(self, scheduler: "Scheduler", action: Callable[[], None]) -> None:
        self.scheduler = scheduler
        self.action: Callable[[], None] | None = action  # None once it has run or is cancelled

    def __call__(self) -> None:
        action, self.action = self.action, None
        assert action is not None
        action()

    def cancel(self) -> None:
        if self.action is not None:
            self.action = None
            self.scheduler.note_cancelled()


def _is_void(node: Node | None, action: Action) -> bool:
    return (type(action) is Timer and action.action is None) or (node is not None and node.dead)


class Scheduler(Stays):
    def __init__(self) -> None:
        self.now_ns = 0
        self.events_run = 0
        self.last_node: Node | None = None
        self.on_new_event: Callable[[], None] | None = None  # set while nobody is driving
        self.backstops: set[Timer] = set()  # timeouts that would only put off a Deadlock
        self._queue: list[tuple[int, float, int, Node | None, Action]] = []
        self._sequence = itertools.count()
        self._cancelled = 0

    def after(
        self, delay_ns: int, node: Node | None, action: Action, tie_break: float = 0.0
    ) -> None:
        event = (self.now_ns + delay_ns, tie_break, next(self._sequence), node, action)
        heappush(self._queue, event)
        if self.on_new_event is not None:
            self.on_new_event()

    def timer(
        self, delay_ns: int, node: Node | None, action: Action, tie_break: float = 0.0
    ) -> Timer:
        timer = Timer(self, action)
        self.after(delay_ns, node, timer, tie_break)
        return timer

    def is_idle_until(self, end_ns: int) -> bool:
        if self._queue and self._queue[0][0] <= end_ns:
            next_ns = self.next_time_ns()
            return next_ns is None or next_ns > end_ns
        return True

    def next_time_ns(self) -> int | None:
        queue = self._queue
        while queue:
            time_ns, _, _, node, action = queue[0]
            if not _is_void(node, action):
                return time_ns
            heappop(queue)
        return None

    def run_next(self, horizon_ns: float) -> bool:
        """False if no event comes by then."""
        queue = self._queue
        while queue and queue[0][0] <= horizon_ns:
            time_ns, _, _, node, action = heappop(queue)
            if type(action) is Timer and action.action is None:
                continue
            if node is not None and (node.dead or node.freezes):
                if node.dead:
                    continue
                self.now_ns = time_ns
                node.overdue.append(action)
                return True
            self.now_ns = time_ns
            self.events_run += 1
            self.last_node = node
            action()
            return True
        return False

    def has_only_backstops(self) -> bool:
        self.next_time_ns()  # so that the search usually ends at the first event
        return all(
            (type(action) is Timer and action in self.backstops) or _is_void(node, action)
            for _, _, _, node, action in self._queue
        )

    def thaw(self, node: Node) -> None:
        node.freezes -= 1
        if node.freezes == 0:
            overdue, node.overdue = node.overdue, []
            for action in overdue:
                heappush(self._queue, (self.now_ns, 0.0, next(self._sequence), node, action))

    def note_cancelled(self) -> None:
        self._cancelled += 1
        if self._cancelled > _CANCELLED_KEPT_MAX and 2 * self._cancelled > len(self._queue):
            self._queue[:] = [event for event in self._queue if not _is_void(*event[3:])]
            heapify(self._queue)
            self._cancelled = 0

    def set_backstop(self, timer: Timer, is_one: bool) -> None:
        (self.backstops.add if is_one else self.backstops.discard)(timer)

    def clear(self) -> None:
        self._queue.clear()
