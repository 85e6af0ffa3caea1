"""The chaos phase: plays the schedule on real processes, a round at a time.

In a round, some parties send while a thread deals the blows. Then the dead are replaced at once,
and nothing may be left of them. The traffic checks itself, and complains through the `Evidence`.
"""

import os
import signal
import sys
import threading
import time
from collections import Counter

import monarch.actor
from monarch.actor import SupervisionError, local_host_mesh, this_proc
from monarch.config import configured
from soak import processes, schedule
from soak.evidence import Evidence
from soak.measure import CACHED_IDS, Usage, eventually, require, require_no_orphans
from soak.parties import Driver, Player
from soak.processes import Process
from soak.schedule import CLEARING, HOSTS, PROCS_PER_HOST, RANKS, VETERAN
from soak.traffic import CONTROLLER, Party, Sink
from soak.watchdog import expect_progress

_SIGNALS = {
    "kill": signal.SIGKILL,
    "freeze": signal.SIGSTOP,
    "abandon": signal.SIGSTOP,
    "thaw": signal.SIGCONT,
}
_KILLS_PER_REPORT = 1000


def run(seed, kills, folder, growth):
    started_s = time.monotonic()
    with configured(host_liveness_timeout=schedule.LIVENESS_TIMEOUT_S):
        chaos = Chaos(seed, Evidence(folder))
        # A cache of ends takes each death that its node hears of, and one host sees a third.
        chaos.play_until(min(kills // 2, 3 * CACHED_IDS))
        chaos.disturb(CLEARING)
        before = chaos.usage()
        chaos.heal(CLEARING)
        chaos.play_until(kills)
        chaos.disturb(CLEARING)
        print(f"{kills} kills: {time.monotonic() - started_s:.1f} s")
        print(" ", ", ".join(f"{count} {kind}" for kind, count in sorted(chaos.tally.items())))
        growth.compare(f"{kills} kills", before, chaos.usage)
        chaos.heal(CLEARING)


def _at(mesh, rank):
    return mesh.slice(hosts=rank // PROCS_PER_HOST, gpus=rank % PROCS_PER_HOST)


class Chaos:
    def __init__(self, seed, evidence):
        self.tally = Counter()  # without what the killed did in their last turn
        self._rounds = schedule.rounds(seed)
        self._evidence = evidence
        self._parties = {}  # by rank
        self._processes = {}  # by rank, then "proc", "template" or "agent"
        self._spares = None
        self._failed_ranks = []  # as the fault hook hears of them
        monarch.actor.unhandled_fault_hook = lambda it: self._failed_ranks.extend(it.crashed_ranks)

        sink = this_proc().spawn("home", Sink, evidence, CONTROLLER)
        self._parties[CONTROLLER] = Party(*sink.introduce.call_one().get(), sink)
        self._player = Player(self._parties[CONTROLLER], evidence)
        [self._own_agent] = processes.children(os.getpid())
        procs = local_host_mesh(HOSTS).spawn_procs({"gpus": PROCS_PER_HOST})
        self._drivers = procs.spawn("drivers", Driver, evidence)
        self._sinks = procs.spawn("sinks", Sink, evidence)
        self._meet(RANKS)

    def play_until(self, kills):
        while self.tally["kills"] < kills:
            round = next(self._rounds)
            self.disturb(round)
            self.heal(round)
            self.tally.update(rounds=1, kills=len(round.victims))
            self.tally.update(filter(None, map(_kind_of, round.blows)))
            if self.tally["kills"] % _KILLS_PER_REPORT < len(round.victims) < self.tally["kills"]:
                print(f"  {self.tally['kills']} kills so far")

    def disturb(self, round):
        """Returns once the traffic has ended, and each victim is known to have failed."""
        expect_progress()
        self._spares = local_host_mesh(round.lost_hosts) if round.lost_hosts else None
        # A thread, since the main one may be in a handler that waits for a frozen proc.
        dealer = threading.Thread(target=self._deal, args=(round.blows,), daemon=True)
        dealer.start()
        calls = {turn.rank: self._start(turn) for turn in round.turns}
        calls.pop(CONTROLLER, None)
        for rank, call in calls.items():
            try:
                self.tally.update(call.get())
            except SupervisionError as error:
                deserved = self._evidence.is_condemned(self._parties[rank].name)
                self._require(deserved, f"rank {rank} failed unprovoked: {error}", round)
        dealer.join()
        for rank in round.victims:
            while (error := _at(self._drivers, rank).rest.call_one().exception()) is None:
                pass  # a signal takes a moment to land
            is_right = isinstance(error, SupervisionError) and error.rank == rank
            self._require(is_right, f"a call to dead rank {rank} gave {error!r}", round)
        due = sorted(round.victims * 2)  # a driver and a sink
        is_off = eventually(lambda: sorted(self._failed_ranks) != due)
        self._require(not is_off, f"the owner heard of {self._failed_ranks}, not {due}", round)
        self._failed_ranks.clear()

    def heal(self, round):
        expect_progress()
        drivers = self._drivers.replace_failed(self._spares)
        sinks = self._sinks.replace_failed(self._spares)
        self._drivers, self._sinks = drivers.get(), sinks.get()
        self._meet(round.victims)
        self._require(not self._evidence.complaints(), "there are complaints", round)
        living = {each.pid for parts in self._processes.values() for each in parts.values()}
        home = {os.getpid(), self._own_agent, *processes.children(self._own_agent)}
        require_no_orphans(living | home, round.blows)

    def usage(self):
        """Of the processes that are never killed. Call it after `CLEARING`."""
        _at(self._drivers, VETERAN).rest.call_one().get()
        self._player.rest()
        pids = {"controller": os.getpid(), "own agent": self._own_agent}
        pids |= {part: process.pid for part, process in self._processes[VETERAN].items()}
        return {name: Usage.of(pid) for name, pid in pids.items()}

    def _require(self, condition, problem, round):
        require(condition, f"{problem}, in round {self.tally['rounds']}: {round}")

    def _meet(self, ranks):
        sinks = [_at(self._sinks, rank) for rank in ranks]
        calls = [sink.introduce.call_one() for sink in sinks]
        for sink, call in zip(sinks, calls, strict=True):
            party = Party(*call.get(), sink)
            template = processes.parent(party.pid)
            pids = {"proc": party.pid, "template": template, "agent": processes.parent(template)}
            self._parties[party.rank] = party
            self._processes[party.rank] = {part: Process.of(pid) for part, pid in pids.items()}

    def _start(self, turn):
        """Gives the call that plays a proc's turn. The controller's is played here and now."""
        peers = [self._parties[rank] for rank in turn.peers]
        if turn.rank != CONTROLLER:
            play = _at(self._drivers, turn.rank).play
            return play.call_one(self._parties[turn.rank], turn.seed, turn.fork, peers)
        mesh = self._sinks, [self._parties[rank] for rank in RANKS]
        if (tally := self._player.play(turn.seed, turn.fork, peers, mesh)) is None:
            sys.exit()  # a fork, at the end of its script
        self.tally.update(tally)
        return None

    def _deal(self, blows):
        started_s, abandoned = time.monotonic(), set()
        for blow in blows:
            time.sleep(max(0, started_s + blow.at_s - time.monotonic()))
            for rank in blow.victims:
                self._evidence.condemn(self._parties[rank].name)
                self.tally["forks orphaned"] += len(processes.children(self._parties[rank].pid))
            targets = self._targets(blow)
            for process in targets:
                if process not in abandoned:  # else a short freeze's thaw would revive it
                    process.signal(_SIGNALS[blow.action])
            if blow.action == "abandon":
                abandoned.update(targets)

    def _targets(self, blow):
        found = [self._processes[blow.rank][part] for part in blow.parts if part != "procs"]
        if "procs" in blow.parts:
            found += [self._processes[rank]["proc"] for rank in schedule.ranks_beside(blow.rank)]
        return found


def _kind_of(blow):
    if blow.action == "kill":
        return None if blow.parts == schedule.PROC else "hosts killed"
    return {"freeze": "freezes", "abandon": "hosts given up"}.get(blow.action)
