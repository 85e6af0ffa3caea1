"""A step, as a Chrome trace or as a table."""

from typing import Any, NamedTuple

from monarch.tensor_engine._rank.ledger import Block, MemoryEvent


class Op(NamedTuple):
    step: int
    rank: int
    stream: str
    name: str
    start_s: float  # since its step began
    seconds: float  # for a collective, the wait for its peers too
    meta: tuple[str, ...]


class Memory(NamedTuple):
    peak_bytes: int
    live: list[Block]
    events: list[MemoryEvent]


def controller_events(step: int, seconds: float) -> list[dict[str, Any]]:
    span = {"name": f"step {step}", "ph": "X", "pid": 0, "tid": 0, "ts": 0, "dur": seconds * 1e6}
    return [_name("process", 0, 0, "controller"), span]


def device_events(
    ops: list[Op], memories: list[Memory], start_s: float, fold_like_ranks: bool
) -> list[dict[str, Any]]:
    by_rank: list[list[Op]] = [[] for _ in memories]
    for op in ops:
        by_rank[op.rank].append(op)
    groups: dict[object, list[int]] = {}
    for rank, its in enumerate(by_rank):
        work = tuple(sorted((op.stream, op.name) for op in its))
        groups.setdefault(work if fold_like_ranks else rank, []).append(rank)
    events = []
    for rank, *others in groups.values():
        pid = rank + 1
        title = f"device {rank}" + f" and {len(others)} like it" * bool(others)
        events.append(_name("process", pid, 0, title))
        threads = {
            name: n for n, name in enumerate(dict.fromkeys(op.stream for op in by_rank[rank]))
        }
        events += [_name("thread", pid, tid, f"stream {name}") for name, tid in threads.items()]
        for op in by_rank[rank]:
            times = {"ts": op.start_s * 1e6, "dur": op.seconds * 1e6}
            place = {"pid": pid, "tid": threads[op.stream]}
            events.append({"name": op.name, "ph": "X", **place, **times, "args": {"meta": op.meta}})
        for event in memories[rank].events:
            at = {"pid": pid, "ts": max(0.0, event.time_s - start_s) * 1e6}
            events.append(
                {"name": "GPU bytes", "ph": "C", **at, "args": {"held": event.held_bytes}}
            )
    return events


def _name(kind: str, pid: int, tid: int, name: str) -> dict[str, Any]:
    return {"name": f"{kind}_name", "ph": "M", "pid": pid, "tid": tid, "args": {"name": name}}


def table(seconds: float, ops: list[Op], peaks_mb: list[float]) -> str:
    busy: list[dict[str, float]] = [{} for _ in peaks_mb]
    for op in ops:
        busy[op.rank][op.stream] = busy[op.rank].get(op.stream, 0.0) + op.seconds
    lines = [
        f"Estimated step time: {seconds * 1e3:,.3f} ms",
        "rank    peak MB  time in each stream",
    ]
    for rank, (peak, streams) in enumerate(zip(peaks_mb, busy, strict=True)):
        times = ", ".join(f"{name} {time_s * 1e3:,.3f} ms" for name, time_s in streams.items())
        lines.append(f"{rank:4} {peak:10,.1f}  {times}")
    return "\n".join(lines)
