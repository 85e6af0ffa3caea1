"""What the controller does when a rank parks: it brings the user and that rank together.

A job with a control server prints how to attach. One without, which is a simulation, opens a
console on this terminal. The parked rank runs that console itself, between pdb's commands, so that
a breakpoint takes no event, no time and no random choice from the run. Only once a rank is left
parked while the others go on does the console get a thread.
"""

import contextvars
from collections.abc import Callable
from typing import Final

from monarch.debugger import _server
from monarch.debugger._console import Console, Run
from monarch.debugger._parked_ranks import Command, ParkedRanks, Pause, PauseId, Report
from monarch.debugger._terminals import OwnTerminal, is_interactive
from monarch.runtime.proc import Proc, context
from monarch.runtime.proc.calling import Port
from monarch.runtime.util import report as tell_user

_FROM_THE_PROGRAM: Final = "debug_client().enter.call_one().get()"


class Reception:
    def __init__(self, proc: Proc) -> None:
        self.ranks = proc.feature(ParkedRanks)
        self.has_client = False  # then the program says when the console opens
        self.relays = 0  # waits that will attach to a remote function themselves
        self._proc = proc
        self._terminal = OwnTerminal()
        self._consoles = 0  # on that terminal
        self._unasked: Run | None = None  # the console that a rank is running
        self._offered: set[Pause] = set()
        self._command: str | None = None
        proc.backend.last_resort = self._offer_at_dead_end

    @property
    def opens_unasked(self) -> bool:
        return self._proc.backend.control_server is None and not self.has_client

    def prompt(self, report: Report, answer: Callable[[Command], None]) -> None:
        pause, is_new = self.ranks.prompt(report, answer)
        if self._consoles:
            return
        if self._unasked is not None or (self.opens_unasked and not self._terminal.exhausted):
            self._as_controller(lambda: self._run_unasked(pause))
        elif is_new and not (report.relayed and self.relays) and self._is_first_of_its_kind(pause):
            self._as_controller(lambda: self.announce(pause))

    def watch(self, proc: str) -> None:
        """So that its ranks leave the list if it dies while they are parked."""
        with self.ranks.lock:
            self._proc.mailbox.watch(proc)

    def end(self, id: PauseId, last_words: str) -> None:
        self.ranks.end(id, last_words)
        if self._unasked is not None:
            self._as_controller(lambda: self._run_unasked(None))

    def enter(self, reply: Port[None] | None) -> None:
        console = Console(self.ranks, self._terminal)
        self._finish_on_thread(Run(self.ranks, console.enter(stays_open=False)), reply)

    def relay(self, pause: Pause) -> None:
        console = Console(self.ranks, self._terminal)
        self._count_console(1)
        self._finish(Run(self.ranks, console.enter_at(pause, also_for_others=False)))

    def announce(self, pause: Pause) -> None:
        tell_user(f"monarch: {pause.news()}. {self._how_to_attach()}")

    def _is_first_of_its_kind(self, pause: Pause) -> bool:
        def kind(pause: Pause) -> object:
            return pause.report.mesh, pause.report.error is None

        alike = (p for p in self.ranks.pauses() if p.parked and kind(p) == kind(pause))
        return next(alike, None) is pause

    def _how_to_attach(self) -> str:
        server = self._proc.backend.control_server
        if server is None:
            return f"To attach, the program can call {_FROM_THE_PROGRAM}"
        try:
            self._command = self._command or _server.open_port(server)
        except (OSError, ValueError) as error:
            return (
                f"`monarch debug` cannot attach: {error}. The program can call {_FROM_THE_PROGRAM}"
            )
        return f"To attach, run this in another terminal: {self._command}"

    def _run_unasked(self, pause: Pause | None) -> None:
        """Runs the console until it must wait. With no rank parked, the next to report goes on."""
        run, self._unasked = self._unasked, None
        if run is None:
            assert pause is not None
            console = Console(self.ranks, self._terminal)
            run = Run(self.ranks, console.enter_at(pause, also_for_others=True))
        while run.step():
            pass
        if run.finished:
            return
        if self.ranks.parked():
            self._finish_on_thread(run)
        else:
            self._unasked = run

    def _offer_at_dead_end(self) -> bool:
        parked = set(self.ranks.parked())
        if self._consoles or parked <= self._offered or not is_interactive():
            return False
        self._terminal.write("The simulation cannot go on while ranks are parked.\n")
        self.enter(None)
        return True

    def _finish_on_thread(self, run: Run, reply: Port[None] | None = None) -> None:
        def body() -> None:
            try:
                self._finish(run)
            except Exception as error:  # the terminal is broken, say
                if reply is None:
                    raise
                reply.exception(error)
            else:
                if reply is not None:
                    reply.send(None)

        self._count_console(1)
        self._proc.backend.start_thread("monarch_dbg", lambda: self._as_controller(body))

    def _finish(self, run: Run) -> None:
        try:
            run.finish()
        finally:
            self._count_console(-1)
        self._offered = set(parked := self.ranks.parked())
        if parked and not self._command and self._proc.backend.control_server is not None:
            self.announce(parked[0])

    def _count_console(self, change: int) -> None:
        with self.ranks.lock:
            self._consoles += change

    def _as_controller(self, function: Callable[[], None]) -> None:
        scope = contextvars.Context()
        scope.run(context.instance_var.set, self._proc.root)
        scope.run(function)
