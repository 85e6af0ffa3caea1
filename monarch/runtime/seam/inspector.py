"""The part of the seam through which logs, status and traces see what lies under a node.

The defaults know nothing of processes. A backend overrides what it can.
"""

import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from types import FrameType
from typing import Final, NamedTuple, Protocol

Frame = tuple[str, int, str]  # file, line, function


STREAMS: Final = ("stdout", "stderr")
OnOutput = Callable[[str, bytes], None]  # takes one of STREAMS; may be called from any thread


class Pipe(Protocol):
    """A host agent's end of a proc's output. What is in it outlives the proc."""

    address: str

    def close(self) -> None:
        """Delivers what is left first."""


class Vitals(NamedTuple):
    memory_bytes: int | None = None
    frozen: bool = False


class Stack(NamedTuple):
    actor: str  # the key of the actor that runs it, if any
    thread: str
    frames: tuple[Frame, ...]  # outermost first
    waits_for: str = ""


class Inspector(ABC):
    must_not_disturb = False  # a watcher's own timer, thread or message would change the run

    def at_close(self, callback: Callable[[], None]) -> None:
        """Calls back if this process outlives the job, even one that was not shut down."""
        return

    def timestamp(self) -> str:
        """The time, as a forwarded line shows it."""
        return time.strftime("%H:%M:%S")

    def epoch_ns(self) -> int:
        """A clock that all hosts roughly agree on."""
        return time.time_ns()

    # For a proc, about itself.

    def threads(self) -> list[tuple[str, FrameType]]:
        names = {thread.ident: thread.name for thread in threading.enumerate()}
        return [
            (names.get(ident, "unnamed"), frame) for ident, frame in sys._current_frames().items()
        ]

    @abstractmethod
    def redirect_output(self, address: str, into_pipe: bool) -> None:
        """Into the pipe that has that address, or back to where it went at first."""

    # For a host agent, about its procs. These need no help from the proc.

    def vitals(self, pid: int) -> Vitals:
        return Vitals()

    def force_stacks(self, pid: int, then: Callable[[list[Stack]], None]) -> None:
        """For a proc that does not answer. Calls back within a second, perhaps at once."""
        then([])

    @abstractmethod
    def open_pipe(self, job: str, proc: str, pid: int, on_output: OnOutput) -> Pipe:
        """A pipe for that proc's output, which the proc can then redirect into."""
