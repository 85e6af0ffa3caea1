"""Which of a proc's work on its GPUs is known to come before which, and the races that this leaves.

Every simulated op has run by the time it returns, so a missing wait would change no value. We keep
the order that CUDA promises instead, as vector clocks: each queue counts its own ops, and knows how
many of each other queue's it has waited for. So does the host, and whatever the host has waited for
comes before all that it queues later. Each storage remembers its latest accesses. Two of them race
if they overlap, one writes, and the earlier is not known to have ended.

Where we cannot tell what CUDA promises, we assume the order, so that a report can be believed.
"""

import linecache
import os
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, Final, NamedTuple, TypeAlias

from monarch.runtime.util import author_of
from monarch.sim._torch.regions import Region

Clock: TypeAlias = dict["Queue", int]
Line: TypeAlias = tuple[str, int] | None

_HISTORY: Final = "_monarch_history"
_SWITCH: Final = "MONARCH_SIM_STREAM_RACES"
_ACCESSES_MAX: Final = 64  # for each storage. Forgetting one can only hide a race.
_BLOCK_BYTES: Final = 512  # the caching allocator rounds sizes up to this
_is_users: dict[str, bool] = {}


class Queue:
    """A stream of one GPU, or the host."""

    __slots__ = ("is_collective", "name", "seen")

    def __init__(self, name: str, is_collective: bool = False) -> None:
        self.name = name
        self.is_collective = is_collective
        self.seen: Clock = {self: 0}

    def wait_for(self, clock: Clock) -> None:
        seen = self.seen
        for queue, count in clock.items():
            if count > seen.get(queue, 0):
                seen[queue] = count

    def add(self, name: str, line: Line) -> "Op":
        self.seen[self] = number = self.seen[self] + 1
        return Op(self, number, name, line)


# With a `device`, a clock's count for this is the time in nanoseconds at which its ops end.
TIME: Final = Queue("time")


class Op(NamedTuple):
    queue: Queue
    number: int
    name: str
    line: Line

    def __str__(self) -> str:
        text = f"{self.name} on {self.queue.name}"
        if self.line is None:
            return text
        return f"{text}, at {self.line[0]}:{self.line[1]}: {linecache.getline(*self.line).strip()}"


class Access(NamedTuple):
    op: Op
    writes: bool
    region: Region
    was_freed: bool = False  # it was made to the tensor that had this memory before


class _History:
    __slots__ = ("accesses", "home", "order", "size_bytes", "users")

    def __init__(self, order: "StreamOrder", home: Queue | None = None, size_bytes: int = 0):
        self.order = order
        self.accesses: list[Access] = []
        self.home = home  # the stream on which it was allocated, if we saw that
        self.size_bytes = size_bytes
        self.users: tuple[Queue, ...] = ()  # those given to `record_stream`

    def __del__(self) -> None:
        if self.order.has_side_streams:
            self.order.free(self)


class StreamOrder:
    def __init__(self) -> None:
        self.host = Queue("the host")
        self.has_side_streams = False
        self.is_watching = False  # otherwise only one queue is busy, and nothing can race yet
        self.copies_to_host: Clock = {}  # that the host has not waited for
        self.on_host_wait: Callable[[int], None] | None = None  # is told until what time
        self._queues: list[Queue] = []
        self._launches: dict[Launch, None] = {}  # that nothing has waited for
        self._freed: dict[tuple[Queue, int], list[Access]] = {}  # by home and number of blocks

    def new_queue(self, name: str, is_collective: bool = False) -> Queue:
        self._queues.append(Queue(name, is_collective))
        return self._queues[-1]

    def expect_side_streams(self) -> None:
        self.has_side_streams = self.is_watching = True

    def host_waits_for(self, clock: Clock) -> None:
        self.host.wait_for(clock)
        if self.copies_to_host:
            seen = self.host.seen
            self.copies_to_host = {
                queue: count
                for queue, count in self.copies_to_host.items()
                if count > seen.get(queue, 0)
            }
        if self._launches:
            self.drop_launches_before(self.host)
        if self.on_host_wait is not None:
            self.on_host_wait(clock.get(TIME, 0))

    def host_waits_for_all(self) -> None:
        clock = {queue: queue.seen[queue] for queue in self._queues}
        self.host_waits_for(clock | {TIME: self.end_ns()})

    def end_ns(self) -> int:
        return max((queue.seen.get(TIME, 0) for queue in self._queues), default=0)

    def comes_before(self, op: Op, queue: Queue) -> bool:
        return op.number <= max(queue.seen.get(op.queue, 0), self.host.seen.get(op.queue, 0))

    def allocate(self, memory: Any, home: Queue) -> None:
        """As the caching allocator does, it reuses a block that was freed on the same stream."""
        history = memory.__dict__[_HISTORY] = _History(self, home, memory.nbytes())
        if self._freed:
            history.accesses = self._freed.pop((home, _blocks(history.size_bytes)), [])

    def overwrite(self, memories: Sequence[Any], queue: Queue, name: str) -> None:
        """The quick way, while nothing is watched. `knows` unpacks it if that is ever needed."""
        queue.seen[queue] = number = queue.seen[queue] + 1
        entry = self, queue, number, name, users_line()
        for memory in memories:
            memory.__dict__[_HISTORY] = entry

    def free(self, history: _History) -> None:
        if (home := history.home) is None or not history.size_bytes:
            return
        unfinished = [
            Access(access.op, access.writes, Region.WHOLE, was_freed=True)
            for access in history.accesses
            # torch keeps the tensors of a collective from the allocator by itself.
            if not access.op.queue.is_collective
            and not any(self.comes_before(access.op, queue) for queue in (home, *history.users))
        ]
        if unfinished:
            self._freed[home, _blocks(history.size_bytes)] = unfinished

    def reallocate(self, memory: Any, home: Queue) -> None:
        """The storage has been resized, so it is other memory now."""
        if self.knows(memory):
            del memory.__dict__[_HISTORY]
            self.allocate(memory, home)

    def record_stream(self, memory: Any, queue: Queue) -> None:
        history = self._history(memory)
        if queue not in history.users:
            history.users += (queue,)

    def knows(self, memory: Any) -> bool:
        # Procs can share a tensor in a module's globals, where real ones would each have their own.
        history = memory.__dict__.get(_HISTORY)
        if type(history) is tuple and history[0] is self:
            op = Op(*history[1:])
            history = memory.__dict__[_HISTORY] = _History(self, op.queue, memory.nbytes())
            history.accesses.append(Access(op, True, Region.WHOLE))
        return type(history) is _History and history.order is self

    def check(self, memory: Any, access: Access) -> None:
        if not self.knows(memory):
            return
        for earlier in memory.__dict__[_HISTORY].accesses:
            if (
                (access.writes or (earlier.writes and not earlier.was_freed))
                and earlier.op.queue is not access.op.queue
                and not self.comes_before(earlier.op, access.op.queue)
                and earlier.region.overlaps(access.region)
                and os.environ.get(_SWITCH) != "ignore"
            ):
                raise RuntimeError(self._describe(earlier, access))

    def record(self, memory: Any, access: Access) -> None:
        history = self._history(memory)
        if history.accesses:
            history.accesses = [
                earlier
                for earlier in history.accesses[-_ACCESSES_MAX:]
                if not self._supersedes(access, earlier)
            ]
        history.accesses.append(access)

    def record_late(self, memory: Any, access: Access) -> None:
        """For one that may have come before some that are already recorded."""
        history = self._history(memory)
        if not any(
            it.op is access.op and it.region.covers(access.region) for it in history.accesses
        ):
            history.accesses = [*history.accesses[-_ACCESSES_MAX:], access]

    def launch(self, op: Op, blocks_host: bool) -> "Launch":
        launch = Launch(self, op, blocks_host)
        self._launches[launch] = None
        self.is_watching = True
        return launch

    def drop_launches_before(self, queue: Queue) -> None:
        self._launches = {it: None for it in self._launches if not self.comes_before(it.op, queue)}
        self.is_watching = self.has_side_streams or bool(self._launches)

    def notice_finished_sends(self) -> None:
        """Programs drop a send's work when a later exchange proves that the data has arrived."""
        for launch in [it for it in self._launches if it.has_arrived()]:
            self.host_waits_for(launch.clock | {TIME: 0})

    def _history(self, memory: Any) -> _History:
        if not self.knows(memory):
            memory.__dict__[_HISTORY] = _History(self)
        return memory.__dict__[_HISTORY]  # type: ignore[no-any-return]

    def _supersedes(self, later: Access, earlier: Access) -> bool:
        """Whether all that would race with the earlier one races with the later one too."""
        return (
            (later.writes or not earlier.writes)
            and later.region.covers(earlier.region)
            and self.comes_before(earlier.op, later.op.queue)
        )

    def _describe(self, earlier: Access, later: Access) -> str:
        theirs, ours = ("write" if access.writes else "read" for access in (earlier, later))
        outcome = (
            "the tensor could end up with either's values"
            if earlier.writes and later.writes
            else "the read could get the values from before the write, from after it, or a mixture"
        )
        if earlier.was_freed:
            advice = (
                "The first tensor has been freed, and the allocator may give its memory to the"
                " second. Call record_stream() on the first with the stream that used it, or keep"
                " it until its own stream has waited for that one."
            )
        elif later.op.queue is self.host:
            advice = "Synchronize the stream, or an event, after a copy with non_blocking=True."
        elif earlier.op.queue.is_collective:
            advice = "Call wait() on the collective's work first, on the stream that goes on."
        else:
            advice = "Make the second stream wait for the first, with wait_stream() or an event."
        return (
            f"a {ours} races with another stream's {theirs}:\n"
            f"  the {theirs}: {earlier.op}\n"
            f"  the {ours}: {later.op}\n"
            f"Nothing orders them. On a GPU there would be no error, and {outcome}. {advice}"
        )


class Launch:
    """A collective, as an op on its group's own stream."""

    def __init__(self, order: StreamOrder, op: Op, blocks_host: bool) -> None:
        self.op = op
        self.clock = dict(op.queue.seen)
        self.has_arrived: Callable[[], bool] = lambda: False
        self._order = order
        self._blocks_host = blocks_host

    def finish(self, waiter: Queue | None) -> None:
        """That stream has waited for it, or else the host has seen it end."""
        if waiter is None or self._blocks_host:
            self._order.host_waits_for(self.clock)
        else:
            waiter.wait_for(self.clock)
            self._order.drop_launches_before(waiter)
        self._order.notice_finished_sends()


def users_line() -> Line:
    """The innermost line that is not torch's, Python's or ours. Each op asks, so it is quick."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        path = frame.f_code.co_filename
        if (is_users := _is_users.get(path)) is None:
            is_users = author_of(path).is_program and "-packages/torch/" not in path
            _is_users[path] = is_users
        if is_users:
            return path, frame.f_lineno
        frame = frame.f_back
    return None


def _blocks(size_bytes: int) -> int:
    return -(-size_bytes // _BLOCK_BYTES)
