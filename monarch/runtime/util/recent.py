"""A bounded memory of things that have ended."""

from collections import OrderedDict
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")

ENTRIES_MAX = 1024


class Recent(OrderedDict[K, V]):
    """Keeps the newest entries. Forgetting may make its users slower, and must not make them wrong.

    So an entry proves that something has ended, and the lack of one proves nothing. Whoever must
    know for certain, as the owner of a mesh must, keeps a record of its own.
    """

    has_forgotten = False

    def remember(self, key: K, value: V) -> None:
        self[key] = value
        if len(self) > ENTRIES_MAX:
            self.popitem(last=False)
            self.has_forgotten = True
