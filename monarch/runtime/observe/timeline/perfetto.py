"""The Chrome trace event format, which Perfetto opens.

Each actor is a "thread". A thread's slices must nest, and interleaved async calls do not, so
calls that overlap go on further threads, right below the actor's first.
"""

import json
from collections.abc import Iterator
from typing import Any

from monarch.runtime.observe.timeline.model import Swimlane, Timeline

_Entry = dict[str, Any]
_Threads = dict[Swimlane, int]  # each swimlane's first


def render(timeline: Timeline) -> str:
    threads: _Threads = {}
    names: list[str] = []
    for swimlane in timeline.swimlanes:
        threads[swimlane] = len(names) + 1
        rows = 1 + max((call.row for call in swimlane.calls), default=0)
        names += [swimlane.name, *(f"{swimlane.name} ({row + 1})" for row in range(1, rows))]
    entries = [_metadata("process_name", 1, name="Monarch")]
    for thread, name in enumerate(names, 1):
        entries.append(_metadata("thread_name", thread, name=name))
        entries.append(_metadata("thread_sort_index", thread, sort_index=thread))
    timed = [*_slices(timeline, threads), *_flows(timeline, threads), *_instants(timeline, threads)]
    # Stable, so that a slice comes before the flows that bind to it.
    entries += sorted(timed, key=lambda entry: entry["ts"])
    document = {
        "traceEvents": entries,
        "displayTimeUnit": "ns",
        "otherData": {"dropped_events": timeline.dropped},
    }
    return json.dumps(document, separators=(",", ":"))


def _metadata(what: str, thread: int, **args: object) -> _Entry:
    return {"ph": "M", "name": what, "pid": 1, "tid": thread, "args": args}


def _entry(phase: str, category: str, name: str, thread: int, time_ns: int, **more: Any) -> _Entry:
    where = {"pid": 1, "tid": thread, "ts": time_ns / 1000}
    return {"ph": phase, "cat": category, "name": name, **where, **more}


def _slices(timeline: Timeline, threads: _Threads) -> Iterator[_Entry]:
    for swimlane, thread in threads.items():
        for call in swimlane.calls:
            args: dict[str, object] = {"outcome": call.outcome}
            if request := call.request:
                args["caller"] = request.source.name
                args["queued_us"] = (call.start_ns - request.arrived_ns) / 1000
            duration_us = (call.end_ns - call.start_ns) / 1000
            row = thread + call.row
            yield _entry("X", "call", call.endpoint, row, call.start_ns, dur=duration_us, args=args)
        # Slices of no length, since a flow cannot bind to an instant.
        for wait in swimlane.waits:
            yield _entry("X", "send", f"send {wait.what}", thread, wait.start_ns, dur=0)
            if wait.end_ns is not None:
                yield _entry("X", "reply", f"reply {wait.what}", thread, wait.end_ns, dur=0)
    for message in timeline.messages:
        if message.call is None:
            name, thread = f"{message.what} (never started)", threads[message.target]
            yield _entry("X", "deliver", name, thread, message.arrived_ns, dur=0)


def _flows(timeline: Timeline, threads: _Threads) -> Iterator[_Entry]:
    for number, message in enumerate(timeline.messages, 1):
        source, sent_ns = threads[message.source], message.sent_ns
        target, arrived_ns = threads[message.target], message.arrived_ns
        if (call := message.call) and message.is_reply:
            # Just inside the call: its very end may be the next one's start.
            source, sent_ns = source + call.row, max(call.start_ns, call.end_ns - 1)
        elif call:
            target, arrived_ns = target + call.row, call.start_ns
        yield _entry("s", "message", message.what, source, sent_ns, id=number)
        yield _entry("f", "message", message.what, target, arrived_ns, id=number, bp="e")


def _instants(timeline: Timeline, threads: _Threads) -> Iterator[_Entry]:
    for swimlane, thread in threads.items():
        for life in swimlane.lives:
            if life.proc:
                args = {"proc": life.proc}
                yield _entry("i", "life", "spawned", thread, life.start_ns, s="t", args=args)
            if life.end_ns is not None:
                yield _entry("i", "life", life.ending, thread, life.end_ns, s="t")
    for mark in timeline.marks:
        scope = "g" if mark.kind == "failure" else "t"
        for hit in mark.hits:
            more = {"s": scope, "args": {"proc": hit.proc}}
            for swimlane in hit.swimlanes:
                yield _entry("i", mark.kind, mark.text, threads[swimlane], mark.time_ns, **more)
