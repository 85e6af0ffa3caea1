"""What a sender remembers of the script's globals that it has sent."""

import enum
import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable
from types import NoneType
from typing import Any, Final, NamedTuple

_IMMUTABLE: Final = int | float | complex | str | bytes | tuple | frozenset | NoneType | enum.Enum


class Version(NamedTuple):
    edition: int  # grows with each change, so that a late message is known for what it is
    binding: int  # the edition at which the name was last given another object
    digest: bytes


class _Sent(NamedTuple):
    version: Version
    value: Callable[[], object]


class Editions:
    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._sent: dict[str, _Sent] = {}
        self._companions: dict[str, frozenset[object]] = {}
        # By name, the other values that were found to share nothing with it, and their versions.
        self.strangers: defaultdict[str, dict[object, object]] = defaultdict(dict)

    def stamp(self, name: str, value: object, digest: bytes) -> Version:
        """A new object is a change even if it is equal, as when a cell runs `cache = {}` again."""
        last = self._sent.get(name)
        is_rebound = last is None or last.value() is not value
        is_new_object = is_rebound and not isinstance(value, _IMMUTABLE)
        if last and last.version.digest == digest and not is_new_object:
            return last.version
        edition = next(self._numbers)
        binding = last.version.binding if last and not is_rebound else edition
        self._sent[name] = _Sent(version := Version(edition, binding, digest), _reference(value))
        self._companions.pop(name, None)
        self.strangers.pop(name, None)
        return version

    def latest(self, name: str) -> Version:
        return self._sent[name].version

    def sent_with(self, name: str, company: frozenset[object]) -> frozenset[object]:
        """Gives those of the company that this edition has never travelled without."""
        always = self._companions[name] = self._companions.get(name, company) & company
        return always

    def release(self, names: dict[str, Any]) -> None:
        """Lets go of the values that their names no longer hold."""
        for name, sent in list(self._sent.items()):
            if sent.value() is not names.get(name):
                self._sent[name] = sent._replace(value=object)


def _reference(value: object) -> Callable[[], object]:
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value
