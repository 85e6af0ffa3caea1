"""The controller's part in telemetry: it takes the probes' batches, and writes the history.

The I/O thread only queues a batch. A thread of the collector's own does the rest, and answers each
batch when it is done with it, which is what holds the probes back. Whatever goes wrong there is
reported once, and the job goes on. A simulation has no such thread: whoever brings a batch does it.
"""

import contextlib
import os
import shlex
import sqlite3
import sys
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, Final

from monarch.runtime.errors import format_traceback
from monarch.runtime.observe import TELEMETRY, ProcQuestions
from monarch.runtime.proc import Proc
from monarch.runtime.seam import OsDoorbell
from monarch.runtime.util import OwnLock, report
from monarch.telemetry._config import TelemetryConfig
from monarch.telemetry._ledger import Ledger
from monarch.telemetry._members import Run
from monarch.telemetry._probe import Probe, collectors
from monarch.telemetry._records import FLUSH, Batch
from monarch.telemetry._schema import BULK
from monarch.telemetry._store import Store

WRITE_EVERY_S: Final = 0.5
_WRITE_EVERY_BATCHES: Final = 20_000  # in a simulation
_EXPIRIES_A_RETENTION: Final = 60
_PROCS_WAIT_S: Final = 2.0
_WRITER_WAIT_S: Final = 5.0
_COMMAND_CHARACTERS_MAX: Final = 200


class Collector:
    def __init__(
        self, proc: Proc, store: Store, config: TelemetryConfig, allocation: str | None
    ) -> None:
        self.config = config
        self._proc = proc
        self._store = store
        self._at_once = proc.backend.inspector.must_not_disturb
        self._inbox: deque[Callable[[], object]] = deque()
        self._lock = OwnLock()  # for the ledger
        self._bell = OsDoorbell()
        self._is_closed = self._is_draining = False
        self._batches = self._expired_us = 0
        self._newcomers: dict[str, None] = {}  # procs whose first batch is still in the inbox
        self._reported: set[str] = set()
        command = " ".join(shlex.join(sys.orig_argv[1:] or sys.orig_argv).split())
        now_us = self._now_us()
        self.run = Run(
            store.next_id("runs"),
            now_us,
            now_us,
            None,
            proc.job,
            allocation,
            os.getpid(),
            command[:_COMMAND_CHARACTERS_MAX],
            self._at_once,
        )
        self.ledger = Ledger(self.run, store.next_id)
        self._write()
        collectors[proc.job] = self
        proc.feature(ProcQuestions).topics[TELEMETRY] = self.accept
        if not self._at_once:
            proc.backend.start_thread("telemetry", self._serve)

    def accept(self, answer: Callable[[float], None] | None, batch: Any) -> None:
        if self._is_closed:
            return
        batch = Batch(*batch)
        self._newcomers[batch.proc] = None
        self._inbox.append(partial(self._add, batch, answer))
        if not self._at_once:
            self._bell.ring()
            return
        self._batches += 1
        if self._batches % _WRITE_EVERY_BATCHES == 0:
            self._inbox.append(self._write)
        self._drain()

    def catch_up(self) -> None:
        """Waits, though not for long, until the history has all that has happened."""
        if self._is_closed:
            return
        proc, done = self._proc, OsDoorbell()
        proc.feature(Probe).flush()
        if self._at_once:
            self._inbox.append(self._write)
            self._drain()
            return

        def write(_: object) -> None:
            self._inbox.extend((self._write, done.ring))
            self._bell.ring()

        with proc.mailbox.lock:
            procs = [*self._newcomers]
            # One that has never spoken may have no probe, and would not know the question.
            procs += [id for id, it in self.ledger.processes.copy().items() if it.heard_us]
            others = {id: () for id in procs if id != proc.id}
            proc.feature(ProcQuestions).ask(FLUSH, others, write, _PROCS_WAIT_S)
        if not done.wait(_PROCS_WAIT_S + _WRITER_WAIT_S, "telemetry to catch up"):
            self._report("slow", "is behind, so queries may lack the latest rows")

    def metrics(self) -> str:
        with self._lock:
            return self.ledger.totals.text(self.ledger.gauges())

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed, done = True, OsDoorbell()
        self._inbox.append(partial(self.ledger.end_run, self._proc.id, self._now_us()))
        self._inbox.extend((self._write, self._store.close, done.ring, self._leave))
        if self._at_once:
            self._drain()
            return
        self._bell.ring()
        if not done.wait(_WRITER_WAIT_S, "telemetry to be written"):
            self._report("late", "did not finish writing, so its last rows may be missing")

    def _leave(self) -> None:
        collectors.pop(self._proc.job, None)

    def _serve(self) -> None:
        due_s = 0.0
        while self._proc.job in collectors:
            self._bell.wait(WRITE_EVERY_S, None)
            if time.monotonic() >= due_s and not self._is_closed:
                self._inbox.append(self._write)
                due_s = time.monotonic() + WRITE_EVERY_S
            self._drain()

    def _drain(self) -> None:
        if self._is_draining:  # a finalizer has logged something in the midst of it
            return
        self._is_draining = True
        try:
            for _ in range(len(self._inbox)):
                try:
                    self._inbox.popleft()()
                except Exception as error:
                    self._report("bug", f"lost some records:\n{format_traceback(error)}")
        finally:
            self._is_draining = False

    def _add(self, batch: Batch, answer: Callable[[float], None] | None) -> None:
        try:
            with self._lock:
                self.ledger.add(batch, self._now_us())
        finally:
            self._newcomers.pop(batch.proc, None)
            if answer is not None and not self._is_closed:
                # On the I/O thread, so that this one never waits for a mailbox's lock.
                interval_s = self.config.snapshot_interval_secs
                self._proc.backend.call_later(0, partial(answer, interval_s))

    def _write(self) -> None:
        if self._store.is_closed:
            return
        run, config, changes = self.run, self.config, self.ledger.changes
        run.seen_us = now_us = run.ended_us or self._now_us()
        run.retention_s = config.retention_secs
        run.snapshot_interval_s = config.snapshot_interval_secs
        changes.changed["runs"][run] = None
        retention_us = round(config.retention_secs * 1e6)
        try:
            self._store.write(changes)
            if retention_us and now_us - self._expired_us > retention_us / _EXPIRIES_A_RETENTION:
                self._expired_us = now_us
                self._store.expire(now_us - retention_us)
            if self._store.shrink(config.max_bytes, now_us):
                self._report("full", "has reached max_bytes, and drops its oldest rows from now on")
        except sqlite3.Error as error:
            self._report("write", f"cannot write {self._store.path} ({error}). It will try again")
            with self._lock:  # failures and counts wait for that, but samples would pile up
                for table in BULK:
                    with contextlib.suppress(KeyError):
                        self.ledger.skip(table, len(changes.added.pop(table)))

    def _report(self, topic: str, text: str) -> None:
        if topic not in self._reported:
            self._reported.add(topic)
            report(f"monarch: telemetry {text}".rstrip())

    def _now_us(self) -> int:
        return self._proc.backend.inspector.epoch_ns() // 1000
