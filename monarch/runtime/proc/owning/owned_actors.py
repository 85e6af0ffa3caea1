"""An actor mesh as its owner keeps it: spawning, failures, replacement and stopping.

The owner records the end of each rank once, and keeps the spawn's payload so that it can start a
failed rank again. A replacement has a new key, and a new proc if the old one died, so a message
that was meant for the old actor can never reach it.
"""

import dataclasses

from monarch.runtime import ids, messages
from monarch.runtime.errors import ABANDONED, FAILED, STOPPED, Cause
from monarch.runtime.messages import SpawnDetail, StopDetail
from monarch.runtime.proc.calling import Stopping
from monarch.runtime.proc.future import on_done
from monarch.runtime.proc.instance import Instance
from monarch.runtime.proc.owning.ownership import STOP_SLACK_S, Owned
from monarch.runtime.roster import ProcRoster, Roster, Target, one_rank, pack_roster
from monarch.runtime.util import Payload, report


def send_spawn(
    sender: Instance,
    targets: list[Target],
    interleave: bool,
    payload: Payload,
    gate: str | None = None,
) -> list[tuple[int, Cause]]:
    """The targets share a roster. Returns the ranks whose procs are known to be gone."""
    assert all(target.roster is targets[0].roster for target in targets)
    detail = SpawnDetail(pack_roster(targets[0].roster), interleave, gate)
    send = sender.proc.router.send
    return [
        (target.ranks[position], cause)
        for target in targets
        for position, cause in send(
            target, messages.SPAWN, sender.id, messages.NO_REPLY, detail, payload
        )
    ]


class OwnedActors(Owned):
    def __init__(
        self,
        owner: Instance,
        roster: Roster,
        interleave: bool,
        escalate: bool,
        spawn: Payload,
        gate: str | None = None,
    ) -> None:
        super().__init__(owner)
        self.roster = roster
        self.unconfirmed: list[int] = []  # positions that a stop gave up waiting for
        self._on_dead_procs: set[int] = set()  # ranks
        self._interleave = interleave
        self._escalate = escalate
        self._spawn = spawn
        self._stopped_ranks = 0
        self.proc.owned.actors[roster.key] = self
        self._start([Target(roster, roster.shape)], gate)

    def __str__(self) -> str:
        return f"actor mesh {self.roster.name}"

    def proc_ended(self, rank: int, cause: Cause) -> bool:
        """True if this is the first news of that rank's end."""
        self._on_dead_procs.add(rank)
        return self.rank_ended(rank, cause)

    def rank_ended(self, rank: int, cause: Cause) -> bool:
        """True if this is news."""
        assert self.mailbox.is_locked() and rank in self.roster.shape.ndslice
        if rank in self.ended:
            return False
        self.ended[rank] = cause
        if observer := self.proc.backend.observer:
            observer.rank_ended(self.roster, rank, cause)
        if cause.kind == STOPPED:
            self._stopped_ranks += 1
            if cause.detail == ABANDONED:
                self.unconfirmed.append(self.roster.point(rank).rank)
            if self._stopped_ranks == len(self.roster.shape) and self.stopping is None:
                self._stopped()
            return True
        failure = self.roster.failure(rank, cause)
        if self.stopping is None:
            procs = self.proc.owned.procs.get(self.roster.procs.launch)
            monitored = procs is not None and procs.announce_crash(rank, cause, failure.report())
            self._tell_owner(rank, failure, self._escalate, monitored or cause.witnessed)
        elif cause.kind == FAILED and not cause.witnessed:
            report(failure.report())
        return True

    def hosts_to_find(self, spares: tuple[str, ...]) -> list[str]:
        """As `OwnedProcs.hosts_to_find`."""
        procs = self.proc.owned.procs.get(self.roster.procs.launch)
        if self.stopping is not None or procs is None or procs.owner is not self.owner:
            return []
        dead = [rank for rank in self._failed() if rank in self._on_dead_procs]
        return procs.hosts_to_find(spares, dead)

    def replace_failed(self, spares: tuple[str, ...]) -> list[Target]:
        """Starts the failed ranks again, on fresh procs where theirs died, and returns them."""
        if self.stopping is not None:
            raise RuntimeError(f"{self} has already been stopped")
        old = self.roster
        failed = self._failed()
        if not failed:
            return []
        procs = self._procs_for(failed, spares)
        key = ids.replacement_key(old.key, self.proc.backend.unique_name())
        for rank in failed:
            self._send_stop(Target(old, one_rank(rank)), "it was replaced")
            self.seen(rank)
            del self.ended[rank]
            self._on_dead_procs.discard(rank)
            if owned := self.proc.owned.procs.get(procs.launch):
                owned.forget_crashes(rank)
        rekeyed = old.rekeyed | dict.fromkeys(failed, key)
        self.roster = dataclasses.replace(old, procs=procs, rekeyed=rekeyed)
        targets = [Target(self.roster, one_rank(rank)) for rank in failed]
        self._start(targets)
        self.proc.owned.leave_past_launches(self, procs)
        return targets

    def _failed(self) -> list[int]:
        return sorted(rank for rank, cause in self.ended.items() if cause.kind != STOPPED)

    def _procs_for(self, failed: list[int], spares: tuple[str, ...]) -> ProcRoster:
        procs = self.roster.procs
        dead = [rank for rank in failed if rank in self._on_dead_procs]
        if not dead:
            return procs
        owned = self.proc.owned.procs.get(procs.launch)
        if owned is None or owned.owner is not self.owner:
            raise ValueError(
                f"{self} needs fresh procs, but {self.owner} does not own proc mesh {procs.name}."
                " Have its owner replace them, and spawn on the mesh that it returns."
            )
        owned.replace_failed(spares, dead)
        fresh = {rank: owned.roster.proc(rank) for rank in dead}
        return dataclasses.replace(procs, replaced=procs.replaced | fresh)

    def _start(self, targets: list[Target], gate: str | None = None) -> None:
        ranks = [rank for target in targets for rank in target.ranks]
        if observer := self.proc.backend.observer:
            observer.ranks_started(self.owner.id, self.roster, ranks)
        procs = map(self.roster.procs.proc, ranks)
        for launch in dict.fromkeys(map(ids.launch_of, procs)):
            self.proc.owned.place(self, launch)
        for rank, cause in send_spawn(self.owner, targets, self._interleave, self._spawn, gate):
            summary = f"error spawning actor mesh: {cause.summary}"
            self.proc_ended(rank, cause._replace(summary=summary))

    def _send_stop(self, target: Target, reason: str) -> None:
        self.proc.router.send(
            target, messages.STOP, self.owner.id, messages.NO_REPLY, StopDetail(reason, 0.0), b""
        )

    def _stop(self, reason: str, budget_s: float) -> None:
        target = Target(self.roster, self.roster.shape)
        call = Stopping(self.proc, target, "stop")
        port = self.proc.calls.start(self.owner, call, messages.STOP, StopDetail(reason, budget_s))
        # A proc keeps a failed actor until it is stopped, but may have forgotten any other.
        for rank, cause in list(self.ended.items()):
            if cause.kind != FAILED or rank in self._on_dead_procs:
                self.proc.calls.lose(port, target.ranks.index(rank), cause)

        def give_up() -> None:
            for position in list(filter(call.awaits, range(target.count))):
                proc, key = self.roster.address(target.ranks[position])
                self.proc.calls.actor_ended(proc, key, Cause(STOPPED, reason, ABANDONED))

        timer = self.mailbox.call_later(budget_s + min(STOP_SLACK_S, budget_s / 10), give_up)
        on_done(call, timer.cancel)
        on_done(call, self._stopped)

    def _stopped(self) -> None:
        self.proc.owned.actors.pop(self.roster.key, None)
        self._spawn = b""
        if observer := self.proc.backend.observer:
            observer.actors_stopped(self.roster)
        super()._stopped()
