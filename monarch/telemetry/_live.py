"""What only a running controller can say: an actor's stacks, and the tree of the job."""

import linecache
from typing import Any, Final, Protocol

from monarch.actor._status import TIMEOUT_S, Survey
from monarch.runtime import ids
from monarch.runtime.proc import Proc, context
from monarch.runtime.roster import ProcRoster, Roster, one_rank
from monarch.runtime.seam import Visit, services

SERVICE: Final = "telemetry"


class Unavailable(Exception):
    """Its text says why, for the page."""


class Live(Protocol):
    def stacks(self, member: str, proc: str) -> Any: ...

    def tree(self) -> Any: ...


class Local:
    """In the controller's own process."""

    def __init__(self, proc: Proc) -> None:
        self._proc = proc

    def stacks(self, member: str, proc: str) -> Any:
        procs, rank = ProcRoster.of_one(self._proc.job, "", proc), ids.rank_of(proc)
        survey = Survey(self._proc, True, TIMEOUT_S)
        if member == proc:
            status = survey.of_procs(procs, [rank]).get()
        else:
            roster = Roster(procs, one_rank(rank), "", member.rpartition("[")[0])
            status = survey.of_actors(roster, [rank]).get()
        seen = status.procs[0]
        stacks = [
            {
                "thread": group.thread if group.kind == "proc" or group.thread else "its thread",
                "waits_for": group.waits_for,
                "frames": [
                    [*frame, linecache.getline(frame.filename, frame.line).strip()]
                    for frame in group.frames
                ],
            }
            for group in sorted(status.stacks, key=lambda group: group.kind)
        ]
        return {"state": seen.state, "detail": seen.detail, "stacks": stacks}

    def tree(self) -> Any:
        status = Survey(self._proc, False, TIMEOUT_S).of_job().get()
        return {"hosts": _plain(status.hosts)}


def _plain(value: Any) -> Any:
    if hasattr(value, "_asdict"):
        return {key: _plain(it) for key, it in value._asdict().items()}
    if hasattr(value, "keys"):  # a Point
        return dict(value)
    return [*map(_plain, value)] if isinstance(value, tuple) else value


def offer_to_commands() -> None:
    services[SERVICE] = _serve


def _serve(visit: Visit) -> None:
    controller = context.running()
    assert controller is not None
    question, *arguments = visit.receive()
    local = Local(controller.proc)
    visit.send(local.stacks(*arguments) if question == "stacks" else local.tree())
