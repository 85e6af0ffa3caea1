"""Which ranks of a mesh hold up the rest. Each is judged against its peers alone."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Final, NamedTuple

SLOW_RATIO: Final = 1.5
SLOW_BY_US: Final = 10_000
CALLS_MIN: Final = 3
STUCK_RATIO: Final = 3
STUCK_BY_US: Final = 3_000_000  # well beyond the time that news of a call's end takes


class Straggler(NamedTuple):
    rank: int
    why: str  # slow, stuck or absent
    kind: str  # call or span
    name: str
    its_us: int
    usual_us: int


def usual(times: Mapping[int, int]) -> int:
    """The lower median, so that of two ranks the slower is judged by the faster."""
    return statistics.median_low(times.values()) if times else 0


def slow(kind: str, name: str, recent: Mapping[int, int]) -> Iterator[Straggler]:
    """`recent` has the moving average of each rank that has had enough calls."""
    usual_us = usual(recent)
    limit_us = max(usual_us * SLOW_RATIO, usual_us + SLOW_BY_US)
    for rank, its_us in recent.items():
        if its_us > limit_us:
            yield Straggler(rank, "slow", kind, name, its_us, usual_us)


def stuck(
    running: Mapping[int, tuple[str, int] | None], usual_us: Mapping[str, int]
) -> Iterator[Straggler]:
    """`running` has, for each live rank, the endpoint that it is in and for how long.

    If a few are in an overdue call, they are stuck. If most are, they probably wait for the rest in
    a collective.
    """
    overdue: defaultdict[str, dict[int, int]] = defaultdict(dict)
    for rank, call in running.items():
        if call and call[0] in usual_us and call[1] > STUCK_RATIO * usual_us[call[0]] + STUCK_BY_US:
            overdue[call[0]][rank] = call[1]
    for name, ages in overdue.items():
        if 2 * len(ages) <= len(running) or len(running) == 1:
            for rank, age_us in ages.items():
                yield Straggler(rank, "stuck", "call", name, age_us, usual_us[name])
        else:
            waited_us = usual(ages)
            for rank, call in running.items():
                if call is None or call[0] != name:
                    yield Straggler(rank, "absent", "call", name, waited_us, usual_us[name])
