"""What the controller and each proc do in a round, on their main threads."""

import ctypes
import gc
import signal
import time
import traceback
from collections import Counter
from random import Random

from monarch.actor import Actor, context, endpoint
from soak import forks
from soak.evidence import offer_stacks
from soak.traffic import Sender

NOTES_PER_TURN = 10
SIGNALS_PER_TURN = 3
_SIGNAL_GAP_MAX_S = 0.003
_M_MMAP_THRESHOLD = -3


def _ask_glibc(function, *args):
    if call := getattr(ctypes.CDLL(None), function, None):
        call(*args)


class Player:
    """Sends, forks and takes signals. These may go on after a turn, and so land anywhere."""

    def __init__(self, party, evidence):
        self._evidence = evidence
        self._tally = Counter()
        self._main = Sender(party, "main", evidence, self._tally)
        self._handler = Sender(party, "handler", evidence, self._tally)
        self._signals_left = 0
        signal.signal(signal.SIGALRM, self._on_signal)
        # Or each thread's arena would keep the room of a large payload, which looks like a leak.
        _ask_glibc("mallopt", _M_MMAP_THRESHOLD, 2**17)

    def play(self, seed, fork, peers, everyone=None):
        """`everyone` is the mesh of sinks and its parties. Gives None in a fork, else a tally."""
        random = Random(seed)
        self._start_signals(Random(random.random()), peers)
        fork_at = random.randrange(NOTES_PER_TURN)
        for step in range(NOTES_PER_TURN):
            if everyone and random.random() < 0.15:
                self._main.send_to_all(random, *everyone)
            self._main.send_one(random, random.choice(peers))
            if fork and step == fork_at:
                self._tally["forks"] += 1
                if forks.fork(*fork, peers[0], self._evidence):
                    return None
            if random.random() < 0.2:
                self._main.wait_for_answers()
        self._main.settle()
        return Counter({kind: self._tally.pop(kind) for kind in list(self._tally)})

    def rest(self):
        """Lets go of all that it can, so that what is left can be measured."""
        self._wait_for_signals()
        gc.collect()
        _ask_glibc("malloc_trim", 0)

    def _wait_for_signals(self):
        while self._signals_left:  # a handler that is never run shows as a hang here
            time.sleep(0.001)

    def _start_signals(self, random, peers):
        self._wait_for_signals()
        self._signal_random, self._signal_peers = random, peers
        self._signals_left = SIGNALS_PER_TURN
        self._set_timer()

    def _set_timer(self):
        signal.setitimer(signal.ITIMER_REAL, self._signal_random.uniform(1e-6, _SIGNAL_GAP_MAX_S))

    def _on_signal(self, *_):
        random = self._signal_random
        self._signals_left -= 1
        self._tally["signals"] += 1
        try:
            assert self._signals_left >= 0, "a handler ran twice for one signal"
            self._handler.send_one(random, random.choice(self._signal_peers))
            if not self._signals_left:
                self._handler.settle()
            elif random.random() < 0.5:
                self._handler.wait_for_answers()
        except Exception:
            self._evidence.complain(f"in a signal handler: {traceback.format_exc()}")
        if self._signals_left > 0:
            self._set_timer()


class Driver(Actor):
    """A proc's `Player`. Spawn it first, so that it has the main thread."""

    def __init__(self, evidence):
        offer_stacks()
        evidence.occupy(context().actor_instance.rank.rank)
        self._evidence = evidence
        self._player = None

    @endpoint
    def play(self, party, seed, fork, peers):
        self._player = self._player or Player(party, self._evidence)
        return self._player.play(seed, fork, peers)

    @endpoint
    def rest(self):
        if self._player:
            self._player.rest()
