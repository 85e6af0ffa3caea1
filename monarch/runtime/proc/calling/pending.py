"""Finds the open calls that an end may concern, without looking at all the others.

Sending a call must stay quick, and most calls are answered before anything ends. So a call is filed
here only once something has ended while it was open, and is dropped only when it is next looked at.
"""

from itertools import takewhile
from typing import Any

from monarch.runtime import ids

_STALE_ENTRIES_FREE = 64


class PendingIndex:
    def __init__(self, pending: dict[int, Any]) -> None:
        """`pending` has the open calls by their ports, the oldest first."""
        self._pending = pending
        self._clear()

    def ports_concerning(self, id: str, key: str | None) -> list[int]:
        """For the end of that proc, launch or host; or only of the actor `key` on that proc."""
        self._catch_up()
        procs = self._direct.get(ids.host_of(id), {})
        ports: set[int] = set()
        for proc in [id] if ids.is_proc(id) else [it for it in procs if ids.contains(id, it)]:
            by_key = procs.get(proc, {})
            for its_key in list(by_key) if key is None else [key]:
                ports.update(by_key.pop(its_key, ()))
        for its_key in list(self._relayed) if key is None else self._relayed.keys() & [key]:
            if still_open := [port for port in self._relayed.pop(its_key) if port in self._pending]:
                self._relayed[its_key] = still_open
                ports.update(still_open)
        return sorted(ports)

    def _clear(self) -> None:
        self._direct: dict[str, dict[str, dict[str, list[int]]]] = {}  # by host, proc and key
        self._relayed: dict[str, list[int]] = {}  # by key
        self._newest = self._filed = 0

    def _catch_up(self) -> None:
        if self._filed > 2 * len(self._pending) + _STALE_ENTRIES_FREE:
            self._clear()
        newest = self._newest
        for port in takewhile(lambda port: port > newest, reversed(self._pending)):
            target = self._pending[port].target
            itinerary = target.itinerary or target.make_itinerary()
            for _, proc, key, _ in itinerary.direct:
                by_key = self._direct.setdefault(ids.host_of(proc), {}).setdefault(proc, {})
                by_key.setdefault(key, []).append(port)
            if itinerary.relays:
                self._relayed.setdefault(target.roster.key, []).append(port)
            self._newest, self._filed = max(self._newest, port), self._filed + 1
