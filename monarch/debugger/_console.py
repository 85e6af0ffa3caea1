"""The `monarch_dbg>` console.

It blocks only on its terminal. To wait for ranks it yields, so that the rank that it drives can
run it, on the same thread: see `_reception.py`.
"""

import math
from collections.abc import Callable, Generator
from typing import Final, NamedTuple, TypeVar

from monarch.debugger._parked_ranks import RESUME, ParkedRanks, Pause
from monarch.debugger._selection import BadInput, labels, parse_attach, parse_cast
from monarch.debugger._terminals import Terminal
from monarch.runtime.util import one_line, printable

PROMPT: Final = "monarch_dbg> "
PATIENCE_S: Final = 5.0  # with a rank that may be waiting for one that is parked
HELP: Final = """\
list, l                       show the parked ranks
attach, a [ACTOR] RANK        use pdb on one rank; `detach` comes back here
cast [ACTOR] ranks(SEL) CMD   give a pdb command to many ranks; `attach` shows what it printed
                              SEL is 3 or 1,4 or start:stop:step or gpus=0:4,hosts=(0,2) or *
wait [SECONDS]                let the other ranks run for that long (1 s), then list
continue, c                   clear pdb's breakpoints and resume every rank
quit, q                       leave the console; the ranks stay parked
help, h                       show this
"""
_COLUMNS: Final = ("Actor Name", "Rank", "Coords", "Hostname", "Function", "Line No.")

T = TypeVar("T")


class Wait(NamedTuple):
    until: Callable[[], bool]
    deadline_s: float


Steps = Generator[Wait, None, T]


class Console:
    def __init__(self, ranks: ParkedRanks, terminal: Terminal) -> None:
        self._ranks = ranks
        self._terminal = terminal
        self._known: set[Pause] = set()

    def _write(self, text: str) -> None:
        self._terminal.write(printable(text))

    def enter(self, stays_open: bool) -> Steps[None]:
        """`stays_open`: after `continue`."""
        self._write("The Monarch debugger. Type `help` for its commands.\n")
        self._list()
        yield from self._commands(stays_open, lambda: True)

    def enter_at(self, pause: Pause, also_for_others: bool) -> Steps[None]:
        """For a user who did not ask for a console: it lasts only as long as it is needed."""
        self._known.update(self._ranks.pauses())
        self._write(f"{pause.news()}. This is pdb; `detach` leads to the other ranks.\n")
        try:
            yield from self._attach(pause)
        except EOFError:
            return
        if also_for_others or not pause.ended:
            yield from self._commands(False, lambda: bool(self._ranks.pauses()))

    def _commands(self, stays_open: bool, is_needed: Callable[[], bool]) -> Steps[None]:
        while is_needed():
            self._tell_news()
            try:
                name, arguments = [*self._terminal.read(PROMPT).split(maxsplit=1), "", ""][:2]
                match name, arguments.strip():
                    case "", _:
                        pass
                    case "help" | "h", _:
                        self._write(HELP)
                    case "list" | "l", "":
                        self._list()
                    case "attach" | "a", arguments:
                        yield from self._attach(parse_attach(arguments).among(self._pauses())[0])
                    case "cast", arguments:
                        yield from self._cast(arguments)
                    case "wait", arguments:
                        yield from self._let_run(_seconds(arguments or "1"))
                    case "continue" | "c", "":
                        for pause in self._ranks.pauses():
                            self._ranks.tell(pause, RESUME)
                        if not stays_open:
                            return
                    case "quit" | "q", "":
                        return
                    case "list" | "l" | "continue" | "c" | "quit" | "q", _:
                        raise BadInput(f"`{name}` takes no arguments")
                    case _:
                        raise BadInput(f"there is no command `{name}`; `help` lists them")
            except BadInput as error:
                self._write(f"Error: {one_line(str(error))}\n")
            except EOFError:
                return

    def _pauses(self) -> list[Pause]:
        """A rank may have several threads in pdb; one that is parked comes first."""
        return sorted(self._ranks.pauses(), key=lambda pause: not pause.parked)

    def _tell_news(self) -> None:
        new = [pause for pause in self._ranks.parked() if pause not in self._known]
        self._known = {pause for pause in self._known if not pause.ended}.union(new)
        if new:
            others = f", and {len(new) - 1} more; see `list`" if len(new) > 1 else ""
            self._write(f"{new[0].news()}{others}\n")

    def _list(self) -> None:
        pauses, parked = self._ranks.pauses(), self._ranks.parked()
        self._known.update(parked)
        names = labels([*pauses, *parked])
        rows = [(names[p.report.mesh], *p.report.place[:3], *p.report.place[4:]) for p in parked]
        self._write(_grid([_COLUMNS, *rows]) if rows else "No rank is parked.\n")
        self._name_running(pauses)

    def _name_running(self, pauses: list[Pause]) -> None:
        if running := [str(pause) for pause in pauses if not _at_rest(pause)]:
            self._write(f"Still running a command: {', '.join(running)}\n")

    def _let_run(self, seconds: float) -> Steps[None]:
        self._write(f"Waiting {seconds:g} s.\n")
        yield from self._wait(lambda: False, seconds)
        self._list()

    def _cast(self, arguments: str) -> Steps[None]:
        selection, command = parse_cast(arguments)
        if command == "detach":
            raise BadInput("`detach` is for a rank that you have attached to")
        pauses = selection.among(self._ranks.pauses())
        for pause in pauses:
            self._ranks.tell(pause, command)
        yield from self._wait(lambda: all(map(_at_rest, pauses)), PATIENCE_S)
        self._name_running(pauses)

    def _attach(self, pause: Pause) -> Steps[None]:
        with self._ranks.lock:
            taken, pause.attached = pause.attached, True
        if taken:
            self._write(f"Error: another console is attached to {pause}\n")
            return
        try:
            yield from self._relay(pause)
        finally:
            pause.attached = False
        self._write(f"{pause.last_words or ''}Detached from {pause}.\n")

    def _relay(self, pause: Pause) -> Steps[None]:
        typed_ahead: list[str] = []
        while (yield from self._follow(pause)) and not pause.ended:
            report = pause.report
            if not pause.parked:
                self._write(
                    f"{pause} is still running, and may be waiting for a rank that is parked."
                    " Press Enter to wait on, or type `detach`.\n"
                )
                line = self._terminal.read("(running) ")
            else:
                output, newline, prompt = report.output.rpartition("\n")
                self._write(output + newline)
                if typed_ahead:
                    self._ranks.tell(pause, typed_ahead.pop(0))
                    continue
                line = self._terminal.read(printable(prompt))
                if line.strip() != "detach":
                    self._ranks.tell(pause, line)
                    continue
            if line.strip() == "detach":
                return
            if line.strip():
                typed_ahead.append(line)

    def _follow(self, pause: Pause) -> Steps[bool]:
        """Waits for its next prompt, but not for ever on other ranks. False on an interrupt."""

        def may_be_blocked() -> bool:
            return any(other.parked for other in self._ranks.pauses())

        if not (yield from self._wait(lambda: _at_rest(pause) or may_be_blocked(), math.inf)):
            return False
        return (yield from self._wait(lambda: _at_rest(pause), PATIENCE_S))

    def _wait(self, until: Callable[[], bool], timeout_s: float) -> Steps[bool]:
        terminal = self._terminal
        deadline_s = self._ranks.proc.backend.now() + timeout_s
        yield Wait(lambda: terminal.interrupted or until(), deadline_s)
        return not terminal.interrupted


class Run:
    """A console's steps, under way."""

    def __init__(self, ranks: ParkedRanks, steps: Steps[None]) -> None:
        self.finished = False
        self._ranks = ranks
        self._steps = steps
        self._wait = Wait(lambda: True, math.inf)

    def step(self) -> bool:
        """False if it is waiting, or has finished."""
        if self.finished or not (self._wait.until() or self._left_s() == 0):
            return False
        self.finished = True
        if wait := next(self._steps, None):
            self._wait, self.finished = wait, False
        return True

    def finish(self) -> None:
        ranks = self._ranks
        bell = ranks.proc.backend.doorbell()
        ranks.watchers.append(bell.ring)
        try:
            while not self.finished:
                if not self.step():
                    left_s = self._left_s()
                    if not bell.wait(None if left_s == math.inf else left_s, "a rank in pdb"):
                        self._wait = Wait(lambda: True, math.inf)
        finally:
            ranks.watchers.remove(bell.ring)
            self._steps.close()

    def _left_s(self) -> float:
        return max(0.0, self._wait.deadline_s - self._ranks.proc.backend.now())


def _at_rest(pause: Pause) -> bool:
    return pause.parked or pause.ended


def _seconds(text: str) -> float:
    try:
        if 0 <= float(text) < 1e9:
            return float(text)
    except ValueError:
        pass
    raise BadInput(f"`wait` takes a number of seconds, not {text!r}")


def _grid(rows: list[tuple[object, ...]]) -> str:
    cells = [[one_line(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    rule = "+" + "+".join("-" * (width + 2) for width in widths) + "+"
    lines = ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells]
    return "\n".join([rule, lines[0], rule, *lines[1:], rule, ""])
