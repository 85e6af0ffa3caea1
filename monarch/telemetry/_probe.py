"""One proc's part in telemetry: it counts every call, samples them, and tells the collector.

An actor's thread only adds to that actor's tally, without a lock, and the I/O thread sends what has
changed. One batch is in flight at a time, and allowances are refilled only as a batch leaves, so a
slow collector costs a proc neither time nor memory. Starts and ends never wait for their turn.

In a simulation a timer or a message would change the run. There each change is handed to the
collector at once, by a plain call.
"""

import hashlib
import itertools
import operator
import os
import sys
import time
from bisect import bisect_left
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, Final
from weakref import WeakValueDictionary

from monarch.runtime.errors import Cause, headline
from monarch.runtime.messages import BAGGAGE, DETAIL, SENDER
from monarch.runtime.observe import TELEMETRY, ProcQuestions
from monarch.runtime.proc import Instance, Proc, context
from monarch.runtime.proc.serving import Cell
from monarch.runtime.roster import ProcRoster, Roster, Target
from monarch.runtime.seam import Observer
from monarch.runtime.util import OwnLock
from monarch.telemetry import _carrying
from monarch.telemetry import _records as records
from monarch.telemetry._allowance import RAISED_CALLS, SAMPLED, Allowance
from monarch.telemetry._records import CALL, RAISED, SPAN, TOTAL_NS, new_timing

ROWS_PER_S: Final = 100
ROWS_BURST: Final = 500
OTHERS: Final = "(others)"
_SPAN_NAMES_MAX: Final = 100  # of one actor
_SERIES_MAX: Final = 1000
_BOUNDS_NS: Final = [round(bound * 1e9) for bound in records.BOUNDS_S]
_HURRIED_PER_S, _HURRIED_BURST, _IN_FLIGHT_MAX = 2, 10, 4

_modules, _call_var = sys.modules, context.call_var
_probes: "WeakValueDictionary[tuple[str, str], Probe]" = WeakValueDictionary()
collectors: WeakValueDictionary[str, Any] = WeakValueDictionary()  # of this process, by job
os.register_at_fork(after_in_child=_probes.clear)
os.register_at_fork(after_in_child=collectors.clear)


def here() -> "tuple[Probe, Instance] | None":
    """Who is running, and that proc's probe, if telemetry is on there."""
    if _probes and (instance := context.running()) is not None:
        probe = _probes.get((instance.proc.job, instance.proc.id))
        if probe is not None and not probe.is_closed:
            return probe, instance
    return None


def _find_collector(job: str) -> Any:
    return collectors.get(job)


def _tag_in_lieu() -> int:
    """For a call from a proc with no probe, which may overlap with others of its kind."""
    return -id(_call_var.get())


def _key_of(roster: Roster) -> str:
    return roster.key or f"{roster.name}-{roster.procs.launch}"


class _Tally:
    """What one actor, or a proc's root, has done since it started."""

    def __init__(self, instance: Instance) -> None:
        self.instance = instance
        self.is_due = False
        self.running: dict[int, tuple[str, int]] = {}  # by tag: the endpoint, and since when
        self.sampled: dict[int, None] = {}
        self.outer_contexts: dict[int, object] = {}  # of the running calls that had baggage
        self.calls: dict[str, list[int]] = {}
        self.spans: dict[str, list[int]] = {}
        self._told: dict[tuple[str, str], list[int]] = {}

    def news(self, member: str) -> records.Activity:
        changes = []
        for kind, timings in ((CALL, self.calls), (SPAN, self.spans)):
            for name, timing in timings.copy().items():
                now, before = timing.copy(), self._told.get((kind, name)) or new_timing()
                if now != before:
                    self._told[kind, name] = now
                    changes.append((kind, name, [*map(operator.sub, now, before)]))
        endpoint, since_ns = next(iter(self.running.copy().values()), (None, None))
        queued = self.instance.queued_calls if isinstance(self.instance, Cell) else 0
        return records.Activity(member, queued, endpoint, since_ns and since_ns // 1000, changes)


class Probe(Observer):
    def __init__(self, proc: Proc) -> None:
        backend = proc.backend
        self.is_closed = False
        self.now_ns = backend.inspector.epoch_ns
        self.allowances = {table: Allowance(ROWS_PER_S, ROWS_BURST) for table in SAMPLED}
        self._proc = proc
        self._mailbox = proc.mailbox
        self._at_once = backend.inspector.must_not_disturb
        self._collector = backend.borrow(_find_collector, proc.job)  # None in another process
        self._sends = self.allowances["sent_messages"]
        self._messages = self.allowances["messages"]
        self._records: deque[Any] = deque()
        self._tallies = {proc.root.id: _Tally(proc.root)}
        self._due: deque[_Tally] = deque()
        self._is_due = self._is_urgent = False
        self._in_flight = 0
        self._held_back = False
        self._delay_s = records.report_delay_s(proc.root.point.extent.nelements)
        self._snapshot_interval_s = 0.0
        self._hurried = Allowance(_HURRIED_PER_S, _HURRIED_BURST)
        self._traffic = (0, 0)
        self._series_lock = OwnLock()
        self._transfers: dict[tuple[str, str], list[int]] = {}
        self._series: dict[tuple[Any, ...], list[Any]] = {}
        name = proc.id if self._at_once else proc.job + proc.id  # a replay has the same ids
        seed = int.from_bytes(hashlib.sha256(name.encode(errors="replace")).digest()[:8])
        self.numbers = itertools.count(seed >> 2)  # unique in the job, for tags and spans
        _probes[proc.job, proc.id] = self
        proc.passed_on["telemetry"] = True
        proc.before_exit.append(self.close)
        proc.feature(ProcQuestions).topics[records.FLUSH] = self._on_flush_wanted
        backend.add_observer(self)
        if proc.id == proc.controller:
            self.ranks_started("", Roster.of_procs(proc.roster), [0])
        self._tell(records.Ready(self._now_us(), proc.id))

    # The path of a call. Each line here is paid for by every call.

    def mark(self, sender: str, target: Target, endpoint: str, call: object) -> tuple[int, object]:
        tag, sends = next(self.numbers), self._sends
        if sends.left < 1 and self._is_due and "opentelemetry.context" not in _modules:
            sends.skipped += 1
            return tag, None
        return tag, self.addressed(sender, target, endpoint, tag)

    def sent(self, sender: str, what: str, tag: int) -> int:
        return tag or next(self.numbers)

    def addressed(self, sender: str, target: Target, endpoint: str, tag: int) -> object:
        if self._sends.left < 1:
            self._sends.skipped += 1
            if not self._is_due:
                self.flush_soon()
        else:
            self._sends.left -= 1
            shape, ranks = target.shape, target.ranks
            sent = records.Sent(
                self._now_us(),
                tag,
                self._member(sender),
                _key_of(target.roster),
                endpoint,
                shape.labels,
                ranks.offset,
                ranks.sizes,
                ranks.strides,
            )
            self.add(sent)
        return _carrying.pack() if "opentelemetry.context" in _modules else None

    def delivered(self, actor: str, endpoint: str, tag: int, sender: str) -> None:
        if (tally := self._tallies.get(actor)) is None:
            return
        if self._messages.left < 1 or not tag:
            self._messages.skipped += 1
        else:
            self._messages.left -= 1
            tally.sampled[tag] = None
            queued = records.Queued(self._now_us(), tag, actor, self._member(sender), endpoint)
            self._records.append(queued)
        if not tally.is_due:
            self._touch(tally, arriving=1)

    def call_started(self, actor: str, endpoint: str, tag: int) -> None:
        if (tally := self._tallies.get(actor)) is None:
            return
        tag = tag or _tag_in_lieu()
        tally.running[tag] = (endpoint, self.now_ns())
        if tag in tally.sampled:
            self._records.append(records.Progressed(self._now_us(), tag, actor, False))
        if baggage := _call_var.get()[DETAIL][BAGGAGE]:  # type: ignore[index]
            tally.outer_contexts[tag] = _carrying.enter(baggage)
        if not tally.is_due:
            self._touch(tally)

    def call_finished(self, actor: str, endpoint: str, tag: int, raised: bool) -> None:
        tag = tag or _tag_in_lieu()
        try:
            tally = self._tallies[actor]
            started_ns = tally.running.pop(tag)[1]
        except KeyError:  # the actor was given up, or the call failed before it began
            return
        taken_ns = self.now_ns() - started_ns
        timing = tally.calls.get(endpoint) or tally.calls.setdefault(endpoint, new_timing())
        timing[bisect_left(_BOUNDS_NS, taken_ns)] += 1
        if taken_ns > 0:  # else the clock was set back
            timing[TOTAL_NS] += taken_ns
        if raised:
            timing[RAISED] += 1
            self._note_raised(tally, endpoint, tag, started_ns)
        elif tag in tally.sampled:
            del tally.sampled[tag]
            self._records.append(records.Progressed(self._now_us(), tag, actor, True))
        if tally.outer_contexts and tag in tally.outer_contexts:
            _carrying.leave(tally.outer_contexts.pop(tag))
        if not tally.is_due:
            self._touch(tally)

    def _note_raised(self, tally: _Tally, endpoint: str, tag: int, started_ns: int) -> None:
        if tally.sampled.pop(tag, False) is None or self.allowances[RAISED_CALLS].take():
            call, error = _call_var.get(), sys.exception()
            actor, sender = tally.instance.id, self._member(call[SENDER]) if call else ""
            text, started_us = headline(error) if error else "", started_ns // 1000
            raised = records.Raised(self._now_us(), tag, actor, sender, endpoint, started_us, text)
            self._records.append(raised)

    # Starts and ends. The lock is held.

    def actor_spawned(self, actor: str, proc: str) -> None:
        if cell := self._proc.cells.running.get(actor.rpartition("[")[0]):  # else it is a stream
            self._tallies[actor] = _Tally(cell)
            rank = cell.roster.shape.ndslice[cell.point.rank]
            self.ranks_started(cell.creator.actor_id if cell.creator else "", cell.roster, [rank])

    def actor_started(self, actor: str) -> None:
        self._tell(records.Ready(self._now_us(), actor))

    def actor_ended(self, actor: str, cause: Cause) -> None:
        if tally := self._tallies.pop(actor, None):
            self._records.append(tally.news(actor))
            self._tell(records.Ended(self._now_us(), actor, cause._replace(error=None)))

    def ranks_started(self, owner: str, roster: Roster, ranks: Iterable[int]) -> None:
        creator, shape = roster.creator, roster.shape
        members = [self._describe(roster, rank) for rank in ranks]
        replaced = roster.rekeyed if creator else roster.procs.replaced
        started = records.Started(
            self._now_us(),
            _key_of(roster),
            roster.name,
            roster.class_name if creator else records.PROC_CLASS,
            shape.labels,
            shape.ndslice.sizes,
            self._member(owner),
            creator.proc_id if creator else self._proc.id,
            members,
            bool(owner) and any(rank in replaced for rank in ranks),
        )
        self._tell(started)

    def rank_ended(self, roster: Roster, rank: int, cause: Cause) -> None:
        member = self._describe(roster, rank)[1]
        self._tell(records.Ended(self._now_us(), member, cause._replace(error=None)))

    def actors_stopped(self, roster: Roster) -> None:
        self._tell(records.MeshStopped(self._now_us(), _key_of(roster)))

    def procs_changed(self, roster: ProcRoster, running: bool) -> None:
        if not running:
            self.actors_stopped(Roster.of_procs(roster))

    def _describe(self, roster: Roster, rank: int) -> tuple[int, str, str]:
        (proc, key), position = roster.address(rank), roster.shape.ndslice.index(rank)
        return position, f"{key}[{position}]" if key else proc, proc

    def _member(self, instance_id: str) -> str:
        """A root goes by its proc's id, which only the controller's does not have as its own."""
        return self._proc.controller if instance_id == "root" else instance_id

    # What the user's code and RDMA add, from any thread.

    def transferred(self, operation: str, route: str, size: int) -> None:
        with self._series_lock:
            totals = self._transfers.setdefault((operation, route), [0, 0])
            totals[0] += 1
            totals[1] += size
        self.flush_soon()

    def measure(self, series: tuple[Any, ...], value: float, is_latest: bool) -> None:
        with self._series_lock:
            if series not in self._series and len(self._series) >= _SERIES_MAX:
                self._records.append(records.Skipped("measurements", 1))
            else:
                total, times = self._series.get(series, (0.0, 0))
                self._series[series] = [value if is_latest else total + value, times + 1]
        self.flush_soon()

    def time_span(self, instance: Instance, name: str, taken_ns: int, raised: bool) -> None:
        if tally := self._tallies.get(instance.id):
            if name not in tally.spans and len(tally.spans) >= _SPAN_NAMES_MAX:
                name = OTHERS
            timing = tally.spans.setdefault(name, new_timing())
            timing[bisect_left(_BOUNDS_NS, taken_ns)] += 1
            timing[RAISED] += raised
            timing[TOTAL_NS] += max(0, taken_ns)
            if not tally.is_due:
                self._touch(tally)

    def member_of(self, instance: Instance) -> str:
        return self._member(instance.id)

    def may_add(self, table: str) -> bool:
        if not (is_allowed := self.allowances[table].take()):
            self.flush_soon()
        return is_allowed

    def add(self, record: object) -> None:
        self._records.append(record)
        self.flush_soon()

    def add_in_haste(self, record: object) -> None:
        """For what may be this proc's last words."""
        self._hurried.refill(self._now_us())
        if self._in_flight < _IN_FLIGHT_MAX and self._hurried.take():
            self._tell(record)
        else:
            self.add(record)

    # Sending.

    def flush_soon(self) -> None:
        if self._at_once:
            self._flush()
        elif not self._is_due and not self.is_closed:
            self._is_due = True
            self._proc.backend.call_later(self._delay_s, self._on_due)

    def flush(self) -> None:
        with self._mailbox.lock:
            self._flush()

    def close(self) -> None:
        self.flush()
        self.is_closed = True

    def _touch(self, tally: _Tally, arriving: int = 0) -> None:
        if self._at_once:
            news = tally.news(self._member(tally.instance.id))
            # A call that is being delivered is not yet in the inbox.
            self._records.append(news._replace(queued=news.queued + 1) if arriving else news)
        else:
            tally.is_due = True
            self._due.append(tally)
        self.flush_soon()

    def _tell(self, record: object) -> None:
        self._records.append(record)
        if self._at_once:
            self._flush()
        elif not self._is_urgent:
            self._is_urgent = True
            self._mailbox.call_later(0, self._flush)

    def _on_due(self) -> None:
        with self._mailbox.lock:
            self._held_back = self._in_flight > 0
            if not self._held_back:
                self._flush()

    def _on_flush_wanted(self, answer: Any) -> None:
        self._flush()
        answer(None)  # in the batch's lane, and so behind it

    def _on_taken(self, snapshot_interval_s: float | None) -> None:
        with self._mailbox.lock:
            self._in_flight -= 1
            was_s, self._snapshot_interval_s = self._snapshot_interval_s, snapshot_interval_s or 0
            if self._snapshot_interval_s and not was_s:
                self._take_snapshot()
            if self._held_back and self._in_flight <= 0:
                self._flush()

    def _take_snapshot(self) -> None:
        if self._snapshot_interval_s and not (self.is_closed or self._is_cut_off()):
            backend = self._proc.backend
            if not backend.shares_process:
                memory = backend.inspector.vitals(backend.pid).memory_bytes
                self._records.append(records.Usage(memory, time.process_time()))
            self._mailbox.call_later(self._snapshot_interval_s, self._take_snapshot)
            self._mailbox.call_later(0, self._on_due)

    def _is_cut_off(self) -> bool:
        return self._mailbox.fate(self._proc.controller) is not None

    def _flush(self) -> None:
        self._is_due = self._is_urgent = self._held_back = False
        if self.is_closed or (self._collector is None and self._is_cut_off()):
            self.is_closed = True
            self._records.clear()
            return
        proc, now_us = self._proc, self._now_us()
        batch = records.Batch(proc.id, now_us, proc.backend.pid, self._take_records(now_us))
        if self._at_once:
            if self._collector is not None:
                self._collector.accept(None, batch)
            return
        if self._collector is not None:
            self._collector.accept(self._on_taken, batch)
        else:
            proc.feature(ProcQuestions).ask(
                TELEMETRY,
                {proc.controller: (batch,)},
                lambda answers: self._on_taken(answers.get(proc.controller)),
            )
        self._in_flight += 1  # last, so that Ctrl-C leaves nothing to wait for

    def _take_records(self, now_us: int) -> Sequence[tuple[str, Any]]:
        taken = [self._records.popleft() for _ in range(len(self._records))]
        for _ in range(len(self._due)):
            tally = self._due.popleft()
            tally.is_due = False
            taken.append(tally.news(self._member(tally.instance.id)))
        for table, allowance in self.allowances.items():
            if (allowance.left < ROWS_BURST) and (skipped := allowance.refill(now_us)):
                taken.append(records.Skipped(table, skipped))
        traffic = (self._mailbox.traffic.sent_bytes, self._mailbox.traffic.resent_frames)
        for metric, now, before in zip(
            ("sent_bytes", "resends"), traffic, self._traffic, strict=True
        ):
            if now != before:
                taken.append(records.Counted(metric, (), now - before))
        self._traffic = traffic
        if self._transfers or self._series:
            with self._series_lock:
                transfers, series = self._transfers, self._series
                self._transfers, self._series = {}, {}
            for labels, (count, size) in transfers.items():
                taken.append(records.Counted("rdma_transfers", labels, count))
                taken.append(records.Counted("rdma_bytes", labels, size))
            taken += [records.Measured(*key, *totals) for key, totals in series.items()]
        return [(type(record).__name__, record) for record in taken]

    def _now_us(self) -> int:
        return self.now_ns() // 1000
