"""One collective, or one send with its recv, and the ways in which it can end.

A collective is not a barrier, and it is not all or nothing. The seed decides two things, within
what the data's flow allows:

- In a collective with a root, a rank that needs only one partner may leave before others have
  arrived. One rank always stays behind, since somebody must serve the latecomers.
- When a member is lost, a survivor whose data is complete may still succeed while others fail.

A rank that has left may overwrite its tensors, so the exchange keeps a copy of its inputs.
"""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Final

import torch.distributed as dist

from monarch.sim._channel import Stays
from monarch.sim._scheduler import nanoseconds
from monarch.sim._torch import collectives, far_parts, thread_state
from monarch.sim._torch.collectives import Part
from monarch.sim._torch.work import SimWork

if TYPE_CHECKING:
    from monarch.sim._torch.meeting import Meeting, Member

_RANKS_SHOWN_MAX: Final = 8
# Their data goes from rank to rank. That of the others passes through every rank, as in a ring.
_DIRECT: Final = ("broadcast", "scatter", "gather", "reduce", "all_to_all")


class Exchange(Stays):
    def __init__(self, meeting: "Meeting", ranks: Sequence[int], swimlane: object) -> None:
        self.meeting = meeting
        self.ranks = ranks  # whom it needs
        self.swimlane = swimlane  # exchanges in one swimlane take turns; a collective's is None
        self.works: list[SimWork] = []
        self.agrees = True  # all who are here have called the same collective
        self.due = False
        self._world = meeting.world
        self._chance = meeting.world.choices.collectives
        self._root: SimWork | None = None
        # A heap of those who leave once so many ranks are here, each with that number and its rank.
        self._impatient: list[tuple[int, int, SimWork]] = []
        self._served: set[int] = set()  # the ranks that have left with their results
        self._kept: dict[int, Part] = {}  # by rank
        self._shapes: dict[SimWork, Part] = {}
        self._has_suffered = False
        self._lucky: dict[SimWork, bool] = {}  # who may succeed despite a loss

    def welcome(self, work: SimWork) -> None:
        """A rank has called this collective."""
        part, first, rank = work.part, self.works[0].part, work.member.rank
        if self.agrees and part.kind != first.kind:
            self.agrees = False
            self._world.disputes.append(self._holds_up)
        if part.root == rank:
            self._root = work
        if not _may_leave_early(work) or len(self.ranks) < self.meeting.size:
            if self._has_suffered:  # it comes too late for what the lost rank had to give it
                self._lucky[work] = False
        else:
            size = len(self.ranks)
            quorum = self._chance.choice((2, 2, size, self._chance.randint(1, size)))
            heapq.heappush(self._impatient, (quorum, rank, work))
        while self._impatient and self._impatient[0][0] <= len(self.works) < len(self.ranks):
            early = self._impatient[0][2]
            if (partner := self._partner(early)) is None:
                break
            heapq.heappop(self._impatient)
            seconds = self.meeting.travel_time(
                [partner, early], collectives.share_bytes(early.part), 1
            )
            self._world.scheduler.after(nanoseconds(seconds), None, partial(self._offer, early))

    def keep(self, work: SimWork) -> None:
        """That work is about to fail. Others may still have had its data."""
        if self.swimlane is None and _has_begun(work):
            self._keep(work)

    def as_called(self, work: SimWork) -> Part:
        """A rank that has left may since have cast or resized its tensors."""
        return self._shapes.get(work, work.part)

    def settle(self) -> None:
        """Ends whichever works can end now."""
        meeting = self.meeting
        from_anyone = len(self.ranks) == 1 < meeting.size
        if lost := [m for m in meeting.lost if m.rank in self.ranks and m.rank not in self._served]:
            self._suffer(lost)
        elif from_anyone and len(meeting.lost) == meeting.size - 1:
            self._suffer(meeting.lost)
        elif self.due:
            self._complete(self._waiting())
        if not self._waiting():
            meeting.forget(self)

    def fail(self, problem: object) -> None:
        for work in self._waiting():
            work.end(dist.DistBackendError(f"{work.kind} on {self.meeting.label}: {problem}"))
        self.meeting.forget(self)

    def obstacles(self, asker: SimWork) -> str:
        members, by_state = self.meeting.members, defaultdict(list)
        works = {work.member.rank: work for work in self.works}
        for rank in (rank for rank in self.ranks if rank not in self._served):
            member, work = members.get(rank), works.get(rank)
            if member is not None and not self.meeting.in_touch(member, asker.member):
                by_state["cut off"].append(rank)
            elif member is not None and member.gone:
                by_state["gone"].append(rank)
            elif member is not None and member.proc.freezes:
                by_state["frozen"].append(rank)
            elif work is None:
                by_state["not there"].append(rank)
            elif self.swimlane is None and work.part.kind != asker.part.kind:
                by_state[f"in {work.part} instead"].append(rank)
        said = [f"{_list(ranks)} {state}" for state, ranks in by_state.items()]
        return "; ".join(said) or ("it is under way" if len(works) > 1 else "nobody else is there")

    def _holds_up(self, proc: object) -> bool:
        return not self.meeting.lost and any(it.member.proc is proc for it in self._waiting())

    def _waiting(self) -> list[SimWork]:
        return [work for work in self.works if work.exchange is not None]

    def _keep(self, work: SimWork) -> None:
        if work.member.rank not in self._kept:
            with thread_state.bare():
                self._shapes[work] = far_parts.shapes_of(work.part)
                if (copy := far_parts.copy_of_inputs(work.part)) is not None:
                    self._kept[work.member.rank] = copy

    def _partner(self, work: SimWork) -> SimWork | None:
        """Who must be here for it to leave. A term of a `reduce` can go by way of any rank."""
        others = (it for it in self.works if it is not work) if work.kind == "reduce" else iter(())
        return self._root or next(others, None)

    def _offer(self, work: SimWork) -> None:
        if work.exchange is not None and not self._let_go(work):
            heapq.heappush(self._impatient, (len(self.works) + 1, work.member.rank, work))

    def _let_go(self, work: SimWork) -> bool:
        """Gives one rank its result ahead of the others, if that could happen now."""
        partner = self._partner(work)
        if partner is None or not self.agrees or len(self._served) + 1 >= len(self.works):
            return False
        takers = [it for it in (partner, work) if it.exchange is not None]
        if not (all(map(_has_begun, takers)) and self.meeting.all_reachable(takers)):
            return False
        if partner.exchange is None and partner.member.rank not in self._kept:
            return False
        try:
            collectives.check([self.as_called(partner), work.part])
            if work.part.outputs:
                source = self._kept.get(partner.member.rank, partner.part)
                with thread_state.bare():
                    far_parts.hand_over(source, work.part, work.member.rank)
        except (collectives.Mismatch, RuntimeError, TypeError):
            return False  # all who are left will hear of it
        self._keep(work)
        self._served.add(work.member.rank)
        work.end()
        return True

    def _complete(self, takers: list[SimWork]) -> None:
        """Gives those their results, from the inputs of every rank."""
        if not takers or not self.meeting.all_reachable(takers):
            return
        parts = [work.part for work in self.works]
        if len(takers) < len(parts):
            theirs = {work.member.rank: work.part for work in takers}
            parts = [(theirs.get(rank) or self._kept[rank]) for rank in self.ranks]
        try:
            with thread_state.bare():
                self.meeting.carry_out(parts)
        except (RuntimeError, TypeError) as error:
            self.fail(error)
            return
        for work in takers:
            work.end()

    def _suffer(self, lost: Sequence["Member"]) -> None:
        """News of a loss travels by the network, so a rank behind a partition hears nothing."""
        passes, hopeful = self._world.fabric.passes, []
        self._has_suffered = True
        if len(self.works) < (2 if self.works[0].kind in _DIRECT else len(self.ranks)):
            self._kept.clear()  # nobody was there to take their data
        for work in self._waiting():
            peer = next((m for m in lost if passes(m.proc.host, work.member.proc.host)), None)
            if peer is None:
                continue
            work.fall_silent()  # in case it waits on, for a rank that the loss has stopped
            if self._is_lucky(work) and self._let_go_or_wait(work, lost):
                continue
            if self._is_lucky(work) and not _may_leave_early(work):
                hopeful.append((work, peer))
            else:
                self._disappoint(work, peer)
        if not hopeful:
            return
        takers = [work for work, _ in hopeful]
        hoping = set(takers)
        absent = {it.member.rank for it in self.works if it not in hoping} | {m.rank for m in lost}
        if not absent <= self._kept.keys():
            for work, peer in hopeful:
                self._disappoint(work, peer)
        elif self.due:
            self._complete(takers)

    def _let_go_or_wait(self, work: SimWork, lost: Sequence["Member"]) -> bool:
        if not _may_leave_early(work):
            return False
        if self._partner(work) is None and work.kind == "reduce":
            return len(lost) + 1 < len(self.ranks)
        if self._partner(work) is None:
            return all(member.rank != work.part.root for member in lost)
        return self._let_go(work)

    def _is_lucky(self, work: SimWork) -> bool:
        if work not in self._lucky:
            self._lucky[work] = self.swimlane is None and self._chance.random() < 0.5
        return self._lucky[work] and self.agrees and _has_begun(work)

    def _disappoint(self, work: SimWork, peer: "Member") -> None:
        self._lucky[work] = False
        self.keep(work)
        if work.is_watched and work.member.is_deaf:
            return
        work.end(
            dist.DistBackendError(
                f"Connection closed by peer in {work.part} on {self.meeting.label}:"
                f" rank {peer.rank} ({peer.proc.name}) {peer.gone}"
            )
        )


def _may_leave_early(work: SimWork) -> bool:
    root = work.part.root
    if work.part.ready_ns is not None:  # its host does not wait for the data anyway
        return False
    return root is not None and (work.kind == "broadcast" or work.member.rank != root)


def _has_begun(work: SimWork) -> bool:
    """A rank's collectives run in order, since one may read what the one before it writes."""
    earlier = (it for it in work.member.unfinished if it.kind not in ("send", "recv"))
    return next(earlier, None) is work


def abridge(ranks: Sequence[int]) -> str:
    more = len(ranks) - _RANKS_SHOWN_MAX
    return ", ".join(map(str, ranks[:_RANKS_SHOWN_MAX])) + (f" and {more} more" if more > 0 else "")


def _list(ranks: list[int]) -> str:
    return f"rank {ranks[0]} is" if len(ranks) == 1 else f"ranks {abridge(ranks)} are"
