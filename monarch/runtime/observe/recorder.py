"""Under the `trace_file` setting, each proc records what its actors do, for the controller.

Without the setting nothing here exists, and the runtime's hooks find no observer.
"""

import hashlib
import itertools
import operator
import os
from collections import deque
from typing import Final

from monarch.runtime import ids
from monarch.runtime.errors import STOPPED, Cause
from monarch.runtime.messages import TraceBatch
from monarch.runtime.observe.trace import BATCH_EVENTS, EVENTS_KEPT_MAX, Record, save_records
from monarch.runtime.proc import Proc
from monarch.runtime.seam import Observer
from monarch.runtime.util import report

_BATCH_DELAY_S: Final = 0.05
_time_ns: Final = operator.itemgetter(0)  # of a record


def record_if_asked(proc: Proc) -> None:
    """Starts recording, if `trace_file` or `telemetry` is set and this proc is not yet."""
    if proc.settings.trace_file:
        proc.feature(Recorder)
    if proc.settings.telemetry or "telemetry" in proc.passed_on:
        from monarch.telemetry._telemetry import heed_setting

        proc.feature(heed_setting)


class Recorder(Observer):
    """Keeps one proc's events, and sends them to the controller in batches."""

    def __init__(self, proc: Proc) -> None:
        self._proc = proc
        self._mailbox = proc.mailbox
        self._epoch_ns = proc.backend.inspector.epoch_ns
        self._fresh: list[Record] = []
        proc.before_exit.append(self.flush)
        if proc.id == proc.controller:
            collector = proc.feature(Collector)
            collector.path = os.path.abspath(proc.settings.trace_file or "")
            proc.before_exit.append(collector.save)  # nothing is left that writing could hold up
        # Tags must differ between procs.
        self._tags = itertools.count(int.from_bytes(hashlib.sha256(proc.id.encode()).digest()[:7]))
        proc.backend.add_observer(self)

    def sent(self, sender: str, what: str, tag: int) -> int:
        tag = tag or next(self._tags)
        self._add("send", sender, what, tag)
        return tag

    def answered(self, sender: str, what: str, tag: int) -> None:
        self._add("reply", sender, what, tag)

    def delivered(self, actor: str, endpoint: str, tag: int, sender: str) -> None:
        self._add("deliver", actor, endpoint, tag)

    def call_started(self, actor: str, endpoint: str, tag: int) -> None:
        self._add("call", actor, endpoint, tag)
        self.flush()  # this call may be the one that crashes, or keeps the GIL

    def call_finished(self, actor: str, endpoint: str, tag: int, raised: bool) -> None:
        self._add("raise" if raised else "return", actor, endpoint, tag)

    def note(self, kind: str, who: str, what: str) -> None:
        self._add(kind, who, what)

    def actor_spawned(self, actor: str, proc: str) -> None:
        self._add("spawn", actor, proc)

    def actor_ended(self, actor: str, cause: Cause) -> None:
        self._add("end", actor, cause.kind)
        self.flush()

    def flush(self) -> None:
        with self._mailbox.lock:
            batch, self._fresh = tuple(self._fresh), []
            if batch and self._proc.id == self._proc.controller:
                self._proc.feature(Collector).add(self._proc.id, batch)
            elif batch:
                self._mailbox.send(self._proc.controller, TraceBatch(batch))

    def _add(self, kind: str, who: str, what: str, tag: int = 0) -> None:
        with self._mailbox.lock:
            self._fresh.append((self._epoch_ns(), kind, who, what, tag))
            if len(self._fresh) == 1:
                self._mailbox.call_later(_BATCH_DELAY_S, self.flush)
            elif len(self._fresh) >= BATCH_EVENTS:
                self.flush()


class Collector:
    """The controller's store of the latest events."""

    def __init__(self, proc: Proc) -> None:
        self.path = ""
        self._proc = proc
        self._records: deque[Record] = deque(maxlen=EVENTS_KEPT_MAX)
        self._spawns: deque[Record] = deque(maxlen=EVENTS_KEPT_MAX)  # which proc an old actor is on
        self._total = 0
        self._running: dict[str, None] = {}
        proc.mailbox.on_gone.append(self._on_gone)

    def add(self, sender: str, batch: tuple[Record, ...]) -> None:
        self._running[sender] = None
        for record in batch:
            _, kind, *_ = record
            if kind == "spawn":
                self._spawns.append(record)
            else:
                self._records.append(record)
                self._total += 1

    def save(self) -> None:
        records = sorted([*self._spawns, *self._records], key=_time_ns)
        start_ns = min(map(_time_ns, records), default=0)
        records = [(ns - start_ns, kind, who, what, tag) for ns, kind, who, what, tag in records]
        try:
            save_records(records, self._total - len(self._records), self.path)
        except OSError as error:
            report(f"monarch: could not write the trace to {self.path}: {error}")

    def _on_gone(self, id: str, cause: Cause) -> None:
        code = -cause.signal if cause.signal else cause.exit_code
        code = int(cause.kind != STOPPED) if code is None else code
        now_ns = self._proc.backend.inspector.epoch_ns()
        for proc in [id] if ids.is_proc(id) else list(self._running):
            if proc in self._running and ids.contains(id, proc) and proc != self._proc.id:
                self.add(proc, ((now_ns, "exit", proc, str(code), 0),))
                del self._running[proc]
