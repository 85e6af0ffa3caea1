"""A run's chance: one seed, split into streams so that drawing from one never shifts another."""

import hashlib
import random
from collections.abc import Iterable

from monarch.sim._channel import Stays
from monarch.sim._scheduler import nanoseconds


class Choices(Stays):
    def __init__(self, seed: int, schedule: Iterable[tuple[int, float]]) -> None:
        self._seed = seed
        self.jitter = self.stream("latency").random
        self.tie_break = self.stream("ties").random
        self.collectives = self.stream("collectives")
        self.messages = 0
        self.delays_ns = {n: nanoseconds(seconds) for n, seconds in schedule}  # by message

    def number(self, purpose: str) -> int:
        digest = hashlib.blake2b(f"{self._seed} {purpose}".encode(), digest_size=8).digest()
        return int.from_bytes(digest, "little") >> 1

    def stream(self, purpose: str) -> random.Random:
        return random.Random(self.number(purpose))
