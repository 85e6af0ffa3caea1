"""Prints what nobody else will be told, without letting a blocked stderr stall the node.

Callers may hold a mailbox's lock. So a thread does the writing, and a caller waits for it only
briefly, and not at all once a wait has been in vain.
"""

import contextlib
import logging
import os
import sys
import threading
from collections import deque
from typing import Any, Final

from monarch.runtime.util.critical import uninterrupted
from monarch.runtime.util.terminal import printable

_WAIT_S: Final = 0.5
_BACKLOG_MAX: Final = 1000

_lock = threading.RLock()
_backlog: deque[tuple[Any, str, threading.Event]] = deque()  # the first is being written
_stalled = False
_skipped = 0


def warn(text: str) -> None:
    """For the log, where a program can silence it."""
    with contextlib.suppress(ValueError):  # stderr is closed
        logging.getLogger("monarch").warning(printable(text), stacklevel=2)


@uninterrupted
def report(text: str) -> None:
    global _stalled, _skipped
    written = threading.Event()
    with _lock:
        if len(_backlog) >= _BACKLOG_MAX:
            _skipped += 1
            return
        _backlog.append((sys.stderr, printable(text), written))
        is_first = len(_backlog) == 1
    if is_first:
        try:
            threading.Thread(target=_write_backlog, name="monarch-report", daemon=True).start()
        except RuntimeError:  # the interpreter is exiting
            _write_backlog()
    if not _stalled and not written.wait(_WAIT_S):
        with _lock:
            _stalled = bool(_backlog)


def _write_backlog() -> None:
    global _stalled, _skipped
    more = True
    while more:
        stream, text, written = _backlog[0]
        with contextlib.suppress(Exception):  # it is closed, or None
            stream.write(f"{text}\n")
            stream.flush()
        with _lock:
            _backlog.popleft()
            if _skipped:
                notice = f"monarch: skipped {_skipped} reports while stderr was blocked"
                _backlog.append((stream, notice, threading.Event()))
                _skipped = 0
            more = bool(_backlog)
            _stalled &= more
        written.set()


def _start_afresh() -> None:
    """A fork has no thread that is writing, and its parent's reports are not its own."""
    global _lock, _stalled, _skipped
    _lock, _stalled, _skipped = threading.RLock(), False, 0
    _backlog.clear()


os.register_at_fork(after_in_child=_start_afresh)
