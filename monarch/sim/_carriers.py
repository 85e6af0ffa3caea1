"""Carriers run blocking code, one at a time: `resume` from the controller, `park` from within.

Both kinds give the same schedule. Threads keep thread-local state apart, as real actors do;
greenlets are faster and far more of them fit.
"""

import asyncio
import signal
import sys
import threading
import traceback
from abc import ABC, abstractmethod
from asyncio.events import _get_running_loop
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any

import greenlet

from monarch.runtime.errors import ProcHalted
from monarch.runtime.util import switch_loop

if TYPE_CHECKING:
    from monarch.sim._backend import SimProc


class _Here(threading.local):
    carrier: "Carrier | None" = None
    proc: "SimProc | None" = None  # whose clock and identity this thread's code sees


here = _Here()
_get_handler, _set_handler = signal.getsignal, signal.signal  # the real ones

# Code that swallows this many ProcHalted will never unwind, and is left parked.
_HALTS_MAX = 100


class Carrier(ABC):
    def __init__(self, proc: "SimProc", name: str, body: Callable[[], None]) -> None:
        self.proc = proc
        self.name = name
        self.waiting_for: object = None
        self.finished = False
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
        if self._halts:
            raise ProcHalted
        self._show_gpus()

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

    def resume(self) -> None:
        self._running = True
        if self._thread is None:
            self._its_turn, self._our_turn = threading.Lock(), threading.Lock()
            self._our_turn.acquire()
            self._its_turn.acquire()
            self._thread = threading.Thread(target=self._main, name=self.name, daemon=True)
            self._thread.start()
        else:
            self._its_turn.release()
        try:
            self._our_turn.acquire()
        except BaseException as interrupt:
            # Ctrl-C. Two must never run at once, so give it a moment to park; else abandon it.
            if self._running and not self._our_turn.acquire(timeout=1.0):
                self.finished = True
                where = "".join(traceback.format_stack(self.frame(), limit=6))
                interrupt.add_note(f"{self.name} was holding up the simulation, at:\n{where}")
            self._our_turn.acquire(timeout=0.01)  # in case it was just about to hand over
            raise
        if self.finished:
            self._thread.join()

    def frame(self) -> FrameType | None:
        return sys._current_frames().get(self._thread.ident or 0) if self._thread else None

    def _main(self) -> None:
        here.carrier, here.proc = self, self.proc
        self._run()
        self._running = False
        self._our_turn.release()

    def _leave(self) -> None:
        self._running = False
        self._our_turn.release()
        self._its_turn.acquire()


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
