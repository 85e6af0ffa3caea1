"""Classes and functions that travel by value, and yet keep their identity.

A *definition* is a class that cannot be imported, or a function or wrapper that has a name at the
top of the script. The proc that made one gives it an id. Every other proc builds one copy for that
id, even where procs share an interpreter, and its maker never has it rebuilt. So `isinstance`, `is`
and stock pickle work as they do for imported code.

A copy keeps its state, such as class attributes or a cache, when the definition comes again. It is
filled afresh only if the original itself has changed since.

A class that has a name in the script is *kept*: its maker never forgets it, so its id is enough.
"""

import itertools
from collections.abc import Callable
from typing import Any, Final, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

_KEPT: Final = "+"


def is_kept(id: str) -> bool:
    return id.endswith(_KEPT)


def is_kept_by(id: str, proc: str) -> bool:
    return is_kept(id) and id.rpartition("/")[0] == proc


class Entry(NamedTuple):
    id: str
    is_original: bool
    version: bytes | None = None  # of a copy: the original's fingerprint when it was filled


class Definitions:
    def __init__(self, proc: str, is_named: Callable[[type], bool]) -> None:
        self.kept: dict[str, type] = {}
        self.refills = 0  # how often a copy has been filled afresh
        self.sent_as: WeakKeyDictionary[Any, bytes] = WeakKeyDictionary()  # an original's version
        self._is_named = is_named
        self._ids = (f"{proc}/{number}" for number in itertools.count())
        self._entries: WeakKeyDictionary[Any, Entry] = WeakKeyDictionary()
        self._by_id: WeakValueDictionary[str, Any] = WeakValueDictionary()

    def inherited_by(self, proc: str) -> "Definitions":
        """What the child has are copies, which must not undo its parent's later changes."""
        heir = Definitions(proc, self._is_named)
        heir.kept, heir._by_id = self.kept, self._by_id
        for it, entry in self._entries.items():
            version = self.sent_as.get(it, b"") if entry.is_original else entry.version
            heir._entries[it] = Entry(entry.id, False, version)
        return heir

    def __contains__(self, definition: object) -> bool:
        return definition in self._entries

    def entry(self, definition: object) -> Entry:
        """One that is not yet known was made here."""
        entry = self._entries.get(definition)
        if entry is None:
            keeps = isinstance(definition, type) and self._is_named(definition)
            id = next(self._ids) + _KEPT * keeps
            entry = self._entries.setdefault(definition, Entry(id, is_original=True))
            if keeps:
                self.kept[entry.id] = definition  # type: ignore[assignment]
            self._by_id[entry.id] = definition
        return entry

    def find(self, id: str, make: Callable[[], Any]) -> Any:
        definition = self._by_id.get(id)
        if definition is None:
            definition = self._by_id.setdefault(id, make())
            self._entries.setdefault(definition, Entry(id, is_original=False))
        return definition

    def refresh(self, definition: object, sent: Entry, fill: Callable[[], object]) -> None:
        """Calls `fill` for a copy that is still empty, or whose original has changed."""
        ours = self._entries[definition]
        is_stale = sent.is_original and sent.version != ours.version
        if not ours.is_original and (ours.version is None or is_stale):
            fill()
            self.refills += ours.version is not None
            self._entries[definition] = ours._replace(version=sent.version)
