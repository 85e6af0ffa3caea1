"""The controller's record of the ranks that are in pdb, which ranks and consoles both work on.

A rank reports each time that pdb wants a line, and waits for the answer. The mailbox's lock guards
everything here.
"""

from collections import deque
from collections.abc import Callable
from typing import Final, NamedTuple

from monarch._public import public
from monarch.runtime import ids
from monarch.runtime.errors import Cause
from monarch.runtime.proc import Proc
from monarch.runtime.util import one_line

RESUME: Final = None  # in place of a line for pdb: clear your breakpoints and go on

Command = str | None
PauseId = tuple[str, int]  # the proc, and a number of its choosing


class _Fields(NamedTuple):
    rank: int
    coords: dict[str, int]
    hostname: str
    actor_id: str
    function: str
    lineno: int


@public("monarch.debugger")
class ParkedRank(_Fields):
    """A record of one rank that is waiting in pdb, as `DebugClient.list` gives it.

    Attributes:
        rank: The actor's rank in the mesh that it was spawned in.
        coords: Its index along each dimension of that mesh.
        hostname: The name of its machine.
        actor_id: Its unique id.
        function: The module and name of the function that it has stopped in.
        lineno: The number of the line that it has stopped at.
        actor_name: The name that was given to `spawn`. This one is not an item of the tuple.
    """

    actor_name: str


class Report(NamedTuple):
    id: PauseId
    mesh: str  # unlike the actor's name, unique in the job
    place: ParkedRank
    filename: str
    output: str  # since the last command, up to and including the prompt
    error: str | None  # what was raised, in a post-mortem
    called_breakpoint: bool  # since its last report
    relayed: bool  # it runs a remote function


class Pause:
    """One rank's stay in pdb: parked at a prompt, or running a command."""

    def __init__(self, report: Report) -> None:
        self.report = report
        self.answer: Callable[[Command], None] | None = None
        self.commands: deque[Command] = deque()
        self.attached = False
        self.last_words: str | None = None

    @property
    def parked(self) -> bool:
        return self.answer is not None

    @property
    def ended(self) -> bool:
        return self.last_words is not None

    def __str__(self) -> str:
        return f"{one_line(self.report.place.actor_name)} rank {self.report.place.rank}"

    def news(self) -> str:
        report = self.report
        why = "is parked" if report.error is None else f"raised {report.error}, and is parked"
        place = f"{report.place.function} ({report.filename}:{report.place.lineno})"
        return one_line(f"{self} {why} in {place}")


class ParkedRanks:
    """Every rank that is in pdb, with the commands that wait for it."""

    def __init__(self, proc: Proc) -> None:
        self.proc = proc
        self.lock = proc.mailbox.lock
        self.watchers: list[Callable[[], None]] = []  # told of each change, under the lock
        self._pauses: dict[PauseId, Pause] = {}
        proc.mailbox.on_gone.append(self._on_gone)

    def pauses(self) -> list[Pause]:
        """In order of arrival."""
        with self.lock:
            return list(self._pauses.values())

    def parked(self) -> list[Pause]:
        """In the order in which they are listed."""
        parked = [pause for pause in self.pauses() if pause.parked]
        return sorted(parked, key=lambda p: (p.report.place.actor_name, p.report.place.rank))

    def prompt(self, report: Report, answer: Callable[[Command], None]) -> tuple[Pause, bool]:
        """Also says whether this begins the pause."""
        with self.lock:
            is_new = report.id not in self._pauses
            pause = self._pauses.setdefault(report.id, Pause(report))
            pause.report, pause.answer = report, answer
            if report.called_breakpoint and RESUME in pause.commands:
                pause.commands.clear()  # that was not meant for this breakpoint
            if cause := self.proc.mailbox.fate(report.id[0]):
                self._on_gone(report.id[0], cause)
        self._pass_on(pause)
        return pause, is_new

    def tell(self, pause: Pause, command: Command) -> None:
        """A rank that is running gets it at its next prompt."""
        with self.lock:
            pause.commands.append(command)
        self._pass_on(pause)

    def end(self, id: PauseId, last_words: str) -> None:
        with self.lock:
            if pause := self._pauses.pop(id, None):
                pause.answer, pause.last_words = None, last_words
                self.changed()

    def changed(self) -> None:
        with self.lock:
            for watcher in self.watchers.copy():
                watcher()

    def _pass_on(self, pause: Pause) -> None:
        with self.lock:
            answer = pause.answer if pause.commands else None
            if answer is not None:
                pause.answer, command = None, pause.commands.popleft()
            self.changed()
        if answer is not None:
            answer(command)

    def _on_gone(self, id: str, cause: Cause) -> None:
        for pause in self.pauses():
            if ids.contains(id, pause.report.id[0]):
                self.end(pause.report.id, f"{pause} is gone: {cause.summary}\n")
