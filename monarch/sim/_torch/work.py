"""A member's handle on a collective, and the waits that simulated torch.distributed makes."""

import os
import signal
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Final, NoReturn

import torch
import torch.distributed as dist
from torch.distributed import constants

from monarch.faults import calls
from monarch.sim._backend import SimDoorbell, SimProc
from monarch.sim._carriers import here
from monarch.sim._channel import Stays, runs_at_caller
from monarch.sim._scheduler import Timer, nanoseconds
from monarch.sim._torch.collectives import Part

if TYPE_CHECKING:
    from monarch.sim._torch.exchange import Exchange
    from monarch.sim._torch.meeting import Member

NCCL_TIMEOUT: Final = timedelta(minutes=10)
STORE_TIMEOUT: Final = timedelta(minutes=5)
_DEFAULT_TIMEOUTS: Final = (constants.default_pg_timeout, NCCL_TIMEOUT, STORE_TIMEOUT)
_NO_TIMEOUT: Final = timedelta(0)
_POLL_S: Final = 1e-4
# Older ones may hold only a work's C++ half, whose wait never ends.
_TORCH_KEEPS_WORKS: Final = torch.__version__ >= "2.11"


def refuse_to_wait_under_cpp(reason: object) -> NoReturn:
    """Greenlets that took turns inside torch's bindings would abort the interpreter."""
    raise RuntimeError(
        f"cannot wait for {reason} inside torch's C++ code on a greenlet, which is what meshes of"
        ' over 256 procs get by default. Use Simulation(carrier="thread").'
    )


class Waiters(Stays):
    def __init__(self, proc: SimProc) -> None:
        self._proc = proc
        self._bells: dict[SimDoorbell, None] = {}

    def wake(self) -> None:
        for bell in self._bells:
            bell.ring()

    def listen(self, bell: SimDoorbell, listens: bool) -> None:
        if listens:
            self._bells[bell] = None
        else:
            del self._bells[bell]

    @runs_at_caller
    def wait(self, until: Callable[[], bool], timeout: timedelta | None, reason: object) -> bool:
        """False if the time ran out. It is one pause of the call, however long it takes."""
        calls.pause()
        if until():
            return True
        scheduler, bell = self._proc.world.scheduler, self._proc.doorbell()
        timer = None
        if timeout:
            timer = scheduler.timer(nanoseconds(timeout.total_seconds()), self._proc, bell.ring)
            if timeout in _DEFAULT_TIMEOUTS:
                scheduler.set_backstop(timer, True)
        self.listen(bell, True)
        carrier = here.carrier
        if carrier is not None:
            carrier.is_in_cpp = True
        try:
            while not until() and (timer is None or timer.action is not None):
                bell.block(None, reason)
        finally:
            if carrier is not None:
                carrier.is_in_cpp = False
            self.listen(bell, False)
            if timer is not None:
                timer.cancel()
                scheduler.set_backstop(timer, False)
        if carrier is not None and carrier is self._proc.main_carrier:
            self._proc.halt_if_dead()
        return until()


class _Work(dist.Work):  # type: ignore[misc]
    def __init__(self, member: "Member") -> None:
        super().__init__()
        self.member = member
        # For the order of streams: it is known to have ended, to the host or else to a stream.
        self.on_seen: Callable[[bool], None] | None = None
        self.on_future: Callable[[], None] | None = None  # is called instead, for a future
        if not _TORCH_KEEPS_WORKS and member.proc.process is None:
            member.proc.unwaited.add(self)

    def get_future(self) -> Any:
        """It is complete, since torch's own wait for a future would block the whole simulation."""
        if self.on_future is not None:
            self.on_seen = None
        self.wait()
        if self.on_future is not None:
            self.on_future()
        self.is_completed()  # any stream may go on to wait for the future, out of our sight
        future: torch.futures.Future[Any] = torch.futures.Future()
        future.set_result(self.result())
        return future


class SimWork(_Work, Stays):
    def __init__(self, member: "Member", part: Part) -> None:
        super().__init__(member)
        self.part = part
        self.kind = part.kind
        self.exchange: Exchange | None = None  # until it ends
        self.source = -1
        self.span_ns = 0, 0  # when its data starts to move, and when it has arrived
        # A later change of the group's does not reach it. Torch 2.16 has the name `timeout` taken.
        self.time_limit = member.timeout
        self.is_watched = part.backend == "nccl" and member.timeout is not None  # by the watchdog
        self._error: Exception | None = None
        self._silence: Timer | None = None

    def fall_silent(self) -> None:
        """It may never end. That is no `Deadlock`, since a loss explains it: its time runs out."""
        if self._silence is None and self.time_limit is not None:
            proc, timeout_ns = self.member.proc, nanoseconds(self.time_limit.total_seconds())
            self._silence = proc.world.scheduler.timer(timeout_ns, proc, self._run_out)

    def _run_out(self) -> None:
        """For a work that nobody is waiting for, or not for so long."""
        self.member.proc.in_its_process(_time_out_on_a_thread, self)

    def end(self, error: Exception | None = None) -> None:
        self.exchange, self._error = None, error
        if self._silence is not None:
            self._silence.cancel()
        self.member.unfinished.pop(self, None)
        self.member.waiters.wake()

    @runs_at_caller
    def wait(self, timeout: timedelta | None = None) -> bool:
        member = self.member
        member.proc.unwaited.discard(self)
        if timeout == _NO_TIMEOUT and member.proc.on_greenlets:  # which is how C++ calls this
            refuse_to_wait_under_cpp(self)
        if not member.waiters.wait(lambda: self.exchange is None, timeout or self.time_limit, self):
            _time_out(self, timeout)
        if self.on_seen is not None:
            self.on_seen(False)
        if self._error is not None:
            raise self._error
        return True

    @runs_at_caller
    def is_completed(self) -> bool:
        if self.exchange is not None:  # or a polling loop would stop time
            self.member.proc.sleep(_POLL_S, self)
        if self.on_seen is not None and self.exchange is None:
            self.on_seen(True)
        return self.exchange is None

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> Exception | None:
        return self._error

    def synchronize(self) -> None:
        self.wait()

    block_current_stream = synchronize

    def result(self) -> list[torch.Tensor]:
        return list(self.part.outputs or self.part.inputs)

    def _source_rank(self) -> int:
        return self.source

    source_rank = _source_rank

    def __str__(self) -> str:
        with torch._C.DisableTorchFunction():
            place = f"{self.part} as rank {self.member.rank} of {self.member.meeting.label}"
            return place if self.exchange is None else f"{place}: {self.exchange.obstacles(self)}"


def _time_out_on_a_thread(proc: SimProc, work: SimWork) -> None:
    proc.start_thread("a collective's timeout", lambda: _time_out(work, None))


def _time_out(work: SimWork, own_timeout: timedelta | None) -> None:
    """A wait with a timeout of its own raises. Otherwise NCCL's watchdog gets there first."""
    timeout, proc = own_timeout or work.time_limit, work.member.proc
    assert timeout is not None
    if work.exchange is None:
        return
    message = f"Timed out after {timeout.total_seconds():g} s in {work}"
    if work.is_watched and not own_timeout and not proc.is_controller and _watchdog_kills():
        print(f"NCCL's watchdog ends {proc.name}. {message}", file=sys.stderr)
        proc.die(-signal.SIGABRT)
        proc.halt_if_dead()
    work.member.leave("timed out", message)


def _watchdog_kills() -> bool:
    def setting(name: str, default: str) -> str:
        return os.environ.get(f"TORCH_NCCL_{name}", os.environ.get(f"NCCL_{name}", default))

    is_blocking = setting("BLOCKING_WAIT", "0").lower() not in ("0", "false", "no", "f", "n")
    return not is_blocking and setting("ASYNC_ERROR_HANDLING", "3") in ("1", "3")


class FarWork(SimWork):
    """An isolated proc's handle, for a `SimWork` that is in the controller's process."""

    def __init__(self, member: "Member", part: Part, far: SimWork) -> None:
        _Work.__init__(self, member)
        self.part = part
        self._far = far

    def __getattr__(self, name: str) -> Any:
        return getattr(self._far, name)

    @property
    def time_limit(self) -> timedelta | None:
        return self._far.time_limit

    @time_limit.setter
    def time_limit(self, timeout: timedelta | None) -> None:
        self._far.time_limit = timeout

    def __str__(self) -> str:
        return str(self._far)


class AllOf(_Work):
    def __init__(self, member: "Member", works: list[SimWork]) -> None:
        super().__init__(member)
        self._works = works

    def wait(self, timeout: timedelta | None = None) -> bool:
        self.member.proc.unwaited.discard(self)
        return all(work.wait(timeout) for work in self._works)

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)

    def result(self) -> list[torch.Tensor]:
        return [tensor for work in self._works for tensor in work.result()]
