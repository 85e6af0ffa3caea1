"""Which values a failure has reached.

Ranks report only the op that raised. The controller keeps what each op read and wrote until
every rank has passed it, and follows the data through that record if, and only if, one did raise.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from traceback import FrameSummary
from typing import Any, Final

from monarch.runtime.proc.pickling import Serializer
from monarch.tensor_engine import _stacks
from monarch.tensor_engine._errors import RemoteException
from monarch.tensor_engine._wire.commands import ErrorReport

_UNSEEN_KEPT_MAX: Final = 64


class OpFailure:
    stack: _stacks.Stack = []  # noqa: RUF012
    seen = False

    def __init__(self, report: ErrorReport) -> None:
        self.report = report

    def exception(self, serializer: Serializer) -> RemoteException:
        self.seen = True
        report = self.report
        # Code that was sent by value has its source here, and not on the rank.
        theirs = [
            FrameSummary(it.path, it.line_number, it.function, line=it.text or None)
            for it in report.frames
        ]
        original = serializer.loads_error(report.error).exception
        ours = _stacks.frames(self.stack)
        return RemoteException(report.seq, original, ours, theirs, report.actor, report.rank)


class Fate:
    """Whether a value has failed, as far as the ops that all ranks have passed go."""

    failure: OpFailure | None = None


# seq, the stack (or, for a replay, stacks by original seq), what it read, what it wrote
Entry = tuple[int, Any, Sequence[Fate], Sequence[Fate]]


class History:
    def __init__(self) -> None:
        self.newest: list[Entry] = []
        self.unseen: list[OpFailure] = []
        self._windows: deque[list[Entry]] = deque([self.newest])
        self._failures: dict[int, OpFailure] = {}
        self._has_failed = False

    def close_window(self) -> None:
        self.newest = []
        self._windows.append(self.newest)

    def learn(self, reports: Iterable[ErrorReport]) -> None:
        for report in reports:
            known = self._failures.get(report.seq)
            if known is None or (
                not known.seen and _precedence(report) < _precedence(known.report)
            ):
                self._failures[report.seq] = OpFailure(report)
                self._has_failed = True

    def retire_window(self) -> None:
        """Every rank has passed the oldest, and `learn` has had their reports."""
        window = self._windows.popleft()
        if not self._has_failed:
            return
        for fate, failure in self._follow(window).items():
            fate.failure = failure
        own = [self._failures[seq] for seq, _, _, _ in window if seq in self._failures]
        self.unseen = [it for it in self.unseen + own if not it.seen][:_UNSEEN_KEPT_MAX]
        if self._failures:
            live = {seq for later in self._windows for seq, _, _, _ in later}
            self._failures = {seq: it for seq, it in self._failures.items() if seq in live}

    def failure_of(self, fate: Fate) -> OpFailure | None:
        """For a value that is written once, by an op that all ranks have passed."""
        if not self._has_failed:
            return None
        entries = (entry for window in self._windows for entry in window)
        return self._follow(entries).get(fate, fate.failure)

    def stack_of(self, seq: int) -> _stacks.Stack:
        """Where a command was issued, if some rank may not have passed it yet."""
        for its_seq, stack, _, _ in (entry for window in self._windows for entry in window):
            if found := stack.get(seq) if isinstance(stack, dict) else its_seq == seq and stack:
                return list(found)
        return []

    def _follow(self, entries: Iterable[Entry]) -> dict[Fate, OpFailure]:
        reached: dict[Fate, OpFailure] = {}
        for seq, stack, reads, writes in entries:
            causes = [it for fate in reads if (it := reached.get(fate, fate.failure))]
            if own := self._failures.get(seq):
                own.stack = stack if isinstance(stack, list) else stack[own.report.original_seq]
                own.seen |= bool(causes)  # it ran on another failure's leavings
                causes.append(own)
            if causes:
                reached.update(dict.fromkeys(writes, min(causes, key=lambda it: it.report.seq)))
        return reached


def _precedence(report: ErrorReport) -> tuple[int, int]:
    """Of the reports for one seq, users see that of the earliest op and the lowest rank."""
    return report.original_seq, report.rank
