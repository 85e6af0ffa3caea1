"""Drives a simulation for tasks that await it from an event loop that is not ours.

The simulation advances only while that loop has nothing ready, as our own loop would have it.
"""

import asyncio
import itertools
import threading
from typing import TYPE_CHECKING, Any, Final

from monarch.sim._carriers import ThreadCarrier
from monarch.sim._errors import UnhandledFailure

if TYPE_CHECKING:
    from monarch.sim._world import World

_EVENTS_PER_TURN_MAX: Final = 1000  # so that the loop's own timers and sockets get theirs
# A loop that polls is never idle, and uvloop does not show whether it is.
_BUSY_TURNS_MAX: Final = 200


class ForeignLoops:
    def __init__(self, world: "World") -> None:
        self._world = world
        self._waiters: dict[asyncio.AbstractEventLoop, dict[asyncio.Future[None], None]] = {}

    def drive_for(self, waiter: "asyncio.Future[None]") -> None:
        loop = waiter.get_loop()
        if self._world.closed:
            waiter.set_exception(RuntimeError("cannot await this Future: its simulation has ended"))
            return
        if loop not in self._waiters:
            self._waiters = {k: v for k, v in self._waiters.items() if not k.is_closed()}
            self._waiters[loop] = {}
            loop.call_soon(self._turn, loop, 0)
        waiters = self._waiters[loop]
        waiters[waiter] = None
        waiter.add_done_callback(waiters.pop)
        if wake := self._world.scheduler.on_new_event:
            wake()

    def _turn(self, loop: Any, turns_given: int) -> None:
        if not self._waiters[loop]:
            del self._waiters[loop]
            return
        ready = getattr(loop, "_ready", None)
        if turns_given < _BUSY_TURNS_MAX and (ready is None or ready):
            loop.call_soon(self._turn, loop, turns_given + 1)
            return
        world, events = self._world, itertools.count()

        def enough() -> bool:
            woken = world.scheduler.last_node is world.controller if ready is None else bool(ready)
            return woken or next(events) > _EVENTS_PER_TURN_MAX

        try:
            moving = world.run_some(enough, loop) or world.rescued()
            if not moving and not self._could_be_woken(loop):
                raise self._world.deadlock(loop)
        except (Exception, UnhandledFailure) as error:
            for waiter in list(self._waiters[loop]):
                if not waiter.done():
                    waiter.set_exception(error)
            moving = True
        if moving:
            loop.call_soon(self._turn, loop, 0)
        else:
            self._rest(loop)

    def _rest(self, loop: asyncio.AbstractEventLoop) -> None:
        scheduler = self._world.scheduler
        also = scheduler.on_new_event

        def wake() -> None:
            scheduler.on_new_event = None
            if not loop.is_closed():
                loop.call_soon_threadsafe(self._turn, loop, 0)
            if also is not None:
                also()

        scheduler.on_new_event = wake

    def _could_be_woken(self, loop: Any) -> bool:
        selector = getattr(loop, "_selector", None)
        if selector is None or loop._ready or len(selector.get_map()) > 1:
            return True
        carriers = sum(isinstance(c, ThreadCarrier) for c in self._world.carriers)
        timers = any(not timer.cancelled() for timer in loop._scheduled)
        return timers or threading.active_count() > carriers + 1
