"""The controller's part in forwarding output: it merges like lines, and prints them by rank."""

import contextlib
import re
import sys
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from typing import Any, Final

from monarch.runtime.observe.log_forwarding import Line
from monarch.runtime.observe.questions import Answer
from monarch.runtime.proc import Proc
from monarch.runtime.util import COLOUR, colours_only, one_line

_HELD_LINES_MAX: Final = 100_000  # then the window ends early
_NUMBER: Final = r"(?:(?<![\w.])-)?\d+(?:\.\d+)?(?:e[+-]\d+)?"
_TOKEN: Final = re.compile(f"({COLOUR}|{_NUMBER})")  # the digits of a colour are no number


def rank_list(ranks: Iterable[int]) -> str:
    """Such as "0-3,7"."""
    runs: list[list[int]] = []
    for rank in sorted(set(ranks)):
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def merge(lines: Iterable[Line]) -> list[list[Line]]:
    """Lines are alike if only their numbers differ. A rank's nth of a kind meets others' nth."""
    groups: dict[object, list[Line]] = {}
    seen: Counter[object] = Counter()
    for line in lines:
        parts = _TOKEN.split(line.text)
        colours = (token if token.endswith("m") else "" for token in parts[1::2])
        kind = (line.mesh, line.stream, *parts[::2], *colours)
        seen[kind, line.rank] += 1
        groups.setdefault((kind, seen[kind, line.rank]), []).append(line)
    return list(groups.values())


def render(group: Sequence[Line]) -> str:
    """Numbers that differ show as their range."""
    first, parts = group[0], []
    for forms in zip(*(_TOKEN.split(line.text) for line in group), strict=True):
        same = len(set(forms)) == 1
        parts.append(forms[0] if same else f"{{{min(forms, key=float)}..{max(forms, key=float)}}}")
    return f"[{first.time} {first.mesh} {rank_list(line.rank for line in group)}] {''.join(parts)}"


class LogPrinter:
    """Prints on a thread of its own, since a terminal or a pipe may block."""

    def __init__(self, proc: Proc) -> None:
        self._backend = proc.backend
        self._mailbox = proc.mailbox
        self._batches: deque[tuple[Answer, Sequence[Any], bool]] = deque()
        self._held: list[Line] = []
        self._due_s = 0.0
        self._bell = proc.backend.doorbell()
        self._started = False
        proc.mailbox.on_gone.append(lambda *_: self._bell.ring())  # the job may have ended

    def accept(self, answer: Answer, lines: Sequence[Any], flush: bool) -> None:
        self._batches.append((answer, lines, flush))
        self._bell.ring()
        if not self._started:
            try:
                self._backend.start_thread("logs", self._run)
                self._started = True
            except RuntimeError:  # the interpreter is exiting
                self._print_batches()

    def _run(self) -> None:
        try:
            while not self._mailbox.fate(self._mailbox.id):
                self._print_batches()
                left_s = max(0.0, self._due_s - self._backend.now()) if self._held else None
                self._bell.wait(left_s, None)
                if self._backend.now() >= self._due_s - 1e-6:
                    self._flush()
        finally:
            self._flush()  # a simulation that fails gives no other chance

    def _print_batches(self) -> None:
        while self._batches:
            answer, lines, flush = self._batches.popleft()
            for line in map(Line._make, lines):
                line = line._replace(mesh=one_line(line.mesh), text=colours_only(line.text))
                if line.window_s is None:
                    _print([line])
                else:
                    due_s = self._backend.now() + line.window_s
                    self._due_s = min(self._due_s, due_s) if self._held else due_s
                    self._held.append(line)
            if flush or len(self._held) > _HELD_LINES_MAX:
                self._flush()
            answer(None)

    def _flush(self) -> None:
        held, self._held = self._held, []
        for group in merge(held):
            _print(group)


def _print(group: Sequence[Line]) -> None:
    stream = getattr(sys, group[0].stream)
    encoding = getattr(stream, "encoding", None) or "utf-8"
    with contextlib.suppress(OSError, ValueError, AttributeError):  # it is closed, or None
        stream.write(f"{render(group)}\n".encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
