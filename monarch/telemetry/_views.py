"""What the dashboard shows, worked out from the history alone. Times are microseconds."""

import json
import math
import sqlite3
import time
from collections import defaultdict
from typing import Any, Final

from monarch.runtime.observe import rank_list
from monarch.telemetry import _stragglers
from monarch.telemetry._history import QueryError
from monarch.telemetry._records import (
    CALL,
    CREATED,
    FAILED,
    PROC_CLASS,
    RUNNING,
    STOPPED,
    report_delay_s,
)
from monarch.telemetry._schema import BUCKET_US, OLD_BUCKET_US

_MESHES_MAX: Final = 24
_STRAGGLERS_MAX: Final = 20
_INCIDENTS_MAX: Final = 50
_FAILURES_READ_MAX: Final = 100_000
_LISTED_MAX: Final = 40  # of one actor's calls, and of its log records
_VALUES_MAX: Final = 50_000  # in all the series of one mesh
_BARS_MAX: Final = 120
_SAME_INCIDENT_US: Final = 2_000_000
_SCRIPT_SILENT_US: Final = 10_000_000
_PROC_SLACK_US: Final = 5_000_000
# One letter a rank, which dashboard.html knows. A running rank is idle, busy or unresponsive.
_LETTERS: Final = {CREATED: "c", RUNNING: "i", STOPPED: "s", FAILED: "f"}

Db = sqlite3.Connection


def _rows(db: Db, sql: str, *parameters: object) -> list[dict[str, Any]]:
    cursor = db.execute(sql, parameters)
    names = [column[0] for column in cursor.description]
    return [dict(zip(names, row, strict=True)) for row in cursor]


def latest_run(db: Db) -> dict[str, Any]:
    if not (runs := _rows(db, "SELECT * FROM runs ORDER BY id DESC LIMIT 1")):
        raise QueryError("the history is empty")
    run = runs[0]
    is_silent = not run["is_simulated"] and time.time() * 1e6 - run["seen_us"] > _SCRIPT_SILENT_US
    run["state"] = "ended" if run["ended_us"] else "silent" if is_silent else "running"
    return run


def overview(db: Db) -> dict[str, Any]:
    run = latest_run(db)
    shown, hidden = _meshes_to_show(db, run)
    meshes = [_mesh(db, run, mesh) for mesh in shown]
    stragglers = [it for mesh in meshes for it in mesh.pop("stragglers")]
    stragglers.sort(key=lambda it: (it["why"] == "slow", it["usual_us"] - it["its_us"]))
    incidents = _incidents(db)
    for incident in incidents[:_INCIDENTS_MAX]:
        incident |= _rows(db, "SELECT detail FROM failures WHERE id = ?", incident["id"])[0]
    calls, raised = db.execute("SELECT total(count), total(raised) FROM call_counts").fetchone()
    skipped = "SELECT name, sum(skipped) FROM sampling GROUP BY name HAVING sum(skipped) > 0"
    return {
        "run": run,
        "meshes": meshes,
        "hidden_meshes": hidden,
        "stragglers": stragglers[:_STRAGGLERS_MAX],
        "straggler_count": len(stragglers),
        "incidents": incidents[:_INCIDENTS_MAX],
        "incident_count": len(incidents),
        "unresolved": sum(it["state"] in ("down", "recovering") for it in incidents),
        "recovery_us": sum(it["recovery_us"] or 0 for it in incidents),
        "calls": calls,
        "raised": raised,
        "skipped": dict(db.execute(skipped)),
        "chart": _chart(db, run) | {"marks": [it["time_us"] for it in incidents[:1000]]},
    }


def _meshes_to_show(db: Db, run: dict[str, Any]) -> tuple[list[dict[str, Any]], int]:
    """Those that run, and the last of each name that does not. Actors come before procs."""
    meshes = _rows(
        db,
        """SELECT * FROM meshes WHERE run_id = ? AND owner_actor_id IS NOT NULL
        ORDER BY ended_us IS NOT NULL, timestamp_us DESC""",
        run["id"],
    )
    names, shown = set(), []
    for mesh in meshes:
        name = (mesh["given_name"], mesh["class"] == PROC_CLASS)
        if mesh["ended_us"] is None or name not in names:
            shown.append(mesh)
        names.add(name)
    shown = shown[:_MESHES_MAX]
    shown.sort(key=lambda it: (it["class"] == PROC_CLASS, it["timestamp_us"]))
    if run["state"] != "ended":
        shown.sort(key=lambda it: it["ended_us"] is not None)
    return shown, len(meshes) - len(shown)


def _mesh(db: Db, run: dict[str, Any], mesh: dict[str, Any]) -> dict[str, Any]:
    shape, now_us = json.loads(mesh["shape_json"]), run["seen_us"]
    size, is_procs = math.prod(shape["sizes"]), mesh["class"] == PROC_CLASS
    interval_us = 0 if run["is_simulated"] else run["snapshot_interval_secs"] * 1e6
    heard_since_us = interval_us and now_us - 2 * interval_us - _PROC_SLACK_US
    # A call may have ended this long ago, unknown to us.
    lag_us = 0 if run["is_simulated"] else round(report_delay_s(size) * 1e6)
    letters, memory, queued = ["c" if mesh["ended_us"] is None else "s"] * size, {}, 0
    running: dict[int, tuple[str, int] | None] = {}
    for rank, status, its_queued, endpoint, since_us, heard_us, memory_bytes in db.execute(
        """SELECT rank, status, queued, endpoint, endpoint_since_us, procs.timestamp_us,
        memory_bytes FROM actors LEFT JOIN procs ON procs.id = proc_id
        WHERE mesh_id = ? AND NOT is_replaced""",
        (mesh["id"],),
    ):
        letters[rank] = _LETTERS.get(status, "u")
        queued += its_queued
        if memory_bytes:
            memory[rank] = memory_bytes
        if status == RUNNING:
            running[rank] = (endpoint, now_us - since_us - lag_us) if endpoint else None
            is_silent = heard_us is not None and heard_us < heard_since_us
            letters[rank] = "u" if is_silent else "b" if endpoint else "i"
    series, stragglers = _timings(db, mesh["id"], size, running)
    if is_procs and memory:
        series.insert(0, _series("memory", "memory", memory, size))
    of_mesh = {"mesh": mesh["id"], "mesh_name": mesh["given_name"]}
    return {
        "id": mesh["id"],
        "name": mesh["given_name"],
        "class": mesh["class"].rpartition(".")[2],
        "is_procs": is_procs,
        "has_ended": mesh["ended_us"] is not None,
        **shape,
        "states": "".join(letters),
        "queued": queued,
        "series": series,
        "straggling": sorted({it.rank for it in stragglers}),
        "stragglers": [it._asdict() | of_mesh for it in stragglers],
    }


def _timings(
    db: Db, mesh_id: int, size: int, running: dict[int, tuple[str, int] | None]
) -> tuple[list[dict[str, Any]], list[_stragglers.Straggler]]:
    recent: defaultdict[tuple[str, str], dict[int, int]] = defaultdict(dict)
    settled: defaultdict[tuple[str, str], dict[int, int]] = defaultdict(dict)
    weights: defaultdict[tuple[str, str], float] = defaultdict(float)
    for rank, kind, name, count, total_us, recent_us in db.execute(
        """SELECT rank, kind, name, count, total_us, recent_us FROM actors
        JOIN timings ON actor_id = id WHERE mesh_id = ? AND NOT is_replaced""",
        (mesh_id,),
    ):
        recent[kind, name][rank] = recent_us
        weights[kind, name] += total_us
        if count >= _stragglers.CALLS_MIN:
            settled[kind, name][rank] = recent_us
    usual = {name: _stragglers.usual(its) for (kind, name), its in recent.items() if kind == CALL}
    slow = [it for key, its in settled.items() for it in _stragglers.slow(*key, its)]
    slow.sort(key=lambda it: it.usual_us - it.its_us)
    worst: dict[int, _stragglers.Straggler] = {}
    for straggler in (*_stragglers.stuck(running, usual), *slow):
        worst.setdefault(straggler.rank, straggler)
    telling = {(it.kind, it.name) for it in worst.values()}
    keys = sorted(recent, key=lambda key: (key not in telling, -weights[key]))
    kept = keys[: max(1, _VALUES_MAX // size)]
    return [_series(*key, recent[key], size) for key in kept], list(worst.values())


def _series(kind: str, name: str, values: dict[int, int], size: int) -> dict[str, Any]:
    by_rank = [*map(values.get, range(size))]
    return {"kind": kind, "name": name, "usual": _stragglers.usual(values), "values": by_rank}


def _incidents(db: Db) -> list[dict[str, Any]]:
    """Failures that came together with one cause are one incident. The latest is first."""
    failures = _rows(
        db,
        """SELECT failures.id, failures.timestamp_us, summary, last_seen_in, replaced_us,
        recovered_us, rank, mesh_id, proc_id, given_name, class = ? AS is_proc,
        meshes.ended_us, host FROM failures JOIN actors ON actors.id = actor_id
        JOIN meshes ON meshes.id = mesh_id LEFT JOIN procs ON procs.id = proc_id
        ORDER BY failures.id DESC LIMIT ?""",
        PROC_CLASS,
        _FAILURES_READ_MAX,
    )
    groups: list[list[dict[str, Any]]] = []
    latest: dict[str, list[dict[str, Any]]] = {}  # by summary
    for failure in sorted(failures, key=lambda it: it["timestamp_us"]):
        group = latest.get(failure["summary"])
        if group is None or not _is_same_incident(group[0], failure):
            group = latest[failure["summary"]] = []
            groups.append(group)
        group.append(failure)
    return [*map(_incident, reversed(groups))]


def _is_same_incident(first: dict[str, Any], failure: dict[str, Any]) -> bool:
    until_us = min(first["timestamp_us"] + _SAME_INCIDENT_US, first["replaced_us"] or math.inf)
    return bool(failure["timestamp_us"] <= until_us)


def _incident(failures: list[dict[str, Any]]) -> dict[str, Any]:
    named = [it for it in failures if not it["is_proc"]] or failures
    ranks: defaultdict[str, set[int]] = defaultdict(set)
    for failure in named:
        ranks[failure["given_name"]].add(failure["rank"])
    time_us, first = failures[0]["timestamp_us"], named[0]
    recoveries = [it["recovered_us"] for it in failures if it["recovered_us"]]
    # An actor that nobody wants back is no worry, if others on its proc were replaced.
    revived = {it["proc_id"] for it in failures if it["replaced_us"]}
    waiting = [it for it in failures if not it["recovered_us"] and it["ended_us"] is None]
    if any(it["proc_id"] not in revived for it in waiting):
        state = "down"
    elif any(it["replaced_us"] for it in waiting):
        state = "recovering"
    else:
        state = "recovered" if recoveries else "not replaced"
    return {
        "id": first["id"],
        "time_us": time_us,
        "who": ", ".join(f"{name}[{rank_list(sorted(its))}]" for name, its in ranks.items()),
        "mesh": first["mesh_id"],
        "rank": first["rank"],
        "hosts": sorted({it["host"] for it in failures if it["host"]})[:3],
        "summary": first["summary"],
        "last_seen_in": first["last_seen_in"],
        "state": state,
        "recovery_us": max(recoveries) - time_us if state == "recovered" else None,
    }


def _chart(db: Db, run: dict[str, Any]) -> dict[str, Any]:
    """Calls over the whole history, in bars of a width that the stored buckets divide."""
    start_us = db.execute("SELECT min(timestamp_us) FROM runs").fetchone()[0]
    length_us = run["seen_us"] - start_us
    is_folded = 0 < run["retention_secs"] * 1e6 < length_us
    unit_us = OLD_BUCKET_US if is_folded else BUCKET_US
    width_us = max(1, math.ceil(length_us / _BARS_MAX / unit_us)) * unit_us
    start_us -= start_us % unit_us
    bars = db.execute(
        """SELECT (timestamp_us - ?) / ? AS bar, sum(count), sum(raised) FROM call_counts
        GROUP BY bar""",
        (start_us, width_us),
    )
    return {"start_us": start_us, "width_us": width_us, "bars": bars.fetchall()}


def _latest_in(db: Db, mesh_id: int, rank: int) -> dict[str, Any]:
    found = _rows(
        db,
        """SELECT actors.*, host, pid, memory_bytes, cpu_secs FROM actors
        LEFT JOIN procs ON procs.id = proc_id WHERE mesh_id = ? AND rank = ?
        ORDER BY is_replaced""",
        mesh_id,
        rank,
    )
    if not found:
        raise QueryError(f"the history has no rank {rank} in that mesh")
    return found[0] | {"ids": [it["id"] for it in found], "procs": [it["proc_id"] for it in found]}


def names_of(db: Db, mesh_id: int, rank: int) -> tuple[str, str]:
    """The full names of that member and of its proc."""
    member = _latest_in(db, mesh_id, rank)
    proc = db.execute("SELECT full_name FROM actors WHERE id = ?", (member["proc_id"],)).fetchone()
    if proc is None:
        raise QueryError("its proc was started before telemetry was")
    return member["full_name"], proc[0]


def actor(db: Db, mesh_id: int, rank: int) -> dict[str, Any]:
    """The rank as it is now, with the calls, logs and changes of all who have had it."""
    member = _latest_in(db, mesh_id, rank)
    ids, procs = member.pop("ids"), member.pop("procs")
    recent = (json.dumps(ids), _LISTED_MAX)
    its = "IN (SELECT value FROM json_each(?))"

    def when(condition: str, column: str = "timestamp_us") -> str:
        where = f"message_id = messages.id AND status {condition}"
        return f"(SELECT {column} FROM message_status_events WHERE {where})"

    ended = "IN ('complete', 'failed', 'lost')"
    calls = f"""SELECT messages.timestamp_us, messages.endpoint, display_name AS sender,
        {when("= 'active'")} AS started_us, {when(ended)} AS ended_us,
        {when(ended, "status")} AS status, {when(ended, "reason")} AS reason
        FROM messages LEFT JOIN actors ON actors.id = from_actor_id WHERE messages.id IN
        (SELECT id FROM messages WHERE to_actor_id {its} ORDER BY id DESC LIMIT ?)
        ORDER BY messages.id DESC"""
    logs = f"""SELECT timestamp_us, coalesce(level, name) AS level, fields_json FROM events
        WHERE actor_id {its}        ORDER BY rowid DESC LIMIT ?"""
    changes = f"""SELECT timestamp_us, new_status, reason FROM actor_status_events
        WHERE actor_id {its} ORDER BY timestamp_us DESC, id DESC LIMIT ?"""
    timings = "SELECT * FROM timings WHERE actor_id = ? ORDER BY total_us DESC LIMIT ?"
    return member | {
        "timings": _rows(db, timings, member["id"], _LISTED_MAX),
        "calls": _rows(db, calls, *recent),
        "logs": _rows(db, logs, json.dumps(ids + procs), _LISTED_MAX),
        "changes": _rows(db, changes, *recent),
    }
