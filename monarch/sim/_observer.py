"""Records what the runtime does, and makes calls take time."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Final

from monarch.runtime.errors import Cause
from monarch.runtime.messages import DETAIL, PORT, SENDER, Envelope
from monarch.sim._carriers import here
from monarch.sim._trace import Record, Trace

if TYPE_CHECKING:
    from monarch.sim._backend import SimProc
    from monarch.sim._world import World

CallTime = float | Mapping[str, float]
DEFAULT_CALL_TIME_S: Final = 1e-4


class SimObserver:
    def __init__(self, world: "World", call_time: CallTime) -> None:
        self.trace = Trace()
        self._scheduler = world.scheduler
        self._add: Callable[[Record], None] = self.trace._add
        self._call_times = dict(call_time) if isinstance(call_time, Mapping) else {}
        self._call_time_s = DEFAULT_CALL_TIME_S if isinstance(call_time, Mapping) else call_time

    def stop(self) -> None:
        self._add = lambda record: None

    def note(self, kind: str, who: str, what: str) -> None:
        self._add((self._scheduler.now_ns, kind, who, what, ""))

    def sent(self, sender: str, what: str, port: int) -> None:
        self._add((self._scheduler.now_ns, "send", sender, what, f"{sender}#{port}"))

    def delivered(self, actor: str, call: Envelope) -> None:
        self._record("deliver", actor, call)

    def call_started(self, actor: str, call: Envelope) -> None:
        self._record("call", actor, call)
        assert here.proc is not None
        if cost_s := self._call_times.get(call[DETAIL][0], self._call_time_s):
            here.proc.sleep(cost_s, "its call_time to pass")

    def call_finished(self, actor: str, call: Envelope, raised: bool) -> None:
        self._record("raise" if raised else "return", actor, call)

    def actor_ended(self, actor: str, cause: Cause) -> None:
        self.note("end", actor, cause.kind)  # its text may hold paths and addresses

    def proc_exited(self, proc: "SimProc", returncode: int) -> None:
        self.note("exit", proc.name, str(returncode))

    def _record(self, kind: str, actor: str, call: Envelope) -> None:
        call_id = f"{call[SENDER]}#{call[PORT]}"
        self._add((self._scheduler.now_ns, kind, actor, call[DETAIL][0], call_id))
