"""What a search says that it tested."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Final, NamedTuple

from monarch._public import public
from monarch.faults.kinds import AtCollective, AtMessage, AtStep, AtWrite, Fault, InCall, Trigger
from monarch.runtime.util import printable
from monarch.sim._lines import Line
from monarch.sim._search.source import Source, UnrunLine
from monarch.sim._search.space import Space
from monarch.sim._search.trial import Outcome

_LINES_SHOWN_MAX: Final = 20
_PLACES: Final[dict[type, str]] = {
    AtStep: "at a step",
    AtCollective: "at a collective",
    AtMessage: "at a message",
}


class _Counts(NamedTuple):
    runs: int
    faults_planned: int
    faults_fired: int


class Report(_Counts):
    """What a search covered, as `explore` returns it. Print it to see all of this.

    Attributes:
        runs: The number of runs, including the first, which has no faults.
        faults_planned: The number of faults in all their plans.
        faults_fired: The number that struck. A fault misses if its moment never comes.
        faults_by_kind: How many struck, by the name of each class that was searched.
        faults_by_place: How many struck, by where: "in save()", "at a step" and so on.
        unrun: The stretches of your `except`, `finally` and `__supervise__` code that never ran,
            each with `path`, `line`, `block` and `text`.
        sometimes: In how many runs each state that `sometimes` marks was reached.
        untorn: The names of the files that a library wrote out of the simulator's sight, and that
            no fault could therefore damage.
    """

    faults_by_kind: Mapping[str, int] = MappingProxyType({})
    faults_by_place: Mapping[str, int] = MappingProxyType({})
    unrun: Sequence[UnrunLine] = ()
    sometimes: Mapping[str, int] = MappingProxyType({})
    untorn: Sequence[str] = ()

    @property
    def fired_share(self) -> float:
        """The fraction of the planned faults that struck, or 0 if none were planned."""
        return self.faults_fired / self.faults_planned if self.faults_planned else 0.0

    def _headline(self) -> str:
        fired = (
            f"{self.faults_fired} of {self.faults_planned} faults fired ({self.fired_share:.0%})"
        )
        return f"{self.runs} run{'s' * (self.runs != 1)}; {fired}"

    def __str__(self) -> str:
        lines = [self._headline()]
        tables = {
            "Faults by kind": self.faults_by_kind,
            "Faults by place": self.faults_by_place,
            "Runs that reached each state": self.sometimes,
        }
        for title, counts in tables.items():
            if counts:
                lines.append(f"{title}: {', '.join(f'{key} {n}' for key, n in counts.items())}")
        if self.untorn:
            lines.append(f"Written out of sight, so never torn: {', '.join(self.untorn)}")
        if self.unrun:
            lines.append("Recovery code that never ran:")
            for path, number, block, text in self.unrun[:_LINES_SHOWN_MAX]:
                short = path.removeprefix(os.getcwd() + os.sep)
                lines.append(f"  {short}:{number}, in {block}: {text}")
        if (more := len(self.unrun) - _LINES_SHOWN_MAX) > 0:
            lines.append(f"  and {more} more")
        return printable("\n".join(lines))


@public("monarch.sim")
class Inconclusive(AssertionError):
    """The error that `explore` raises when no run failed, but the search did not test what it was
    asked to: no fault struck, or a state that `sometimes` marks was never reached.

    Attributes:
        report: What the search did cover.
    """

    def __init__(self, why: str, report: Report) -> None:
        super().__init__(why, report)
        self.report = report

    def __str__(self) -> str:
        return f"{printable(self.args[0])}\nThe search took {self.report}"


def place_of(trigger: Trigger) -> str:
    if isinstance(trigger, InCall):
        return f"in {trigger.endpoint}()"
    if isinstance(trigger, AtWrite):
        return f"at a write to {trigger.pattern}"
    return _PLACES.get(type(trigger), "at a time")


class Tally:
    """Adds up the outcomes of a search's runs."""

    def __init__(self, space: Space) -> None:
        self.runs = self.planned = 0
        self.written_elsewhere: str | None = None
        self.last_miss: str | None = None
        self._by_kind = Counter({kind.__name__: 0 for kind in space.kinds if space.max_faults})
        places = (place_of(InCall(endpoint)) for _, _, endpoint in space.profile.calls)
        self._by_place = Counter(dict.fromkeys(places if space.max_faults else (), 0))
        self._lines: set[tuple[Line, bool]] = set()
        self._marks: Counter[str] = Counter()
        self._untorn: set[str] = set()

    def add(self, planned: Iterable[object], outcome: Outcome) -> None:
        self.runs += 1
        self.planned += len(list(planned))
        self.written_elsewhere = self.written_elsewhere or outcome.written_elsewhere
        self.last_miss = outcome.miss or self.last_miss
        fired: list[Fault] = outcome.fired
        self._by_kind.update(type(fault).__name__ for fault in fired)
        self._by_place.update(place_of(fault.at) for fault in fired)
        self._lines.update(outcome.lines)
        self._marks.update({name: int(is_reached) for name, is_reached in outcome.marks.items()})
        self._untorn.update(outcome.written_unseen)

    def report(self) -> Report:
        report = Report(self.runs, self.planned, self._by_kind.total())
        source = Source(self._lines)
        report.faults_by_kind = dict(self._by_kind.most_common())
        report.faults_by_place = dict(self._by_place.most_common())
        report.unrun = source.unrun()
        report.sometimes = dict.fromkeys(source.marks(), 0) | self._marks
        report.untorn = sorted(self._untorn)
        return report
