"""A rank's way to the controller: plain calls within one process, and else messages."""

from typing import Final

from monarch.debugger._client import client, local_reception
from monarch.debugger._parked_ranks import Command, PauseId, Report
from monarch.debugger._reception import Reception
from monarch.debugger._source import controllers_lines
from monarch.runtime.errors import SupervisionError
from monarch.runtime.proc import Future, Promise, on_done
from monarch.runtime.proc.serving import Cell

_REASON: Final = "a command from the debugger's console"


def open_line(actor: Cell) -> "DirectLine | RemoteLine":
    reception = actor.proc.backend.borrow(local_reception, actor.proc.job)
    return RemoteLine(actor) if reception is None else DirectLine(actor, reception)


class DirectLine:
    def __init__(self, actor: Cell, reception: Reception) -> None:
        self._actor = actor
        self._reception = reception

    def prompt(self, report: Report) -> Command:
        actor = self._actor
        answer: Promise[Command] = Promise(actor.proc.backend, _REASON)

        def resolve(command: Command) -> None:
            with actor.proc.mailbox.lock:
                answer.resolve(lambda: command)

        _require_running(actor)
        self._reception.prompt(report, resolve)
        if not answer._ready():
            self._reception.watch(actor.proc.id)
        _wait(actor, answer)
        return answer.get()

    def end(self, id: PauseId, last_words: str) -> None:
        self._reception.end(id, last_words)

    def source(self, filename: str) -> list[str]:
        return controllers_lines(filename)


class RemoteLine:
    def __init__(self, actor: Cell) -> None:
        self._actor = actor
        self._client = client()

    def prompt(self, report: Report) -> Command:
        _require_running(self._actor)
        answer: Future[Command] = self._client._monarch_prompt.call_one(report)
        _wait(self._actor, answer)
        return answer.get()

    def end(self, id: PauseId, last_words: str) -> None:
        self._client._monarch_end.call_one(id, last_words)

    def source(self, filename: str) -> list[str]:
        answer: Future[list[str]] = self._client._monarch_source.call_one(filename)
        _wait(self._actor, answer)
        return answer.get()


def _wait(actor: Cell, answer: Future[object]) -> None:
    """Blocks the actor's whole thread, as pdb does, but does not hold up a stop."""
    bell = actor.proc.backend.doorbell()
    with actor.proc.mailbox.lock:
        on_done(answer, bell.ring)
        actor.on_ending.append(bell.ring)
    try:
        while not answer._ready():
            _require_running(actor)
            bell.wait(None, _REASON)
    finally:
        actor.on_ending.remove(bell.ring)


def _require_running(actor: Cell) -> None:
    if actor.ending is not None:
        raise SupervisionError(f"{actor} was at a breakpoint when it ended: {actor.ending.summary}")
