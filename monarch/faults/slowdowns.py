"""How long work takes under `Slow` faults, each of which ends when it ends."""

import math
from collections.abc import Iterable


def stretch(seconds: float, slowdowns: Iterable[tuple[float, float]]) -> float:
    """The time that so many seconds of work take. Each slowdown is a factor and its seconds left.

    Where several overlap, the largest factor holds.
    """
    taken_s = 0.0
    for factor, left_s in sorted(slowdowns, reverse=True):
        span_s = max(0.0, left_s - taken_s)
        if math.isinf(span_s) or seconds * factor <= span_s:
            return taken_s + seconds * factor
        taken_s, seconds = taken_s + span_s, seconds - span_s / factor
    return taken_s + seconds
