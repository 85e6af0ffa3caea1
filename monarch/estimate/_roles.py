"""Which ranks must run: one for each role. Each attempt at the job tells more about that.

It starts with the first rank and the last. A rank that one of those sends to or receives from has a
role of its own, as a pipeline's stage has, and so must run too. Where nothing is sent, the first
and the last should do the same work. If they do not, it looks at some of those between.
"""

import itertools
import math
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Final

from monarch.estimate._result import EstimateError, RankEstimate

if TYPE_CHECKING:
    from monarch.sim._torch.sample import Sample

LIVE_MAX: Final = 32
_ALIKE: Final = 0.05
_TRIFLE_S: Final = 2e-4
_TRIFLE_BYTES: Final = 2**22


class Roles:
    def __init__(self, world_size: int, chosen: Collection[int] | None) -> None:
        self.note: str | None = None
        self._size = world_size
        self._is_chosen = chosen is not None
        self._seeds = {0, world_size - 1} if chosen is None else {0, *chosen}  # 0 serves the store
        self._needs: dict[int, set[int]] = {}
        self._groups: dict[int, set[tuple[int, ...]]] = {}
        self._kinds = 1  # how many unlike ranks it had seen before the last attempt
        self.live = sorted(self._seeds)

    @property
    def checks(self) -> set[int]:
        """The ranks that run only to show that they are like another."""
        if self._is_chosen:
            return set()
        return self._seeds - {0}.union(*self._needs.values())

    def drop_checks(self, problem: str) -> None:
        """A sample of a dataset may have nothing for the last rank, which is no reason to fail."""
        self.note = (
            f"A rank that ran as a check failed, so the rest are assumed to be alike: {problem}"
        )
        self._seeds, self._is_chosen, self.live = {0}, True, [0]

    def add_needed(self, sample: "Sample") -> bool:
        """Whether the attempt lacked a rank, and so must be made again."""
        for rank, others in sample.needs.items():
            self._needs.setdefault(rank, set()).update(others)
        self._groups |= sample.transfer_groups
        if all(others <= set(self.live) for others in sample.needs.values()):
            return False
        if 0 in self._groups and not self._is_chosen:
            self._seeds = {0}  # the last rank is in another pipeline like the first's, or in this
        needed, fresh = set[int](), self._seeds
        while fresh:
            needed |= fresh
            fresh = {other for rank in fresh for other in self._needs.get(rank, ())} - needed
        if len(needed) > LIVE_MAX or self._is_a_long_ring():
            raise EstimateError(
                f"more than {LIVE_MAX} ranks would have to run. The script's ranks send to, receive"
                " from or get objects from so many others that no few can stand for the rest."
            )
        self.live = sorted(needed if needed <= set(self.live) else self._with_guesses(needed))
        return True

    def add_unlike(self, ranks: Sequence[RankEstimate]) -> bool:
        """Whether the ranks that ran differ so that more must be looked at."""
        if self._is_chosen or 0 in self._groups or len(ranks) == self._size:
            return False
        kinds: list[RankEstimate] = []
        for rank in ranks:
            if not any(_are_alike(rank, it) for it in kinds):
                kinds.append(rank)
        named = ", ".join(str(it.rank) for it in kinds)
        if len(kinds) <= self._kinds:
            if len(kinds) > 1:
                self.note = (
                    f"Ranks {named} differ in their work. Each rank that did not run is taken to be"
                    " like one of them."
                )
            return False
        if self._size <= LIVE_MAX and self._kinds > 1:
            self._seeds = set(range(self._size))
        elif self._kinds > 1:
            raise EstimateError(
                f"ranks {named} all differ in their work, so those that did not run may too. Name"
                " one rank for each role, with --ranks or ranks=."
            )
        else:
            self._seeds |= {1, self._size // 2, self._size - 2}
        self._kinds, self.live = len(kinds), sorted(self._seeds.union(self.live))
        return len(self.live) > len(ranks) or self.add_unlike(ranks)

    def _is_a_long_ring(self) -> bool:
        return (
            self._size > LIVE_MAX
            and {1, self._size - 1} <= self._needs.get(0, set())
            and 0 in self._groups
        )

    def _with_guesses(self, needed: set[int]) -> set[int]:
        """Those that the needed will likely need in turn, since each attempt starts afresh."""
        groups = [it for rank in needed for it in self._groups.get(rank, ())]
        guessed = needed.union(*groups)
        chain = sorted(needed)
        if not groups and len({b - a for a, b in itertools.pairwise(chain)}) == 1 < len(chain) - 1:
            guessed |= set(range(0, self._size, chain[1])[: 2 * len(chain) - 2])
        return guessed if len(guessed) <= LIVE_MAX else needed


def _are_alike(one: RankEstimate, other: RankEstimate) -> bool:
    held = [it.peak_bytes - it.bytes["cache"] for it in (one, other)]
    times = [it.seconds["compute"] for it in (one, other)]
    return math.isclose(*held, rel_tol=_ALIKE, abs_tol=_TRIFLE_BYTES) and math.isclose(
        *times, rel_tol=_ALIKE, abs_tol=_TRIFLE_S
    )
