"""The stretches of our code in which a user's signal handler must not run.

A handler runs on the main thread between any two of its lines. If it then sent a message or waited
for one, it would meet half-changed state, or hold a lock that the I/O thread needs.
"""

import _thread
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

_functions: set[CodeType] = set()
# The mailboxes' locks.
guarding_locks: weakref.WeakSet[Any] = weakref.WeakSet()
# Handlers whose signals have landed, oldest first. Each takes the frame that it interrupts.
held_back: deque[Callable[[FrameType], object]] = deque()
os.register_at_fork(after_in_child=held_back.clear)


def uninterrupted(function: F) -> F:
    """Marks a short function that holds some lock other than a mailbox's. It adds no cost."""
    _functions.add(function.__code__)
    return function


def run_held_back(frame: FrameType | None = None) -> None:
    """Runs the handlers, if this is the main thread and it is in no such stretch at `frame`."""
    frame = frame or sys._getframe(1)
    if threading.get_ident() == threading.main_thread().ident and not _is_critical(frame):
        while held_back:
            try:
                handler = held_back.popleft()
            except IndexError:  # a signal that landed just now has run it
                return
            handler(frame)


def _is_critical(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_code not in _functions:
        frame = frame.f_back
    return frame is not None or any(lock._is_owned() for lock in list(guarding_locks))


class OwnLock(_thread.RLock):  # type: ignore[misc]
    """An RLock of ours. It keeps these methods when a simulation replaces those of RLock."""

    acquire, __enter__ = _thread.RLock.acquire, _thread.RLock.__enter__
    release, __exit__ = _thread.RLock.release, _thread.RLock.__exit__
