"""A run's chance: one seed, split into streams so that drawing from one never shifts another."""

import hashlib
import random


class Choices:
    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._latency = self.stream("latency").random
        self.tie_break = self.stream("ties").random

    def number(self, purpose: str) -> int:
        digest = hashlib.blake2b(f"{self._seed} {purpose}".encode(), digest_size=8).digest()
        return int.from_bytes(digest, "little") >> 1

    def stream(self, purpose: str) -> random.Random:
        return random.Random(self.number(purpose))

    def delay(self, jitter_ns: int) -> int:
        return int(self._latency() * jitter_ns)
