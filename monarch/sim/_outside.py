"""Which threads and waits belong to a simulated proc, and which stay outside the simulation.

A thread that serves a real process or a real socket cannot be a carrier, since it blocks in the
kernel. Whoever waits for one does so in real time and keeps the baton. To the simulation that is
computation: it takes no virtual time, and changes no order of events.
"""

import threading
from types import FrameType
from typing import TYPE_CHECKING, Final

from monarch.runtime.util import Author, author_of
from monarch.sim._carriers import here

if TYPE_CHECKING:
    from monarch.sim._backend import SimProc

# Test tools time themselves and need true chance; cloudpickle's class ids must be unique.
SEE_THE_REAL_WORLD: Final = frozenset(
    {"_pytest", "pytest_timeout", "pluggy", "hypothesis", "coverage", "cloudpickle", "rich"}
    | {"ipykernel", "jupyter_client", "IPython", "zmq"}  # a virtual pid would look like a fork
    | {"multiprocessing"}  # its other ends are real processes
)
_PROCESS_POOLS: Final = "concurrent.futures.process"
# Their threads and their waits are real, and nobody else waits for those threads.
_KEEP_TO_THEMSELVES: Final = (
    *(f"{package}." for package in SEE_THE_REAL_WORLD),
    *("tqdm._monitor.", "torch.utils.data.", "torch._inductor.", "asyncio.", "execnet."),
    *(f"monarch.{part}." for part in ("backends", "cli", "job", "debugger", "sim._carriers")),
    *(f"monarch.runtime.{part}." for part in ("seam.threads", "util.reporting")),
    f"{_PROCESS_POOLS}.",
)
_ACT_FOR_THEIR_CALLER: Final = ("threading.", "queue.", "concurrent.futures._base.")
_STAND_INS: Final = "monarch.sim._stand_ins."


class OutsideThreads:
    """The real threads that one proc may be waiting for."""

    def __init__(self) -> None:
        self.waits = 0  # how many of its carriers wait for a lock or a queue
        self._threads: list[threading.Thread] = []
        self._of_process_pools: list[threading.Thread] = []

    def add(self, thread: threading.Thread) -> None:
        is_pools = type(thread).__module__ == _PROCESS_POOLS
        (self._of_process_pools if is_pools else self._threads).append(thread)

    def add_those_of_the_user(self) -> None:
        for thread in threading.enumerate():
            code = getattr(getattr(thread, "_target", None) or thread.run, "__code__", None)
            is_users = code is not None and author_of(code.co_filename) is Author.USER
            if is_users and thread is not threading.current_thread():
                self.add(thread)

    def is_any_running(self) -> bool:
        return _is_any_running(self._threads)

    def has_process_pool(self) -> bool:
        return _is_any_running(self._of_process_pools)


def _is_any_running(threads: list[threading.Thread]) -> bool:
    threads[:] = [thread for thread in threads if thread.is_alive()]
    return bool(threads)


def module_of(frame: FrameType) -> str:
    """With a dot after it, so that a prefix matches whole names."""
    return f"{frame.f_globals.get('__name__')}."


def keeps_to_itself(module: str) -> bool:
    return module.startswith(_KEEP_TO_THEMSELVES)


def caller_of(frame: FrameType) -> tuple[FrameType, FrameType | None]:
    """The first frame outside the standard library's means of waiting, and its callee."""
    called = None
    while frame.f_back is not None:
        if (module := module_of(frame)).startswith(_ACT_FOR_THEIR_CALLER):
            called = frame
        elif not module.startswith(_STAND_INS) or frame.f_code.co_name == "run_thread":
            break
        frame = frame.f_back
    return frame, called


def simulated_wait(frame: FrameType) -> "tuple[SimProc, str] | None":
    """The proc that waits at `frame`, and for what; None if it must wait in real time."""
    proc = here.proc
    if proc is None or not proc.can_wait():
        return None
    caller, called = caller_of(frame)
    if keeps_to_itself(module_of(caller)):
        return None
    is_future = called is not None and module_of(called).startswith("concurrent.")
    if is_future and proc.outside.has_process_pool():
        return None
    if not proc.threads and proc.outside.is_any_running():
        return None
    return proc, "a lock or a queue" if called is None else f"{called.f_code.co_qualname}()"
