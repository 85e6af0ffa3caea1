"""A bounded memory of things that have ended."""

from collections import OrderedDict
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")

ENTRIES_MAX = 1024


class Recent(OrderedDict[K, V]):
    """Keeps the newest entries. Its users must be slower, not wrong, about one that is dropped."""

    def remember(self, key: K, value: V) -> None:
        self[key] = value
        if len(self) > ENTRIES_MAX:
            self.popitem(last=False)
