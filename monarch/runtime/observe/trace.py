"""What happened in a run."""

import hashlib
import os
from collections import deque
from collections.abc import Iterable
from typing import Final

from monarch.runtime.observe.event import Event
from monarch.runtime.util import Recent, new_packer, unpack

NS_PER_S: Final = 10**9
EVENTS_KEPT_MAX: Final = 100_000
BATCH_EVENTS: Final = 500

Record = tuple[int, str, str, str, int]  # an Event, with its time in nanoseconds


class Trace:
    """The record of a simulated run, as `sim.trace` gives it: its latest events, and a digest."""

    def __init__(self) -> None:
        self._fresh: list[Record] = []  # the observer appends here, and calls `_seal` in time
        # Packed, since the garbage collector would keep going over so many tuples.
        self._batches: deque[bytes] = deque(maxlen=EVENTS_KEPT_MAX // BATCH_EVENTS)
        self._sealed = 0
        self._hash = hashlib.sha256()
        self._pack = new_packer()
        self._spawns: Recent[str, Record] = Recent()  # which proc an old actor is on

    @property
    def events(self) -> list[Event]:
        """The events in order of time. Only the last 100,000 are kept."""
        records = [record for batch in self._batches for record in unpack(batch)] + self._fresh
        return _as_events(records[-EVENTS_KEPT_MAX:] if self._batches.maxlen else records)

    @property
    def dropped(self) -> int:
        """How many events came before those in `events`."""
        total = self._sealed + len(self._fresh)
        return max(0, total - EVENTS_KEPT_MAX) if self._batches.maxlen else 0

    def digest(self) -> str:
        """Returns a hash that two runs share if the same things happened at the same times."""
        whole = self._hash.copy()
        whole.update(self._pack(self._fresh))
        return whole.hexdigest()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the trace to a file.

        Args:
            path: A name that ends in `.html`, for a timeline that any browser opens, or in `.json`,
                for Perfetto.

        Raises:
            ValueError: The name has another ending.
        """
        events = self.events
        unplaced = {e.who for e in events} - {e.who for e in events if e.kind == "spawn"}
        spawns = [record for actor, record in self._spawns.items() if actor in unplaced]
        _save(_as_events(spawns) + events, self.dropped, path)

    def _keep_all(self) -> None:
        self._batches = deque(self._batches)

    def _seal(self) -> None:
        batch = self._pack(self._fresh)
        self._hash.update(batch)
        self._batches.append(batch)
        self._sealed += len(self._fresh)
        self._fresh.clear()


def save_records(records: Iterable[Record], dropped: int, path: str) -> None:
    _save(_as_events(records), dropped, path)


def _save(events: list[Event], dropped: int, path: str | os.PathLike[str]) -> None:
    from monarch.runtime.observe import timeline

    timeline.save(events, dropped, path)


def _as_events(records: Iterable[Record]) -> list[Event]:
    return [
        Event(time_ns / NS_PER_S, kind, who, what, str(tag or ""))
        for time_ns, kind, who, what, tag in records
    ]
