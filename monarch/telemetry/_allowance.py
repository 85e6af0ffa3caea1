"""How many rows may be kept, so that a flood is sampled."""

from typing import Final

# Raised calls have an allowance of their own, so that those which return cannot crowd them out.
RAISED_CALLS: Final = "raised calls"
SAMPLED: Final = ("sent_messages", "messages", "spans", "events", RAISED_CALLS)


class Allowance:
    """A token bucket. Its counts may be off by a few if threads race."""

    __slots__ = ("_burst", "_per_s", "_refilled_us", "left", "skipped")

    def __init__(self, per_s: int, burst: int) -> None:
        self.left: float = burst
        self.skipped = 0
        self._per_s = per_s
        self._burst = burst
        self._refilled_us = 0

    def take(self) -> bool:
        if self.left < 1:
            self.skipped += 1
            return False
        self.left -= 1
        return True

    def refill(self, now_us: int) -> int:
        """Returns how many were skipped since the last time."""
        earned = max(0, now_us - self._refilled_us) * self._per_s / 1e6
        self.left, self._refilled_us = min(self._burst, self.left + earned), now_us
        skipped = self.skipped
        self.skipped -= skipped
        return skipped
