"""The text of the script, which travels with its code for the sake of tracebacks and `inspect`.

The receiver may be on another machine, and a notebook's cells are in no file at all.
"""

import linecache
import zlib
from functools import lru_cache
from typing import Any

_packed: dict[str, "Source"] = {}


class Source:
    """One file's lines. Unpickling it gives them to `linecache`."""

    def __init__(self, filename: str, lines: list[str]) -> None:
        self.lines = lines
        self._fields = filename, zlib.compress("".join(lines).encode(errors="surrogatepass"))

    def __reduce__(self) -> tuple[Any, ...]:
        return _remember, self._fields


def source_of(filename: str) -> Source | None:
    if not (lines := linecache.getlines(filename)):
        return None
    source = _packed.get(filename)
    if source is None or source.lines is not lines:
        source = _packed[filename] = Source(filename, lines)
    return source


@lru_cache(maxsize=64)
def _unpack(packed: bytes) -> list[str]:
    *lines, last = zlib.decompress(packed).decode(errors="surrogatepass").split("\n")
    return [f"{line}\n" for line in lines] + [last] * bool(last)


def _remember(filename: str, packed: bytes) -> None:
    lines = _unpack(packed)
    if filename not in linecache.cache or linecache.getlines(filename) != lines:
        # With no date, no file of that name here ever takes its place.
        linecache.cache[filename] = (0, None, lines, filename)
