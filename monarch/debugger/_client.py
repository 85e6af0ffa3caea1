"""The debugger's actor in the controller, which the program and remote ranks both call."""

import builtins
from typing import Any

from monarch._public import public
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


@public("monarch.debugger")
class DebugClient(Actor):
    """The actor through which a program lists the ranks that are parked at breakpoints, and opens a
    console on them. A job has one, which `monarch.actor.debug_client()` returns.
    """

    def __init__(self) -> None:
        self._reception = _backend_choice.latest().proc.feature(Reception)
        self._ranks = self._reception.ranks

    @endpoint
    def list(self) -> builtins.list[ParkedRank]:
        """Returns a `ParkedRank` for each rank that waits in pdb, by actor name and rank."""
        return [pause.report.place for pause in self._ranks.parked()]

    @endpoint(explicit_response_port=True)
    def wait_pending_session(self, reply: Port[None]) -> None:
        """Waits until some rank is parked in pdb.

        Call it with no arguments, as `wait_pending_session.call_one()`; Monarch supplies `reply`.
        """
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
        """Runs the debugger's console on the controller's standard input, until the user leaves it.

        Call it with no arguments, as `enter.call_one()`; Monarch supplies `reply`.
        """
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
    """Returns a Future of the job's `DebugClient`. It is the older form of `debug_client()`.

    Args:
        actors: Ignored, since every actor can be debugged.
    """
    return resolved(_backend_choice.latest().proc.backend, debug_client())
