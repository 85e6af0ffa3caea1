"""Carriers run blocking code, one at a time: `resume` from the controller, `park` from within.

Both kinds give the same schedule. Threads keep thread-local state apart, as real actors do;
greenlets are faster and far more of them fit.
"""

import _thread
import asyncio
import contextlib
import signal
import sys
import threading
import time
import traceback
from abc import ABC, abstractmethod
from asyncio.events import _get_running_loop
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any

import greenlet

from monarch.runtime.errors import ProcHalted
from monarch.runtime.util import report, switch_loop

if TYPE_CHECKING:
    from monarch.sim._backend import SimProc


class _Here(threading.local):
    carrier: "Carrier | None" = None
    proc: "SimProc | None" = None  # whose clock and identity this thread's code sees


here = _Here()
_get_handler, _set_handler = signal.getsignal, signal.signal  # the real ones

_start_thread, _join_thread = threading.Thread.start, threading.Thread.join
_acquire, _release = _thread.LockType.acquire, _thread.LockType.release

_cpu_time_s = time.process_time
_BLOCKED_S = 3.0
_BLOCKED_CPU_SHARE = 0.02
# Code that swallows this many ProcHalted will never unwind, and is left parked.
_HALTS_MAX = 100


class Carrier(ABC):
    is_due = False  # an event will resume it
    is_interrupted = False  # it is being woken to handle a signal
    is_in_cpp = False  # where a real thread would be, and so would run no handler

    def __init__(self, proc: "SimProc", name: str, body: Callable[[], None]) -> None:
        self.proc = proc
        self.name = name
        self.waiting_for: object = None
        self.finished = False
        self.is_free = False  # it has left the simulation, and runs on in real time
        self.crash: BaseException | None = None
        self._body: Callable[[], None] | None = body
        self._halts = 0

    def park(self, reason: object) -> None:
        if 0 < self._halts < _HALTS_MAX:
            self._halts += 1
            raise ProcHalted
        self.waiting_for = reason
        self._leave()
        self.waiting_for = None
        if self.is_free:
            return
        if self._halts:
            raise ProcHalted
        self._show_gpus()

    def handle_signals(self, end_ns: int | None) -> int | None:
        """After an interrupted wait. Returns how long that wait still has."""
        self.is_interrupted = False
        self.proc.signals.heed()
        return None if end_ns is None else max(0, end_ns - self.proc.world.scheduler.now_ns)

    def unwind(self) -> None:
        self._halts = 1
        if self._body is None and not self.finished:
            self.resume()

    def _run(self) -> None:
        body, self._body = self._body, None
        try:
            assert body is not None
            self._show_gpus()
            body()
        except ProcHalted:
            pass
        except BaseException as error:
            self.crash = error
        if self.proc.gpus is not None:
            # A greenlet would leave it to others. A thread would free it after its own Python
            # state, which can crash the one that imported torch.
            self.proc.gpus.remove_mode()
        self.finished = True

    def _show_gpus(self) -> None:
        if (gpus := self.proc.gpus) is not None and gpus.in_use:
            gpus.use()

    @abstractmethod
    def resume(self) -> None:
        """Returns when it has parked or finished."""

    @abstractmethod
    def frame(self) -> FrameType | None:
        """Where it is parked."""

    @abstractmethod
    def _leave(self) -> None: ...


class ThreadCarrier(Carrier):
    _thread: threading.Thread | None = None
    _has_blocked = False

    def resume(self) -> None:
        self._running = True
        if self._thread is None:
            self._start(threading.Thread(name=self.name, daemon=True))
        assert self._thread is not None
        _release(self._its_turn)
        try:
            if not _acquire(self._our_turn, True, _BLOCKED_S):
                self._wait_long()
        except BaseException as interrupt:
            # Ctrl-C. Two must never run at once, so give it a moment to park; else abandon it.
            if self._running and not _acquire(self._our_turn, True, 1.0):
                self.finished = True
                interrupt.add_note(
                    f"{self.name} was holding up the simulation, at:\n{self._where()}"
                )
            _acquire(self._our_turn, True, 0.01)  # in case it was just about to hand over
            raise
        if self.finished and not self.is_free:
            _join_thread(self._thread)

    def frame(self) -> FrameType | None:
        return sys._current_frames().get(self._thread.ident or 0) if self._thread else None

    def _start(self, thread: Any) -> None:
        self._its_turn, self._our_turn = threading.Lock(), threading.Lock()
        _acquire(self._our_turn)
        _acquire(self._its_turn)
        self._thread, thread.run = thread, self._main
        # If it is left parked, it must not keep the interpreter from exiting.
        is_daemon, thread._daemonic = thread.daemon, True
        try:
            _start_thread(thread)
        finally:
            thread._daemonic = is_daemon

    def _wait_long(self) -> None:
        """It is computing, or else blocked in real time, which would look like a hang."""
        while not self.is_free:
            before_s = _cpu_time_s()
            if _acquire(self._our_turn, True, _BLOCKED_S):
                return
            is_idle = _cpu_time_s() - before_s < _BLOCKED_CPU_SHARE * _BLOCKED_S
            if is_idle and not self._has_blocked and not self._has_reason_to_idle():
                self._has_blocked = True
                self._on_blocked()

    def _on_blocked(self) -> None:
        report(
            f"{self.name} is blocked in real time, and the whole simulation waits for it, at:\n"
            + self._where()
        )

    def _where(self) -> str:
        return "".join(traceback.format_stack(self.frame(), limit=6))

    def _has_reason_to_idle(self) -> bool:
        """It is in a debugger, or it is the turn of the simulation's process at the other end."""
        modules = [
            it.f_globals.get("__name__") or "" for it, _ in traceback.walk_stack(self.frame())
        ]
        return modules[:2] == ["socket", "monarch.sim._channel"] or any(
            module.startswith(("bdb", "monarch.debugger")) for module in modules
        )

    def _main(self) -> None:
        _acquire(self._its_turn)
        del self._thread.run  # type: ignore[union-attr]
        self._here = vars(here)
        if not self.is_free:
            here.carrier, here.proc = self, self.proc
        self._run()
        self._running = False
        here.proc = None  # all that is left is Python's own ending of a thread
        if not self.is_free:
            _release(self._our_turn)

    def _leave(self) -> None:
        self._running = False
        _release(self._our_turn)
        _acquire(self._its_turn)


class UsersThread(ThreadCarrier):
    """Runs on a `Thread` that the program made. That has an ident at once, and waits its turn."""

    def __init__(self, proc: "SimProc", thread: threading.Thread, body: Callable[[], None]) -> None:
        super().__init__(proc, f"thread {thread.name!r} of {proc.name}", body)
        self.thread = thread
        self._here: dict[str, Any] = {}
        self._start(thread)

    def unwind(self) -> None:
        if self.proc.is_controller and not self.thread.daemon:
            self._set_free()  # the real process goes on, and may still join it
            return
        self._halts = 1
        if self._body is not None:
            self._body = _halt
        if not self.finished:
            self.resume()

    def _on_blocked(self) -> None:
        report(
            f"{self.name} is blocked in real time, so it leaves the simulation. From now on it sees"
            " the real clock, and the run may not replay. It is at:\n" + self._where()
        )
        self._set_free()

    def _set_free(self) -> None:
        self.is_free = self.finished = True
        self._here.update(carrier=None, proc=None)
        self.proc.threads.pop(self.thread, None)
        self.proc.outside.add(self.thread)
        with contextlib.suppress(RuntimeError):
            _release(self._its_turn)


def _halt() -> None:
    raise ProcHalted


class GreenletCarrier(Carrier):
    """Swaps the thread-local state that it can, and refuses to park in what it cannot."""

    _greenlet: Any = None
    _parent: Any = None
    _loop: asyncio.AbstractEventLoop | None = None
    _grad_enabled = True
    _outer_backward = -1  # the controller may itself be waiting inside backward()

    def resume(self) -> None:
        if self._greenlet is None:
            self._greenlet = greenlet.greenlet(self._run)
        if self._parent is not (current := greenlet.getcurrent()):
            self._parent = self._greenlet.parent = current
        outer_carrier, outer_proc, outer_loop = here.carrier, here.proc, _get_running_loop()
        here.carrier, here.proc = self, self.proc
        if outer_loop is not self._loop:
            switch_loop(self._loop)
        outer_grad = True
        if "torch" in sys.modules and (torch := _torch()):
            self._outer_backward = torch._current_graph_task_id()
            if (outer_grad := torch.is_grad_enabled()) != self._grad_enabled:
                torch._set_grad_enabled(self._grad_enabled)
        try:
            self._greenlet.switch()
        finally:
            self._loop = _get_running_loop()
            here.carrier, here.proc = outer_carrier, outer_proc
            if outer_loop is not self._loop:
                switch_loop(outer_loop)
            if "torch" in sys.modules and (torch := _torch()):
                self._grad_enabled = torch.is_grad_enabled()
                if self._grad_enabled != outer_grad:
                    torch._set_grad_enabled(outer_grad)

    def interrupt_controller(self, error: BaseException) -> None:
        """From within: it goes no further until the simulation closes."""
        self._parent.throw(error)
        raise ProcHalted

    def frame(self) -> FrameType | None:
        return self._greenlet.gr_frame if self._greenlet else None

    def _leave(self) -> None:
        torch = _torch() if "torch" in sys.modules else None
        gpus = self.proc.gpus
        had_mode = gpus is not None and gpus.in_use and gpus.remove_mode()
        try:
            if torch and not self.proc.dead and _is_unswappable(torch, self._outer_backward):
                raise RuntimeError(
                    f"{self.name} tried to wait inside backward(), autocast, inference mode or a"
                    " torch function or dispatch mode, which would leak into the other actors on"
                    ' this thread. Use Simulation(carrier="thread").'
                )
            self._parent.switch()
        finally:
            if gpus is not None and had_mode:
                gpus.push_mode()


def _on_ctrl_c(number: int, frame: FrameType | None) -> None:
    if isinstance(here.carrier, GreenletCarrier):
        here.carrier.interrupt_controller(KeyboardInterrupt())
    raise KeyboardInterrupt


def route_ctrl_c_to_controller(enable: bool) -> None:
    """Greenlets run on the main thread, where an actor would take Ctrl-C for its own failure."""
    old, new = (signal.default_int_handler, _on_ctrl_c)[:: 1 if enable else -1]
    if threading.current_thread() is threading.main_thread() and _get_handler(signal.SIGINT) is old:
        _set_handler(signal.SIGINT, new)


def _torch() -> Any:
    return getattr(sys.modules.get("torch"), "_C", None)


def _is_unswappable(torch: Any, outer_backward: int) -> bool:
    return bool(
        torch._len_torch_dispatch_stack()
        or torch._len_torch_function_stack()
        or torch._current_graph_task_id() != outer_backward
        or torch.is_inference_mode_enabled()
        or torch._is_any_autocast_enabled()
    )
