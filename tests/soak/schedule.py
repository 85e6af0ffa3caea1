"""The disturbances of the chaos phase, as data that depends on the seed alone.

The operating system decides the rest, so a seed repeats what is done, and not how it interleaves.
Host 0 and its rank 0 are frozen but never killed, so that their growth can be measured.
"""

from itertools import count
from random import Random
from typing import NamedTuple

from soak import forks
from soak.traffic import CONTROLLER

HOSTS, PROCS_PER_HOST = 3, 4
RANKS = range(HOSTS * PROCS_PER_HOST)
VETERAN = 0
# On a busy machine a healthy host can take seconds to start.
LIVENESS_TIMEOUT_S = 4

# What a blow lands on: the proc of its rank, or these processes of that rank's host.
PROC = ("proc",)
_HOST_PARTS = (("agent",), ("template",), ("agent", "template"), ("agent", "template", "procs"))
_SILENCING = [parts for parts in _HOST_PARTS if "agent" in parts]

_BLOW_DELAY_MAX_S = 0.1  # about as long as a round's traffic lasts
_ROUNDS_PER_HOST_KILL = 60
_ROUNDS_PER_GIVING_UP = 300


class Blow(NamedTuple):
    action: str  # "kill", "freeze", "thaw", or "abandon", which is to freeze for good
    rank: int
    parts: tuple[str, ...]
    at_s: float

    @property
    def victims(self):
        """The ranks that it ends."""
        if self.action in ("freeze", "thaw"):
            return []
        return [self.rank] if self.parts == PROC else ranks_beside(self.rank)

    @property
    def leaves_a_cleaner(self):
        """Only a host's agent or template can end the children that its dead procs leave."""
        return not (self.action == "kill" and {"agent", "template"} <= set(self.parts))


class Turn(NamedTuple):
    rank: int
    seed: int
    fork: tuple[str, str] | None
    peers: list[int]


class Round(NamedTuple):
    turns: list[Turn]  # the controller's is the last
    blows: list[Blow]  # in order of time

    @property
    def victims(self):
        return sorted({rank for blow in self.blows for rank in blow.victims})

    @property
    def lost_hosts(self):
        return sum(len(blow.victims) > 1 for blow in self.blows)


def ranks_beside(rank):
    first = rank - rank % PROCS_PER_HOST
    return list(range(first, first + PROCS_PER_HOST))


# Leaves only what is never killed, so that two measurements meet the same connections.
CLEARING = Round(
    turns=[],
    blows=[Blow("kill", rank, PROC, 0) for rank in ranks_beside(VETERAN) if rank != VETERAN]
    + [Blow("kill", rank, ("agent",), 0) for rank in RANKS[PROCS_PER_HOST::PROCS_PER_HOST]],
)


def rounds(seed):
    """Endless. The rare blows first come early, so that a brief run has them too."""
    random = Random(seed)
    for number in count():
        blows = _kills(random, number) + _freezes(random)
        struck = Round([], sorted(blows, key=lambda blow: blow.at_s))
        players = sorted({VETERAN, *struck.victims, random.choice(RANKS)})
        turns = [_turn(random, rank, struck) for rank in (*players, CONTROLLER)]
        yield struck._replace(turns=turns)


def _kills(random, number):
    def blow(action, rank, parts):
        return Blow(action, rank, parts, random.uniform(0, _BLOW_DELAY_MAX_S))

    if number % _ROUNDS_PER_GIVING_UP == 12:
        return [blow("abandon", random.choice(RANKS[PROCS_PER_HOST:]), random.choice(_SILENCING))]
    if number % _ROUNDS_PER_HOST_KILL == 5:
        return [blow("kill", random.choice(RANKS[PROCS_PER_HOST:]), random.choice(_HOST_PARTS))]
    return [blow("kill", rank, PROC) for rank in random.sample(RANKS[1:], random.randint(1, 7))]


def _freezes(random):
    if random.random() > 0.3:
        return []
    rank, at_s = random.choice(RANKS), random.uniform(0, _BLOW_DELAY_MAX_S)
    parts = random.choice((PROC, random.choice(_HOST_PARTS)))
    longest_s = LIVENESS_TIMEOUT_S / 3 if random.random() < 0.03 else 0.05
    thaw_s = at_s + random.uniform(0, longest_s)
    return [Blow("freeze", rank, parts, at_s), Blow("thaw", rank, parts, thaw_s)]


def _turn(random, rank, round):
    peers = [random.choice(round.victims), *random.sample([CONTROLLER, *RANKS], 2)]
    endings = list(forks.EXIT_CODES)
    if rank in round.victims and all(blow.leaves_a_cleaner for blow in round.blows):
        endings += forks.LINGERINGS * 2
    fork = random.choice(forks.STARTS), random.choice(endings)
    return Turn(rank, random.getrandbits(32), fork if random.random() < 0.15 else None, peers)
