"""Virtual time and the queue of events.

Time is whole nanoseconds, and moves only when nothing is left to run at the present one. Events
run on the controller's thread, while it waits. Each belongs to a node, and shares its fate: the
events of a dead node are dropped, and those of a frozen one keep until it thaws.
"""

import heapq
import math
from collections.abc import Callable
from functools import lru_cache
from typing import Final

NS_PER_S: Final = 1_000_000_000
_CANCELLED_KEPT_MAX: Final = 1024


@lru_cache(maxsize=256)
def nanoseconds(seconds: float) -> int:
    return math.ceil(round(seconds * NS_PER_S, 3))


class Node:
    """A simulated process: a proc or a host agent."""

    def __init__(self) -> None:
        self.dead = False
        self.freezes = 0
        self.overdue: list[Event] = []


class Event:
    __slots__ = ("action", "node", "scheduler")

    def __init__(self, scheduler: "Scheduler", node: Node | None, action: Callable[[], None]):
        self.scheduler = scheduler
        self.node = node
        self.action: Callable[[], None] | None = action

    def cancel(self) -> None:
        if self.action is not None:
            self.action = None
            self.scheduler.note_cancelled()


class Scheduler:
    def __init__(self) -> None:
        self.now_ns = 0
        self.events_run = 0
        self.last_node: Node | None = None
        self.on_new_event: Callable[[], None] | None = None  # set while nobody is driving
        self.backstops: set[Event] = set()  # timeouts that would only put off a Deadlock
        self._queue: list[tuple[int, float, int, Event]] = []
        self._sequence = 0
        self._cancelled = 0

    def after(
        self, delay_ns: int, node: Node | None, action: Callable[[], None], tie_break: float = 0.0
    ) -> Event:
        event = Event(self, node, action)
        self._sequence += 1
        heapq.heappush(self._queue, (self.now_ns + delay_ns, tie_break, self._sequence, event))
        if self.on_new_event is not None:
            self.on_new_event()
        return event

    def next_time_ns(self) -> int | None:
        queue = self._queue
        while queue:
            time_ns, _, _, event = queue[0]
            if event.action is not None and not (event.node is not None and event.node.dead):
                return time_ns
            heapq.heappop(queue)
        return None

    def run_next(self, horizon_ns: float) -> bool:
        """False if no event comes by then."""
        queue = self._queue
        while queue and queue[0][0] <= horizon_ns:
            time_ns, _, _, event = heapq.heappop(queue)
            action, node = event.action, event.node
            if action is None or (node is not None and node.dead):
                continue
            self.now_ns = time_ns
            if node is not None and node.freezes:
                node.overdue.append(event)
            else:
                event.action = None
                self.events_run += 1
                self.last_node = node
                action()
            return True
        return False

    def has_only_backstops(self) -> bool:
        self.next_time_ns()  # so that the search usually ends at the first event
        return all(
            event in self.backstops or event.action is None or (event.node and event.node.dead)
            for _, _, _, event in self._queue
        )

    def thaw(self, node: Node) -> None:
        node.freezes -= 1
        if node.freezes == 0:
            overdue, node.overdue = node.overdue, []
            for event in overdue:
                self._sequence += 1
                heapq.heappush(self._queue, (self.now_ns, 0.0, self._sequence, event))

    def note_cancelled(self) -> None:
        self._cancelled += 1
        if self._cancelled > _CANCELLED_KEPT_MAX and 2 * self._cancelled > len(self._queue):
            self._queue[:] = [entry for entry in self._queue if entry[3].action is not None]
            heapq.heapify(self._queue)
            self._cancelled = 0

    def clear(self) -> None:
        self._queue.clear()
