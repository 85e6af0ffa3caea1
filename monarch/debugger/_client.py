"""The debugger's actor in the controller, which the program and remote ranks both call."""

import builtins
from typing import Any

from monarch.actor import _backend_choice
from monarch.actor._actor import Actor
from monarch.actor._debugging import debug_client
from monarch.actor._decorators import endpoint
from monarch.actor._singletons import singleton
from monarch.debugger._parked_ranks import Command, ParkedRank, PauseId, Report
from monarch.debugger._reception import Reception
from monarch.debugger._source import controllers_lines
from monarch.runtime.proc import Future, context, resolved
from monarch.runtime.proc.calling import Port


class DebugClient(Actor):
    """There is one in a job, which `debug_client()` returns."""

    def __init__(self) -> None:
        self._reception = _backend_choice.latest().proc.feature(Reception)
        self._ranks = self._reception.ranks

    @endpoint
    def list(self) -> builtins.list[ParkedRank]:
        """The ranks that are parked, by actor name and then by rank."""
        return [pause.report.place for pause in self._ranks.parked()]

    @endpoint(explicit_response_port=True)
    def wait_pending_session(self, reply: Port[None]) -> None:
        """Answers once some rank is parked."""
        ranks = self._ranks

        def check() -> None:
            if ranks.parked():
                ranks.watchers.remove(check)
                ranks.proc.backend.start_thread("wait_pending_session", lambda: reply.send(None))

        with ranks.lock:
            ranks.watchers.append(check)
            check()

    @endpoint(explicit_response_port=True)
    def enter(self, reply: Port[None]) -> None:
        """Runs the console on the controller's standard input, and answers when that is left."""
        self._reception.enter(reply)

    @endpoint(explicit_response_port=True)
    def _monarch_prompt(self, reply: Port[Command], report: Report) -> None:
        self._reception.prompt(report, reply.send)

    @endpoint
    def _monarch_end(self, id: PauseId, last_words: str) -> None:
        self._reception.end(id, last_words)

    @endpoint
    def _monarch_source(self, filename: str) -> builtins.list[str]:
        return controllers_lines(filename)


def client() -> Any:
    return singleton("debug_client", DebugClient)


def local_reception(job: str) -> Reception | None:
    """None if the job's controller is in another process."""
    controller = context.job_roots.get(job)
    return None if controller is None else controller.proc.feature(Reception)


def init_debugging(actors: object = None) -> Future[DebugClient]:
    """`debug_client()`, as a Future. Every actor can be debugged, whichever are named here."""
    return resolved(_backend_choice.latest().proc.backend, debug_client())
