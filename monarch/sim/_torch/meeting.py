"""Where the members of one process group meet, and how faults reach them.

A member's nth collective meets every other member's nth. It starts when all have called the same
one, and ends a link time later, or as soon after as all are running and can reach each other.
Only then is data read and written. `exchange` has the ways in which it can end otherwise.

With a `device`, NCCL's collectives end as soon as all have called them, since hosts run ahead of
their GPUs. Each work is told the times between which its stream would be busy with it.
"""

import itertools
from collections.abc import Iterable, Sequence
from datetime import timedelta
from functools import cached_property, partial

import torch.distributed as dist

from monarch.sim._backend import SimProc
from monarch.sim._channel import Stays, in_controllers_process
from monarch.sim._costs.links import collective_seconds
from monarch.sim._scheduler import nanoseconds
from monarch.sim._torch import collectives, far_parts, thread_state
from monarch.sim._torch.collectives import Part
from monarch.sim._torch.exchange import Exchange
from monarch.sim._torch.work import SimWork, Waiters

_serials = itertools.count()


class Member(Stays):
    def __init__(self, meeting: "Meeting", proc: SimProc, rank: int) -> None:
        self.meeting = meeting
        self.proc = proc
        self.rank = rank
        self.timeout: timedelta | None = None
        self.gone: str | None = None  # what it did, such as "died"
        self.numbers = itertools.count()
        self.unfinished: dict[SimWork, None] = {}
        self.waiters = Waiters(proc)
        self._die = partial(self.leave, "died")
        proc.on_death[self._die] = None

    @cached_property
    def is_deaf(self) -> bool:
        """Whether NCCL here never notices that a peer is lost, as over NVLink."""
        return self.meeting.world.choices.collectives.random() < 0.5

    def leave(self, how: str, message: str | None = None) -> None:
        if self.gone is None:
            self.gone = how
            self.proc.on_death.pop(self._die, None)
            for work in self.unfinished:
                if work.exchange and self.meeting.all_reachable(work.exchange.works):
                    work.exchange.keep(work)
            for work in list(self.unfinished):
                work.end(dist.DistBackendError(message or self.refusal(work)))
            self.meeting.lose(self)

    def refusal(self, work: SimWork) -> str:
        return f"cannot complete {work.part} on {self.meeting.label}: this rank {self.gone}"


class Meeting(Stays):
    def __init__(self, proc: SimProc, label: str, size: int) -> None:
        self.label = label
        self.serial = str(next(_serials))
        self.size = size
        self.present: Sequence[int] = range(size)  # the ranks that run
        self.members: dict[int, Member] = {}
        self.world = proc.world
        self._open: dict[Exchange, None] = {}
        self._gathering: dict[int, Exchange] = {}  # by number
        self._unmatched: dict[tuple[str, int, int], list[Exchange]] = {}  # by kind, receiver, tag
        self._swimlane_free_ns: dict[object, int] = {}
        self.lost: list[Member] = []

    def collective(self, member: Member, part: Part) -> SimWork:
        number = next(member.numbers)
        if number not in self._gathering:
            self._gathering[number] = Exchange(self, self.present, None)
        exchange = self._gathering[number]
        work = self._enter(exchange, member, part)
        if work.exchange is not None:
            exchange.welcome(work)
        if len(exchange.works) == len(self.present):
            del self._gathering[number]
            exchange.works.sort(key=lambda work: work.member.rank)
            if exchange.agrees:
                self._start(exchange)
        return work

    def transfer(self, member: Member, part: Part, peer: int | None, tag: int) -> SimWork:
        """A send to `peer`, or a recv from it. A recv from None takes any sender."""
        sends = part.kind == "send"
        assert peer is not None or not sends
        receiver = peer if sends and peer is not None else member.rank
        others_key = ("recv" if sends else "send", receiver, tag)
        others = self._unmatched.get(others_key, [])
        ranks = {member.rank, peer} - {None}
        exchange = next(
            (
                other
                for other in others
                if peer is None or set(other.ranks) == ranks or (sends and len(other.ranks) == 1)
            ),
            None,
        )
        if exchange is None:
            exchange = Exchange(self, [member.rank] if peer is None else [member.rank, peer], ())
            self._unmatched.setdefault((part.kind, receiver, tag), []).append(exchange)
            return self._enter(exchange, member, part)
        others.remove(exchange)
        if not others:
            del self._unmatched[others_key]
        work = self._enter(exchange, member, part)
        if len(exchange.works) == 2:
            exchange.works.sort(key=lambda work: work.part.kind != "send")
            exchange.swimlane = exchange.ranks = tuple(work.member.rank for work in exchange.works)
            exchange.works[1].source = exchange.ranks[0]
            self._start(exchange)
        return work

    def lose(self, member: Member) -> None:
        self.lost.append(member)
        self._review_soon()

    def in_touch(self, one: Member, other: Member) -> bool:
        passes, ours, theirs = self.world.fabric.passes, one.proc.host, other.proc.host
        return passes(ours, theirs) and passes(theirs, ours)

    def all_reachable(self, works: Iterable[SimWork]) -> bool:
        by_host = {}
        for work in works:
            if work.member.proc.freezes:
                return False
            by_host[work.member.proc.host] = work.member
        return not self.world.fabric.troubled or all(
            self.in_touch(*pair) for pair in itertools.combinations(by_host.values(), 2)
        )

    def travel_time(self, works: Sequence[SimWork], size_bytes: float, hops: int) -> float:
        procs = [work.member.proc for work in works]
        seconds = self.world.link_time(size_bytes, hops, len({proc.host for proc in procs}) == 1)
        return max(self.world.injector.stretch(proc.id, seconds) for proc in procs)

    def check(self, parts: Sequence[Part]) -> None:
        collectives.check(parts)

    def carry_out(self, parts: Sequence[Part]) -> None:
        far_parts.carry_out(parts)

    def extent(self, exchange: Exchange) -> tuple[int, int]:
        """How many ranks take part in it, and on how many hosts."""
        return len(exchange.works), len({work.member.proc.host for work in exchange.works})

    def _seconds(self, exchange: Exchange, parts: Sequence[Part]) -> float:
        if (device := self.world.device) is None:
            return self.travel_time(exchange.works, *collectives.traffic(parts))
        size_bytes = collectives.whole_bytes(parts)
        seconds = collective_seconds(device, parts[0].kind, size_bytes, *self.extent(exchange))
        return max(self.world.injector.stretch(it.member.proc.id, seconds) for it in exchange.works)

    def forget(self, exchange: Exchange) -> None:
        self._open.pop(exchange, None)
        if not self._open:
            self.world.fabric.watches.pop(self, None)

    def review(self) -> None:
        """The fabric calls this when a proc freezes or thaws, or a partition starts or ends."""
        self._review_soon()

    def _review_soon(self) -> None:
        if self._open and not self.world.closed:
            delay_s = self.world.link_time(0, 1, True)
            self.world.scheduler.after(nanoseconds(delay_s), None, self._settle_all)

    def _settle_all(self) -> None:
        for exchange in list(self._open):
            exchange.settle()

    def _enter(self, exchange: Exchange, member: Member, part: Part) -> SimWork:
        work = SimWork(member, part)
        if member.gone is not None:
            work.end(dist.DistBackendError(member.refusal(work)))
            return work
        work.exchange = exchange
        exchange.works.append(work)
        member.unfinished[work] = self._open[exchange] = self.world.fabric.watches[self] = None
        if self.lost:
            self._review_soon()
        return work

    def _start(self, exchange: Exchange) -> None:
        world, parts = self.world, list(map(exchange.as_called, exchange.works))
        try:
            with thread_state.bare():
                self.check(parts)
                seconds = self._seconds(exchange, parts)
        except collectives.Mismatch as mismatch:
            exchange.fail(mismatch)
            return
        now_ns = world.scheduler.now_ns
        ready = [part.ready_ns for part in parts if part.ready_ns is not None]
        start_ns = max(now_ns, self._swimlane_free_ns.get(exchange.swimlane, 0), *ready)
        end_ns = self._swimlane_free_ns[exchange.swimlane] = start_ns + nanoseconds(seconds)
        for work in exchange.works:
            work.span_ns = start_ns, end_ns
        delay_ns = 0 if len(ready) == len(parts) else end_ns - now_ns
        world.scheduler.after(delay_ns, None, partial(self._come_due, exchange))

    def _come_due(self, exchange: Exchange) -> None:
        exchange.due = True
        for earlier in itertools.takewhile(lambda e: e is not exchange, list(self._open)):
            if earlier.due:  # it was stalled, and may not be overtaken
                earlier.settle()
        if exchange in self._open:
            exchange.settle()


@in_controllers_process
def join(
    proc: SimProc,
    name: str,
    rank: int,
    size: int,
    label: str,
    *,
    whole: bool = False,
    ranks: Sequence[int] = (),
) -> Member:
    """A name is free again once its group is complete, or when one of its ranks is claimed anew.

    With `whole`, it is also free once the group has lost a member. `ranks` are those of its members
    in the default group, unless it is that.
    """
    if not 0 <= rank < size:
        raise ValueError(f"{label} has {size} rank(s), so it has no rank {rank}")
    forming = proc.world.forming_groups
    meeting = forming.get(name)
    if meeting is None or rank in meeting.members or (whole and meeting.lost):
        if (sample := proc.world.sample) is None:
            meeting = forming[name] = Meeting(proc, label, size)
        else:
            meeting = forming[name] = sample.new_meeting(proc, label, ranks or range(size))
    if meeting.size != size:
        raise ValueError(f"rank {rank} gives {label} {size} rank(s), but others {meeting.size}")
    member = meeting.members[rank] = Member(meeting, proc, rank)
    if len(meeting.members) == len(meeting.present):
        del forming[name]
    return member
