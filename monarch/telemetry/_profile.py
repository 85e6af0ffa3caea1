"""The history's calls and spans as a trace, which the timeline draws or writes for Perfetto."""

import os
import sqlite3
from collections.abc import Iterator
from typing import Final

from monarch.runtime.observe import Event, timeline
from monarch.telemetry._history import History
from monarch.telemetry._records import CREATED, FAILED, PROC_CLASS, RUNNING
from monarch.telemetry._views import latest_run

_ROWS_MAX: Final = 200_000  # of each table
_TIMEOUT_S: Final = 120.0
_KINDS: Final = {"queued": "deliver", "active": "call", "complete": "return", "failed": "raise"}
# Among events of one instant, what must come first for a call to make sense.
_ORDER: Final = {"spawn": 0, "send": 1, "deliver": 2, "call": 3, "fault": 4}


def save(history: History, path: str | os.PathLike[str], last_s: float | None) -> tuple[int, int]:
    """Of the latest run. Returns how many events it has, and how many rows sampling left out."""
    with history._reading(_TIMEOUT_S) as db:
        run = latest_run(db)
        start_us = run["timestamp_us"]
        if last_s is not None:
            start_us = max(start_us, run["seen_us"] - round(last_s * 1e6))
        events = sorted(_events(db, run["id"], start_us), key=lambda it: it[:2])
        skipped = db.execute(
            """SELECT total(skipped) FROM sampling
            WHERE timestamp_us >= ? - 2e6 AND name IN ('messages', 'spans')""",
            (start_us,),
        ).fetchone()[0]
    first_us = next((it[0] for it in events if it[2] != "spawn"), start_us)
    kept = [Event(max(0, time_us - first_us) / 1e6, *rest) for time_us, _, *rest in events]
    timeline.save(kept, 0, path)
    return len(kept), int(skipped)


def _events(
    db: sqlite3.Connection, run_id: int, start_us: int
) -> Iterator[tuple[int, int, str, str, str, str]]:
    def event(
        time_us: int, kind: str, id: int, what: str, call: object = ""
    ) -> tuple[int, int, str, str, str, str]:
        who = names.get(id, "unknown")
        return time_us, _ORDER.get(kind, len(_ORDER)), kind, who, what, str(call)

    def latest(sql: str, column: str) -> sqlite3.Cursor:
        limits = f"WHERE {column} >= ? ORDER BY {column} DESC LIMIT {_ROWS_MAX}"
        return db.execute(f"{sql} {limits}", (start_us,))

    names, procs, actors = {}, {}, {}
    for id, name, full_name, proc_id, class_name, owner in db.execute(
        """SELECT actors.id, display_name, actors.full_name, proc_id, class, owner_actor_id
        FROM actors JOIN meshes ON meshes.id = mesh_id WHERE run_id = ?""",
        (run_id,),
    ):
        if class_name == PROC_CLASS:
            names[id], procs[id] = "root" if owner is None else f"proc {name}", full_name
        else:
            names[id], actors[id] = name, proc_id
    for time_us, id, status, reason in db.execute(
        "SELECT timestamp_us, actor_id, new_status, reason FROM actor_status_events"
    ):
        if id in actors and status == CREATED:
            yield event(time_us, "spawn", id, procs.get(actors[id], ""))
        elif id in actors and status != RUNNING:
            yield event(time_us, "end", id, f"failed: {reason}" if status == FAILED else "stopped")
        elif id in procs and status == FAILED and time_us >= start_us:
            yield time_us, _ORDER["fault"], "fault", procs[id], reason, ""
    for time_us, id, endpoint, tag in latest(
        "SELECT timestamp_us, sender_actor_id, endpoint, id FROM sent_messages", "timestamp_us"
    ):
        yield event(time_us, "send", id, endpoint, tag)
    for time_us, status, id, endpoint, tag in latest(
        """SELECT it.timestamp_us, status, to_actor_id, endpoint, sent_message_id
        FROM message_status_events AS it JOIN messages ON messages.id = message_id""",
        "messages.timestamp_us",
    ):
        if status in _KINDS:
            yield event(time_us, _KINDS[status], id, endpoint, tag)
    for time_us, duration_us, id, name, span, error in latest(
        "SELECT timestamp_us, duration_us, actor_id, name, id, error FROM spans", "timestamp_us"
    ):
        yield event(time_us, "call", id, name, span)
        yield event(time_us + duration_us, "raise" if error else "return", id, name, span)
