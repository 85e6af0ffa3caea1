"""Makes the probes' records into rows and totals. It does no I/O.

Batches from different procs come in any order, and both an owner and a proc may report one start
or end. So a member is made by whichever speaks first, its first end is final, and one that has
ended is remembered for a while.
"""

import hashlib
import itertools
import json
from collections import Counter, deque
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, Final

from monarch.runtime import errors
from monarch.runtime.errors import Cause
from monarch.runtime.util import Recent
from monarch.telemetry import _records as records
from monarch.telemetry._allowance import RAISED_CALLS, SAMPLED, Allowance
from monarch.telemetry._members import Failure, Member, Mesh, Process, Run, Timing
from monarch.telemetry._records import CREATED, FAILED, RAISED, RUNNING, STOPPED, TOTAL_NS
from monarch.telemetry._store import Changes
from monarch.telemetry._totals import GAUGES, Labels, Totals

ROWS_PER_S: Final = 1000
ROWS_BURST: Final = 20_000
_ENDED_KEPT_MAX: Final = 50_000
_DETAIL_CHARACTERS_MAX: Final = 8000


@lru_cache(maxsize=1 << 12)
def _id(job: str, name: str) -> int:
    """From the name alone, so that a row can refer to what is not yet known. JSON keeps 53 bits."""
    digest = hashlib.blake2b(f"{job} {name}".encode(errors="surrogatepass"), digest_size=7).digest()
    return int.from_bytes(digest) >> 3


@lru_cache(maxsize=256)
def _shape_json(labels: tuple[str, ...], sizes: tuple[int, ...]) -> str:
    return json.dumps({"labels": labels, "sizes": sizes})


class Ledger:
    def __init__(self, run: Run, next_id: Callable[[str], int]) -> None:
        self.run = run
        self.changes = Changes()
        self.totals = Totals()
        self.processes: dict[str, Process] = {}  # that have not ended
        self._salt = "" if run.is_simulated else run.job  # a replay has the same ids
        self._meshes: dict[str, Mesh] = {}
        self._proc_meshes: Recent[str, Mesh] = Recent()  # the latest of each name
        self._members: dict[str, Member] = {}
        self._ended: deque[Member] = deque()
        self._unrecovered: dict[tuple[str, str, int], list[Failure]] = {}  # by seat
        self._allowances = {table: Allowance(ROWS_PER_S, ROWS_BURST) for table in SAMPLED}
        self._message_ids = itertools.count(next_id("messages"))
        self._failure_ids = itertools.count(next_id("failures"))
        self._handlers: dict[str, tuple[Any, Callable[[Any], None]]] = {
            kind.__name__: (kind._make, handler)
            for kind, handler in (
                (records.Started, self._on_started),
                (records.Ready, self._on_ready),
                (records.Ended, self._on_ended),
                (records.MeshStopped, self._on_mesh_stopped),
                (records.Activity, self._on_activity),
                (records.Sent, self._on_sent),
                (records.Queued, self._on_queued),
                (records.Progressed, self._on_progressed),
                (records.Raised, self._on_raised),
                (records.SpanEnded, self._on_span_ended),
                (records.Logged, self._on_logged),
                (records.Printed, self._on_printed),
                (records.Skipped, lambda it: self.skip(it.table, it.rows)),
                (records.Counted, self._on_counted),
                (records.Measured, self._on_measured),
                (records.Usage, self._on_usage),
            )
        }

    def add(self, batch: records.Batch, now_us: int) -> None:
        self.run.seen_us = now_us
        self._skew_us = now_us - batch.time_us
        self._source = source = self._process(batch.proc)
        source.heard_us, source.pid = now_us, batch.pid
        self.changes.changed["procs"][source] = None
        for kind, fields in batch.records:
            make, handle = self._handlers[kind]
            handle(make(fields))

    def end_run(self, controller: str, now_us: int) -> None:
        """What a failed simulation leaves running stays so, to show where it was."""
        self.run.ended_us = now_us
        if member := self._members.get(controller):
            self._set_status(member, now_us, STOPPED, "the run ended")

    def skip(self, name: str, rows: int) -> None:
        self.changes.add_up("sampling", self.run.seen_us, (name,), (rows,))
        if rows > 0:
            self.totals.count("telemetry_skipped", (name,), rows)

    def gauges(self) -> dict[str, Counter[Labels]]:
        gauges: dict[str, Counter[Labels]] = {name: Counter() for name in GAUGES}
        for mesh in self._meshes.values():
            if mesh.ended_us is not None:
                continue
            label, members = (mesh.name,), mesh.ranks.values()
            statuses = Counter(member.status for member in members)
            for status in (CREATED, RUNNING, STOPPED, FAILED):
                gauges["ranks"][mesh.name, mesh.kind, status.lower()] += statuses[status]
            if mesh.kind == "actor":
                gauges["queued_calls"][label] += sum(member.queued for member in members)
            elif sizes := [
                member.process.memory_bytes
                for member in members
                if member.process.memory_bytes and not member.has_ended
            ]:
                gauges["proc_memory_bytes"][label] += sum(sizes)
                largest = gauges["proc_memory_max_bytes"]
                largest[label] = max(largest[label], *sizes)
        return gauges

    # Starts and ends.

    def _on_started(self, started: records.Started) -> None:
        time_us = started.time_us
        fresh = [it for it in started.members if it[1] not in self._members]
        if not fresh:
            return
        mesh = self._meshes.get(started.key) or self._add_mesh(started)
        if started.are_replacements:
            self.totals.count("replacements", (mesh.name, mesh.kind), len(fresh))
        for rank, name, proc in fresh:
            member = Member(self._id(name), time_us, mesh, rank, name, self._process(proc))
            self._members[name] = member
            member.process.members[member] = None
            self.changes.changed["procs"][member.process] = None
            if before := mesh.ranks.get(rank):
                before.is_replaced = True
                self.changes.changed["actors"][before] = None
            mesh.ranks[rank] = member
            self._set_status(member, time_us, CREATED)
            self._follow_up(member, time_us)
            if name == proc and member.process.ready_us is not None:
                self._on_ready(records.Ready(member.process.ready_us, name))

    def _add_mesh(self, started: records.Started) -> Mesh:
        _, name, proc = started.members[0]
        host = None if name == proc else self._members.get(proc)
        mesh = self._meshes[started.key] = Mesh(
            self._id(started.key),
            started.time_us,
            started.class_name,
            started.name,
            started.key,
            _shape_json(tuple(started.labels), tuple(started.sizes)),
            host.mesh.id if host else None,
            self._id(started.owner) if started.owner else None,
            self.run.id,
            started.owners_proc,
        )
        if mesh.kind == "proc":
            self._proc_meshes.remember(mesh.name, mesh)
        self._process(started.owners_proc).owned[mesh] = None
        self.changes.changed["meshes"][mesh] = None
        for metric in ("failures", "replacements"):  # or Prometheus would miss the first increase
            self.totals.count(metric, (mesh.name, mesh.kind), 0)
        return mesh

    def _on_ready(self, ready: records.Ready) -> None:
        if ready.member == self._source.name:
            self._source.ready_us = ready.time_us
        if (member := self._members.get(ready.member)) and member.status == CREATED:
            self._set_status(member, ready.time_us, RUNNING)
            self._follow_up(member, ready.time_us)

    def _follow_up(self, member: Member, time_us: int) -> None:
        """On the failures of those that had its seat."""
        for failure in self._unrecovered.get(member.seat, ()):
            failure.replaced_us = failure.replaced_us or max(member.time_us, failure.time_us)
            if member.status == RUNNING:
                failure.recovered_us = max(time_us, failure.replaced_us)
            self.changes.changed["failures"][failure] = None
        if member.status == RUNNING:
            self._unrecovered.pop(member.seat, None)

    def _on_ended(self, ended: records.Ended) -> None:
        if member := self._members.get(ended.member):
            self._end(member, ended.time_us, Cause(*ended.cause))

    def _end(self, member: Member, time_us: int, cause: Cause) -> None:
        if member.has_ended:
            return
        mesh, process = member.mesh, member.process
        status = STOPPED if cause.kind == errors.STOPPED else FAILED
        self._set_status(member, time_us, status, cause.summary)
        if status == FAILED:
            self._fail(member, time_us, cause)
        for message in member.messages.values():
            self._add("message_status_events", None, time_us, message, "lost", cause.summary)
        member.messages.clear()
        member.queued, member.endpoint, member.since_us = 0, None, None
        process.members.pop(member, None)
        process.pid = process.pid or cause.pid
        self._remember(member)
        if mesh.kind == "proc":
            self.changes.changed["procs"][process] = None
            self._end_all_of(process, time_us, cause)

    def _end_all_of(self, process: Process, time_us: int, cause: Cause) -> None:
        """Nobody is left to report the meshes that it owned."""
        self.processes.pop(process.name, None)
        for member in list(process.members):
            self._end(member, time_us, cause)
        orphaned = Cause(cause.kind, f"its owner is gone: {cause.summary}")
        for mesh in list(process.owned):
            for member in list(mesh.ranks.values()):
                self._end(member, time_us, orphaned)
            self._on_mesh_stopped(records.MeshStopped(time_us, mesh.key))

    def _fail(self, member: Member, time_us: int, cause: Cause) -> None:
        detail = cause.detail[-_DETAIL_CHARACTERS_MAX:]
        what = (cause.kind, cause.summary, detail, member.endpoint)
        failure = Failure(next(self._failure_ids), time_us, member.id, *what)
        self.changes.changed["failures"][failure] = None
        self.totals.count("failures", (member.mesh.name, member.mesh.kind))
        self._unrecovered.setdefault(member.seat, []).append(failure)
        if len(self._unrecovered) > _ENDED_KEPT_MAX:
            del self._unrecovered[next(iter(self._unrecovered))]
        if (heir := member.mesh.ranks.get(member.rank, member)) is not member:
            self._follow_up(heir, self.run.seen_us)  # news of the replacement came first

    def _remember(self, member: Member) -> None:
        self._ended.append(member)
        if len(self._ended) > _ENDED_KEPT_MAX:
            oldest = self._ended.popleft()
            del self._members[oldest.name]
            if oldest.mesh.ended_us is not None:
                self._meshes.pop(oldest.mesh.key, None)

    def _on_mesh_stopped(self, stopped: records.MeshStopped) -> None:
        if (mesh := self._meshes.get(stopped.key)) and mesh.ended_us is None:
            mesh.ended_us = stopped.time_us
            self.changes.changed["meshes"][mesh] = None
            if owner := self.processes.get(mesh.owners_proc):
                owner.owned.pop(mesh, None)
            if not any(member.name in self._members for member in mesh.ranks.values()):
                del self._meshes[mesh.key]

    def _set_status(
        self, member: Member, time_us: int, status: str, reason: str | None = None
    ) -> None:
        member.status = status
        self.changes.changed["actors"][member] = None
        self._add("actor_status_events", None, time_us, member.id, status, reason)

    def _process(self, name: str) -> Process:
        if (process := self.processes.get(name)) is None:
            if member := self._members.get(name):  # it has ended, and this is late news of it
                return member.process
            process = self.processes[name] = Process(self._id(name), name)
        return process

    # Counts.

    def _on_activity(self, activity: records.Activity) -> None:
        if (member := self._members.get(activity.member)) is None:
            return
        changed, now_us = self.changes.changed, self.run.seen_us
        if not member.has_ended:
            member.queued, member.endpoint = activity.queued, activity.endpoint
            # By our clock, or a host whose own is behind would seem stuck.
            member.since_us = activity.since_us and activity.since_us + self._skew_us
            changed["actors"][member] = None
        for kind, name, counts in activity.timings:
            count, raised, total_ns = sum(counts[:RAISED]), counts[RAISED], counts[TOTAL_NS]
            if (timing := member.timings.get((kind, name))) is None:
                timing = member.timings[kind, name] = Timing(member.id, kind, name)
            timing.add(now_us, count, raised, total_ns)
            changed["timings"][timing] = None
            if kind == records.CALL:
                self.totals.time(member.mesh.name, name, counts)
                amounts = (count, raised, total_ns // 1000)
                self.changes.add_up("call_counts", now_us, (member.mesh.name, name), amounts)

    def _on_counted(self, counted: records.Counted) -> None:
        self._count_for_source(counted.metric, counted.labels, counted.amount)

    def _count_for_source(self, metric: str, labels: Sequence[str], amount: float) -> None:
        member = self._members.get(self._source.name)
        self.totals.count(metric, (member.mesh.name if member else "", *labels), amount)

    def _on_measured(self, measured: records.Measured) -> None:
        if not self.totals.measure(measured):
            self.skip("measurements", measured.times)

    def _on_usage(self, usage: records.Usage) -> None:
        source = self._source
        self._count_for_source("proc_cpu_seconds", (), usage.cpu_s - (source.cpu_s or 0))
        source.memory_bytes, source.cpu_s = usage
        self._add("proc_snapshots", self.run.seen_us, source.id, *usage)

    # Samples.

    def _may_add(self, table: str) -> bool:
        allowance = self._allowances[table]
        allowance.refill(self.run.seen_us)
        if not (is_allowed := allowance.take()):
            self.skip(table, 1)
        return is_allowed

    def _on_sent(self, sent: records.Sent) -> None:
        if self._may_add("sent_messages"):
            view = json.dumps({"offset": sent.offset, "sizes": sent.sizes, "strides": sent.strides})
            shape = _shape_json(tuple(sent.labels), tuple(sent.sizes))
            ends = (self._id(sent.sender), self._id(sent.mesh))
            self._add("sent_messages", sent.tag, sent.time_us, *ends, view, shape, sent.endpoint)

    def _on_queued(self, queued: records.Queued) -> None:
        if (member := self._members.get(queued.member)) and self._may_add("messages"):
            id = member.messages[queued.tag] = self._add_message(queued, queued.time_us)
            self._add("message_status_events", None, queued.time_us, id, "queued", None)

    def _add_message(self, record: records.Queued | records.Raised, time_us: int) -> int:
        id, ends = next(self._message_ids), (self._id(record.sender), self._id(record.member))
        self._add(
            "messages", id, time_us, *ends, record.endpoint, record.tag if record.tag > 0 else None
        )
        return id

    def _on_progressed(self, progressed: records.Progressed) -> None:
        time_us, tag, name, is_complete = progressed
        if (member := self._members.get(name)) and tag in member.messages:
            id = member.messages.pop(tag) if is_complete else member.messages[tag]
            status = "complete" if is_complete else "active"
            self._add("message_status_events", None, time_us, id, status, None)

    def _on_raised(self, raised: records.Raised) -> None:
        if (member := self._members.get(raised.member)) is None:
            return
        if (id := member.messages.pop(raised.tag, None)) is None:
            if not self._may_add(RAISED_CALLS):
                return
            id = self._add_message(raised, raised.started_us)
            self._add("message_status_events", None, raised.started_us, id, "active", None)
            self.skip("messages", -1)  # it was counted as left out
        self._add("message_status_events", None, raised.time_us, id, "failed", raised.error)

    def _on_span_ended(self, span: records.SpanEnded) -> None:
        if self._may_add("spans"):
            what = (span.name, span.fields_json, span.parent_id, span.trace_id)
            how = (self._id(span.member), span.time_us - span.started_us, span.error)
            self._add("spans", span.id, span.started_us, *what, *how)
            self._add("span_events", span.id, span.started_us, "enter")
            self._add("span_events", span.id, span.time_us, "exit")

    def _on_logged(self, logged: records.Logged) -> None:
        if self._may_add("events"):
            self._add("events", logged.time_us, *logged[2:], self._id(logged.member))

    def _on_printed(self, printed: records.Printed) -> None:
        mesh = self._proc_meshes.get(printed.mesh)
        if mesh and (member := mesh.ranks.get(printed.rank)) and self._may_add("events"):
            what = (printed.stream, None, printed.fields_json, None, None, None)
            self._add("events", printed.time_us, *what, member.id)

    def _add(self, table: str, *row: object) -> None:
        self.changes.added[table].append(row)

    def _id(self, name: str) -> int:
        return _id(self._salt, name)
