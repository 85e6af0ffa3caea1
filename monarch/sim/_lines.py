"""Notices which lines of the user's own files run, for a search to steer by and to report."""

import contextlib
import functools
import sys
import threading
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, Final

from monarch.runtime.util import Author, author_of
from monarch.sim._carriers import here

Line = tuple[str, int]

_TRIAL: Final = "monarch.sim._search.trial"


@functools.cache
def _is_users(path: str) -> bool:
    return author_of(path) is Author.USER


def _is_importing(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_globals.get("__name__") != _TRIAL:
        if frame.f_code.co_name == "_load_unlocked":
            return True
        frame = frame.f_back
    return False


class Lines:
    """Lines that ran during an import are kept apart, since only a process's first run has them."""

    def __init__(self) -> None:
        self._seen: set[tuple[Line, bool]] = set()
        self._news: list[tuple[Line, bool]] = []
        self._unseen: dict[CodeType, set[int]] = {}

    def take_news(self) -> list[tuple[Line, bool]]:
        """Each line that has run for the first time, and whether that was during an import."""
        news, self._news = self._news, []
        return news

    def add(self, line: Line, is_import: bool) -> None:
        if (entry := (line, is_import)) not in self._seen:
            self._seen.add(entry)
            self._news.append(entry)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """On this thread, and on those that start meanwhile."""
        with self._monitoring() if hasattr(sys, "monitoring") else self._tracing():
            yield

    def _notice(self, frame: FrameType, number: int) -> bool:
        """Whether this line need not be watched again."""
        if here.proc is not None and here.proc.dead:  # it is only being unwound
            return False
        is_import = _is_importing(frame)
        self.add((frame.f_code.co_filename, number), is_import)
        return not is_import

    @contextlib.contextmanager
    def _monitoring(self) -> Iterator[None]:
        monitoring: Any = vars(sys)["monitoring"]

        def on_line(code: CodeType, number: int) -> object:
            is_done = not _is_users(code.co_filename) or self._notice(sys._getframe(1), number)
            return monitoring.DISABLE if is_done else None

        tool = next(id for id in (4, 3, 5, 2, 1, 0) if monitoring.get_tool(id) is None)
        monitoring.use_tool_id(tool, "monarch")
        try:
            monitoring.register_callback(tool, monitoring.events.LINE, on_line)
            monitoring.set_events(tool, monitoring.events.LINE)
            monitoring.restart_events()
            yield
        finally:
            monitoring.set_events(tool, 0)
            monitoring.register_callback(tool, monitoring.events.LINE, None)
            monitoring.free_tool_id(tool)

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        """Python 3.11 has nothing cheaper."""
        unseen_by_code = self._unseen

        def on_call(frame: FrameType, event: str, arg: object) -> Any:
            code = frame.f_code
            if not _is_users(code.co_filename):
                return None
            if code not in unseen_by_code:
                # The first entry is the `def`, for which no line event comes.
                entries = list(code.co_lines())[1:]
                unseen_by_code[code] = {number for _, _, number in entries if number}
            return on_line if unseen_by_code[code] else None

        def on_line(frame: FrameType, event: str, arg: object) -> Any:
            unseen, number = unseen_by_code[frame.f_code], frame.f_lineno
            if event == "line" and number in unseen and self._notice(frame, number):
                unseen.discard(number)
            return on_line if unseen else None

        before = sys.gettrace(), threading.gettrace()
        threading.settrace(on_call)
        sys.settrace(on_call)
        try:
            yield
        finally:
            sys.settrace(before[0])
            threading.settrace(before[1])
