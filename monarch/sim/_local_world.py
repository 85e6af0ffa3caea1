"""The part of a world that each real process has for itself: the carriers that run there."""

import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from monarch.sim import _process_state
from monarch.sim._backend import SimDoorbell, SimProc
from monarch.sim._carriers import (
    Carrier,
    GreenletCarrier,
    ThreadCarrier,
    here,
    route_ctrl_c_to_controller,
)
from monarch.sim._choices import Choices
from monarch.sim._scheduler import Scheduler


class LocalWorld:
    scheduler: Scheduler
    choices: Choices

    if TYPE_CHECKING:

        def interrupt(self, error: BaseException) -> None: ...
        def skip_ahead(self, proc: SimProc, duration_ns: int) -> bool: ...
        def drive(self, bell: SimDoorbell, timeout_ns: int | None, reason: object) -> None: ...

    def __init__(self) -> None:
        self.closed = False
        self.on_close: list[Callable[[], object]] = []
        self.carriers: dict[Carrier, Callable[[], None]] = {}  # with the event that resumes each
        self.threads: dict[threading.Thread, None] = {}  # that its procs started, while they run
        self.rung_from_outside: deque[SimDoorbell] = deque()
        self.has_read_fake_data = False
        self._has_greenlets = False

    def start_carrier(self, proc: SimProc, name: str, body: Callable[[], None]) -> None:
        if not proc.dead:
            carrier = (GreenletCarrier if proc.on_greenlets else ThreadCarrier)(proc, name, body)
            if proc.on_greenlets and not self._has_greenlets:
                self._has_greenlets = True
                route_ctrl_c_to_controller(True)
            self.add_carrier(carrier)

    def add_carrier(self, carrier: Carrier) -> None:
        self.carriers[carrier] = partial(self._resume_if_due, carrier)
        self.wake(carrier)

    def wake(self, carrier: Carrier) -> None:
        if not (self.closed or carrier.is_due):
            carrier.is_due = True
            self.scheduler.after(0, carrier.proc, self.carriers[carrier], self.choices.tie_break())

    def sleep(self, duration_ns: int, reason: object) -> None:
        carrier = here.carrier
        if carrier is None or carrier.proc.world is not self:
            self.drive(SimDoorbell(self), duration_ns, reason)  # type: ignore[arg-type]
        elif not self.skip_ahead(carrier.proc, duration_ns):
            end_ns = self.scheduler.now_ns + duration_ns
            timer = self.scheduler.timer(
                duration_ns, carrier.proc, partial(self.resume, carrier), self.choices.tie_break()
            )
            try:
                carrier.park(reason)
            finally:
                timer.cancel()
            if carrier.is_interrupted and (left_ns := carrier.handle_signals(end_ns)):
                self.sleep(left_ns, reason)

    def overlay(self, kind: type[_process_state.AnyOverlay]) -> _process_state.AnyOverlay:
        """The running proc's own copy of some globals, until the simulation closes."""
        state = _process_state.active()
        if not state.overlays:
            self.on_close.append(state.drop_overlays)
        return state.overlay(kind)

    def _resume_if_due(self, carrier: Carrier) -> None:
        if carrier.is_due:  # or its timer got there first
            self.resume(carrier)

    def resume(self, carrier: Carrier) -> None:
        carrier.is_due = False
        _process_state.activate(carrier.proc.state)
        carrier.resume()
        if carrier.finished:
            self.carriers.pop(carrier, None)
            if carrier.crash is not None:
                self.interrupt(carrier.crash)
