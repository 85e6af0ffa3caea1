"""An agent's part in forwarding output: it sends its procs' lines to the controller.

The agent reads, not the proc, so that output gets out while the GIL is held and after a crash.
A slow controller makes no proc wait. One batch is in flight at a time, and what is over a proc's
allowance meanwhile is counted and dropped, all but its last lines.
"""

import re
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Final, NamedTuple

from monarch.runtime import ids
from monarch.runtime.observe.questions import Answer, Questions
from monarch.runtime.seam import STREAMS, Cancellable, Pipe
from monarch.runtime.transport import Mailbox
from monarch.runtime.util import open_files

STARTED: Final = "started"
LOGGING: Final = "logging"
LINES: Final = "lines"

PERIOD_S: Final = 1.0
PERIOD_LINES_MAX: Final = 1000
PERIOD_BYTES_MAX: Final = 256 << 10
LAST_LINES: Final = 50
LINE_BYTES_MAX: Final = 8 << 10  # a longer one is split
_LAST_LINES_WAIT_S: Final = 0.5
_LINE_END: Final = re.compile(rb"(?<!\r)\r*\n|(?<=[^\r\n])\r+")


class Line(NamedTuple):
    mesh: str
    rank: int
    window_s: float | None
    time: str
    stream: str
    text: str


class Allowance:
    """Cuts one proc's output into lines, and bounds them. It does no I/O."""

    def __init__(self) -> None:
        self.ready: list[tuple[str, str, bytes]] = []  # time, stream, text
        self._last: deque[tuple[str, str, bytes]] = deque(maxlen=LAST_LINES)
        self._lines = self._bytes = self._over = 0
        self._unfinished = dict.fromkeys(STREAMS, ("", b""))
        self._written: set[str] = set()  # streams, in this period

    @property
    def idle(self) -> bool:
        return not (self._lines or any(text for _, text in self._unfinished.values()))

    def feed(self, time: str, stream: str, data: bytes) -> None:
        self._written.add(stream)
        data = self._unfinished[stream][1] + data
        *lines, rest = _LINE_END.split(data) if b"\r" in data else data.split(b"\n")
        if len(rest) > LINE_BYTES_MAX:
            *lines, rest = lines + _pieces(rest)
        self._unfinished[stream] = (time, rest)
        # In a flood most lines are only counted, or the agent would have time for nothing else.
        unseen = slice(max(0, PERIOD_LINES_MAX - self._lines), -LAST_LINES)
        self._over += len(lines[unseen])
        del lines[unseen]
        for line in lines:
            for piece in _pieces(line):
                self._add(time, stream, piece)

    def end_period(self, final: bool = False) -> None:
        for stream, (time, text) in self._unfinished.items():
            if text and (final or stream not in self._written):
                self._unfinished[stream] = ("", b"")
                self._add(time, stream, text)
        if skipped := self._over - len(self._last):
            notice = f"monarch: skipped {skipped} lines, which came too fast to forward"
            self.ready.append((self._last[0][0], "stderr", notice.encode()))
        self.ready += self._last
        self._last.clear()
        self._written.clear()
        self._lines = self._bytes = self._over = 0

    def _add(self, time: str, stream: str, text: bytes) -> None:
        self._lines += 1
        self._bytes += len(text)
        if self._lines <= PERIOD_LINES_MAX and self._bytes <= PERIOD_BYTES_MAX:
            self.ready.append((time, stream, text))
        else:
            self._over += 1
            self._last.append((time, stream, text))


def _pieces(line: bytes) -> list[bytes]:
    if len(line) <= LINE_BYTES_MAX:
        return [line]
    return [line[start : start + LINE_BYTES_MAX] for start in range(0, len(line), LINE_BYTES_MAX)]


class _Tap:
    """It lasts as long as its proc, whose subprocesses may have inherited the pipe."""

    pipe: Pipe

    def __init__(self, proc: str) -> None:
        self.rank = ids.rank_of(proc)
        self.mesh = ""
        self.window_s: float | None = None
        self.allowance = Allowance()
        self.period: Cancellable | None = None


class LogForwarder:
    def __init__(self, mailbox: Mailbox, questions: Questions, pids: dict[str, int]) -> None:
        self._mailbox = mailbox
        self._questions = questions
        self._pids = pids
        self._controller = ""
        self._taps: dict[str, _Tap] = {}
        self._due: dict[_Tap, None] = {}  # those with lines ready
        self._sending = False
        questions.topics[LOGGING] = self._set_options

    def close(self, proc: str, then: Callable[[], None]) -> None:
        """It has exited. Calls back once its last lines are printed, or have had their chance."""
        with self._mailbox.lock:
            if (tap := self._taps.pop(proc, None)) is None:
                return then()
            tap.pipe.close()
            tap.allowance.end_period(final=True)
            self._due[tap] = None
            if tap.period is not None:
                tap.period.cancel()
            batch = {self._controller: (self._take_lines(), True)}
            self._questions.ask(LINES, batch, lambda _: then(), _LAST_LINES_WAIT_S)

    def _set_options(
        self,
        answer: Answer,
        procs: Sequence[str],
        controller: str,
        mesh: str,
        stream: bool,
        window_s: float | None,
        level: int,
    ) -> None:
        """Answers with the problems, if any."""
        problems: list[str] = []

        def tell(started: dict[str, Any]) -> None:
            options = {}
            for proc in filter(self._pids.__contains__, started):
                tap = self._taps.get(proc)
                try:
                    if stream and proc != controller:
                        tap = tap or self._open(proc)
                        tap.mesh, tap.window_s = mesh, window_s
                except OSError as error:
                    problems.append(open_files.shortage(error) or str(error))
                options[proc] = (level, tap and tap.pipe.address, stream)
            self._questions.ask(LOGGING, options, finish)

        def finish(answers: dict[str, Any]) -> None:
            answer([*problems, *filter(None, answers.values())])

        self._controller = controller
        self._questions.ask(STARTED, dict.fromkeys(procs, ()), tell)

    def _open(self, proc: str) -> _Tap:
        tap, backend = _Tap(proc), self._mailbox.backend
        on_output = partial(self._on_output, tap)
        tap.pipe = backend.inspector.open_pipe(backend.job, proc, self._pids[proc], on_output)
        self._taps[proc] = tap
        return tap

    def _on_output(self, tap: _Tap, stream: str, data: bytes) -> None:
        with self._mailbox.lock:
            tap.allowance.feed(self._mailbox.backend.inspector.timestamp(), stream, data)
            self._attend_to(tap)

    def _end_period(self, tap: _Tap) -> None:
        tap.period = None
        if tap not in self._due:  # else the controller is behind, and the allowance stays spent
            tap.allowance.end_period()
        self._attend_to(tap)

    def _attend_to(self, tap: _Tap) -> None:
        if tap.period is None and not tap.allowance.idle:
            tap.period = self._mailbox.call_later(PERIOD_S, partial(self._end_period, tap))
        if tap.allowance.ready:
            self._due[tap] = None
            if not self._sending:
                self._sending = True
                self._mailbox.call_later(0, self._send)

    def _send(self, _: object = None) -> None:
        lines = self._take_lines()
        self._sending = bool(lines)
        if lines:
            self._questions.ask(LINES, {self._controller: (lines, False)}, self._send)

    def _take_lines(self) -> list[Line]:
        lines = []
        for tap in self._due:
            for time, stream, data in tap.allowance.ready:
                text = data.lstrip(b"\r").decode(errors="replace")
                lines.append(Line(tap.mesh, tap.rank, tap.window_s, time, stream, text))
            tap.allowance.ready.clear()
        self._due.clear()
        return lines
