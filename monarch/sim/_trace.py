"""What happened in a run."""

import hashlib
import os
import sys
from collections import deque
from typing import Final, NamedTuple

from monarch.runtime.link import new_packer
from monarch.runtime.recent import Recent
from monarch.sim._scheduler import NS_PER_S

EVENTS_KEPT_MAX: Final = 100_000
_BATCH_EVENTS: Final = 1024

Record = tuple[int, str, str, str, int]  # an Event, with its time in nanoseconds


class Event(NamedTuple):
    time: float
    kind: str  # docs/simulator.md lists them
    who: str
    what: str
    call: str  # ties the events of one call together; empty for the others


class Trace:
    """Keeps the latest events, and a digest of them all."""

    def __init__(self) -> None:
        self._kept: deque[Record] = deque(maxlen=EVENTS_KEPT_MAX)
        self._batch: list[Record] = []
        self._hash = hashlib.sha256()
        self._spawns: Recent[str, Record] = Recent()  # which proc an old actor is on
        self._hashed = 0
        self._pack = new_packer()

    @property
    def events(self) -> list[Event]:
        return _as_events([*self._kept, *self._batch][-(self._kept.maxlen or 0) :])

    @property
    def dropped(self) -> int:
        """How many events came before those in `events`."""
        return max(0, self._hashed + len(self._batch) - (self._kept.maxlen or sys.maxsize))

    def digest(self) -> str:
        """Equal for two runs if the same things happened at the same virtual times."""
        whole = self._hash.copy()
        whole.update(self._pack(self._batch))
        return whole.hexdigest()

    def save(self, path: str | os.PathLike[str]) -> None:
        """`.json` is for Perfetto, and `.html` is a timeline that needs nothing else."""
        from monarch.sim import _timeline

        events = self.events
        unplaced = {e.who for e in events} - {e.who for e in events if e.kind == "spawn"}
        spawns = [record for actor, record in self._spawns.items() if actor in unplaced]
        _timeline.save(_as_events(spawns) + events, self.dropped, path)

    def _keep_all(self) -> None:
        self._kept = deque(self._kept)

    def _remember_spawn(self, record: Record) -> None:
        self._spawns.remember(record[2], record)

    def _add(self, record: Record) -> None:
        batch = self._batch
        batch.append(record)
        if len(batch) == _BATCH_EVENTS:
            self._hash.update(self._pack(batch))
            self._hashed += len(batch)
            self._kept.extend(batch)
            batch.clear()


def _as_events(records: list[Record]) -> list[Event]:
    return [
        Event(time_ns / NS_PER_S, kind, who, what, str(tag or ""))
        for time_ns, kind, who, what, tag in records
    ]
