"""Numbered messages, and the checks at both of their ends.

A sender numbers its notes in two sequences for each receiver: those for the actor, whatever the
adverb or slice, and those for its port. A receiver must get 1, 2, 3... even from a sender that is
killed, which may lose only its last ones. `settle` finds a loss at the end between the living.

A signal handler can run between taking a number and sending it, so it is a sender of its own: a
second *voice* of its process.
"""

import asyncio
import os
import time
import zlib
from collections import Counter, namedtuple

from monarch.actor import (
    Actor,
    Channel,
    SupervisionError,
    concurrent_endpoint,
    context,
    endpoint,
    send,
)

CONTROLLER = -1  # in place of a rank
PORT_PATIENCE_S = 30
# In one piece, in one chunk, and in several.
_SIZES_BYTES, _SIZE_WEIGHTS = (1000, 200_000, 3_000_000), (95, 4.5, 0.5)

# One life of a rank. A replacement has another name.
Party = namedtuple("Party", "rank name pid port sink")
Source = namedtuple("Source", "rank name voice")
# `numbers` has one for each receiver, by name.
Note = namedtuple("Note", "source numbers checksum payload")


class Sink(Actor):
    """Checks what one party receives. It never blocks, so anyone may wait for it."""

    def __init__(self, evidence, rank=None):
        self._evidence = evidence
        self._rank = context().actor_instance.rank.rank if rank is None else rank
        self._name = f"rank {self._rank} born at {time.monotonic_ns()}"
        self._lives = {}  # by the sender's rank and then its name: a Counter by voice and way

    @endpoint
    async def introduce(self):
        port, receiver = Channel.open()
        self._port_moved = asyncio.Condition()
        self._reader = asyncio.create_task(self._read(receiver))
        return self._rank, self._name, os.getpid(), port

    @endpoint
    async def take(self, note):
        self._check(note, "actor")
        return self._name, note

    @concurrent_endpoint
    async def settle(self, source, notes_to_port):
        """Gives how many notes have come from there to the actor, and to the port."""
        counts = self._counts(source)
        try:
            async with asyncio.timeout(PORT_PATIENCE_S), self._port_moved:
                await self._port_moved.wait_for(
                    lambda: counts[source.voice, "port"] >= notes_to_port
                )
        except TimeoutError:
            pass  # the sender will complain, unless it was killed
        return counts[source.voice, "actor"], counts[source.voice, "port"]

    async def _read(self, receiver):
        while True:
            try:
                self._check(await receiver.recv(), "port")
            except Exception as error:  # nobody awaits this task
                self._evidence.complain(f"the port of {self._name} gave {error!r}")
                raise
            async with self._port_moved:
                self._port_moved.notify_all()

    def _counts(self, source):
        lives = self._lives.setdefault(source.rank, {})
        if source.name not in lives and len(lives) == 3:  # or this would be a leak of our own
            del lives[next(iter(lives))]
        return lives.setdefault(source.name, Counter())

    def _check(self, note, way):
        counts, sequence = self._counts(note.source), (note.source.voice, way)
        number, due = note.numbers.get(self._name), counts[sequence] + 1
        what = f"the {way} of {self._name} got note {number} of {note.source}"
        if number is None:
            self._evidence.complain(f"misdelivery: {what}, for {note.numbers}")
            return
        if number != due:
            kind = "double or reordering" if number < due else "loss or reordering"
            self._evidence.complain(f"{kind}: {what}, when {due} was due")
        if zlib.crc32(note.payload) != note.checksum:
            self._evidence.complain(f"damage: {what}")
        counts[sequence] = number


class Sender:
    """One voice of a party. Each of its calls must end in its own answer, or a deserved error."""

    def __init__(self, party, voice, evidence, tally):
        self._source = Source(party.rank, party.name, voice)
        self._evidence = evidence
        self._tally = tally
        self._sent = {}  # by the receiver's rank: its name, and a Counter by way
        self._unsettled = {}  # parties, by name
        self._open_calls = []  # each is a Future, the parties that it went to, and their answers

    def send_one(self, random, party):
        way = random.choice((self._call, self._call, self._call_into_port, self._tell, self._post))
        self._unless_lost([party], way, random, party)

    def send_to_all(self, random, sinks, parties):
        """The mesh is wide enough to be reached through the agents, which is another route."""
        note = self._note(random, parties, "actor", "casts")
        if random.random() < 0.5:
            self._unless_lost(parties, sinks.take.broadcast, note)
        else:
            self._expect(sinks.take.call(note), parties, [(party.name, note) for party in parties])

    def wait_for_answers(self):
        while self._open_calls:
            future, parties, expected = self._open_calls.pop()
            self._unless_lost(parties, self._check_answer, future, parties, expected)

    def settle(self):
        """Requires that all that was sent to the living has arrived."""
        while self._unsettled:
            _, party = self._unsettled.popitem()
            counts = self._counts(party)
            call = party.sink.settle.call_one(self._source, counts["port"])
            self._expect(call, [party], [(counts["actor"], counts["port"])])
        self.wait_for_answers()

    def _call(self, random, party):
        note = self._note(random, [party], "actor", "calls")
        self._expect(party.sink.take.call_one(note), [party], [(party.name, note)])

    def _call_into_port(self, random, party):
        note = self._note(random, [party], "actor", "calls")
        port, receiver = Channel.open(once=True)
        send(party.sink.take, (note,), {}, port)
        self._expect(_Reception(receiver), [party], [(party.name, note)])

    def _tell(self, random, party):
        party.sink.take.broadcast(self._note(random, [party], "actor", "one-way messages"))

    def _post(self, random, party):
        party.port.send(self._note(random, [party], "port", "port messages"))

    def _counts(self, party):
        if self._sent.get(party.rank, (None,))[0] != party.name:
            self._sent[party.rank] = party.name, Counter()
        return self._sent[party.rank][1]

    def _note(self, random, parties, way, kind):
        [limit_bytes] = random.choices(_SIZES_BYTES, _SIZE_WEIGHTS)
        # A period of odd length, so that chunks out of place change the checksum.
        payload = random.randbytes(251) * random.randrange(limit_bytes // len(parties) // 251 + 1)
        self._tally[kind] += 1
        self._tally["large payloads"] += len(payload) > 2**16
        for party in parties:
            self._counts(party)[way] += 1
            self._unsettled[party.name] = party
        numbers = {party.name: self._counts(party)[way] for party in parties}
        return Note(self._source, numbers, zlib.crc32(payload), payload)

    def _expect(self, future, parties, answers):
        self._open_calls.append((future, parties, answers))

    def _check_answer(self, future, parties, expected):
        answers = future.get().values() if len(parties) > 1 else [future.get()]
        if answers != expected:
            self._evidence.complain(
                f"wrong answer: {self._source} got {answers!r:.300}, not {expected!r:.300}"
            )

    def _unless_lost(self, parties, action, *args):
        try:
            action(*args)
        except SupervisionError as error:
            self._tally["supervision errors"] += 1
            blamed = [party for party in parties if error.rank in (party.rank, None)]
            if "its host's agent has exited" in str(error):
                blamed.append(self._source)  # a proc that loses its own agent loses every peer
            if not any(self._evidence.is_condemned(party.name) for party in blamed):
                names = [party.name for party in parties]
                self._evidence.complain(f"false alarm: {self._source} to {names}: {error}")


class _Reception:
    """Stands for a Future, and keeps the channel open until it is waited on."""

    def __init__(self, receiver):
        self._receiver = receiver

    def get(self):
        return self._receiver.recv().get()
