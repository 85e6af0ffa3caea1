"""Records what the runtime does, makes calls take time, and lets faults strike inside them."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Final

from monarch.faults import calls
from monarch.runtime import ids
from monarch.runtime.errors import Cause
from monarch.runtime.observe import BATCH_EVENTS, Record, Trace
from monarch.runtime.proc import context
from monarch.runtime.roster import ProcRoster
from monarch.runtime.seam import Observer
from monarch.sim._carriers import here
from monarch.sim._channel import Stays

if TYPE_CHECKING:
    from monarch.sim._world import World

CallTime = float | Mapping[str, float]
DEFAULT_CALL_TIME_S: Final = 1e-4
_OURS: Final = "monarch."  # the endpoints of our own actors may change, so no plan names one


@dataclasses.dataclass
class CallCount:
    calls: int = 0
    pauses_max: int = 0


class SimObserver(Observer, Stays):
    # The methods that an isolated proc leaves to the controller's process.
    _SHARED = (
        *("note", "sent", "answered", "delivered", "actor_spawned", "actor_ended"),
        *("procs_changed", "count_call"),
    )

    def __init__(self, world: "World", call_time: CallTime) -> None:
        self.trace = Trace()
        # For a search to aim with, if it asks: by mesh index, rank and endpoint.
        self.census: dict[tuple[int, int, str], CallCount] | None = None
        self.on_engine_op: Callable[[Any], None] | None = None  # is told each one's `Span`
        self._world = world
        self._scheduler = world.scheduler
        self._injector = world.injector
        self._add: Callable[[Record], None] = self.trace._fresh.append
        self._call_times = dict(call_time) if isinstance(call_time, Mapping) else {}
        self._call_time_s = DEFAULT_CALL_TIME_S if isinstance(call_time, Mapping) else call_time
        self._sends = 0
        self._sets_traps = False

    def stop(self) -> None:
        self._add = lambda record: None
        self.census = None

    @property
    def is_counting(self) -> bool:
        return self.census is not None

    def add(self, record: Record) -> None:
        self._add(record)

    def note(self, kind: str, who: str, what: str) -> None:
        self._add((self._scheduler.now_ns, kind, who, what, 0))
        if len(self.trace._fresh) >= BATCH_EVENTS:
            self.trace._seal()

    def sent(self, sender: str, what: str, tag: int) -> int:
        self._sends += 1
        if len(self.trace._fresh) >= BATCH_EVENTS:
            self.trace._seal()
        self._add((self._scheduler.now_ns, "send", sender, what, self._sends))
        return self._sends

    def answered(self, sender: str, what: str, tag: int) -> None:
        self._add((self._scheduler.now_ns, "reply", sender, what, tag))

    def delivered(self, actor: str, endpoint: str, tag: int, sender: str) -> None:
        self._add((self._scheduler.now_ns, "deliver", actor, endpoint, tag))
        for number in self._injector.delivered():
            self._scheduler.after(0, None, partial(self._injector.spring, number))

    def call_started(self, actor: str, endpoint: str, tag: int) -> None:
        self._add((self._scheduler.now_ns, "call", actor, endpoint, tag))
        proc = here.proc
        assert proc is not None
        verdict = None
        if self._injector.watches_calls:
            verdict = self._injector.call_started(proc.id, endpoint)
        if cost_s := self._call_times.get(endpoint, self._call_time_s):
            proc.sleep(cost_s, "its call_time to pass")
        if self.is_counting or (verdict and verdict.traps):
            self._sets_traps = True
            calls.Traps(verdict.traps if verdict else [], self._spring, proc.open_traps)
        if verdict and verdict.raises:
            raise calls.injected_error(verdict.raises.error)

    def call_finished(self, actor: str, endpoint: str, tag: int, raised: bool) -> None:
        if here.proc is not None and here.proc.gpus is not None:
            here.proc.gpus.finish_call()
        if self._sets_traps and (traps := calls.finish()):
            assert here.proc is not None
            instance = context.instance_var.get()
            if not (instance and instance.class_name.startswith(_OURS)):
                self.count_call(here.proc.id, endpoint, traps.pauses)
        kind = "raise" if raised else "return"
        self._add((self._scheduler.now_ns, kind, actor, endpoint, tag))

    def op_started(self, name: str) -> None:
        if self._injector.watches_calls:
            assert here.proc is not None
            verdict = self._injector.call_started(here.proc.id, name)
            for _, number in verdict.traps:
                self._spring(number)
            if verdict.raises:
                raise calls.injected_error(verdict.raises.error)

    def actor_spawned(self, actor: str, proc: str) -> None:
        record = (self._scheduler.now_ns, "spawn", actor, proc, 0)
        self._add(record)
        self.trace._spawns.remember(actor, record)

    def actor_ended(self, actor: str, cause: Cause) -> None:
        self.note("end", actor, cause.kind)  # its text may hold paths and addresses

    def procs_changed(self, roster: ProcRoster, running: bool) -> None:
        self._injector.mesh_changed(roster, running)

    def _spring(self, number: int) -> None:
        self._injector.spring(number)
        assert here.proc is not None
        here.proc.halt_if_dead()

    def count_call(self, proc: str, endpoint: str, pauses: int) -> None:
        if self.census is not None and (mesh := self._injector.mesh_of(proc)):
            key = (mesh.index, ids.rank_of(proc), endpoint)
            count = self.census.setdefault(key, CallCount())
            count.calls += 1
            count.pauses_max = max(count.pauses_max, pauses)
