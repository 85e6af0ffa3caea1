"""Framing under any chunking, and links under random resets."""

import functools
from collections import deque

import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from monarch.runtime.settings import Settings
from monarch.runtime.transport import bulk, wire
from monarch.runtime.transport.link import CHUNKS_IN_FLIGHT_MAX, Link
from monarch.runtime.util.codec import new_packer, unpack

frames = st.tuples(st.integers(0, wire.REFUSE), st.integers(0, 2**64 - 1), st.binary(max_size=200))


@given(st.lists(frames, max_size=10), st.lists(st.integers(1, 64), min_size=1))
def test_frames_survive_any_chunking(sent, steps):
    bulk_id = b"".join(wire.encode(*frame) for frame in sent)
    decoder, received, start = wire.Decoder(), [], 0
    while start < len(bulk_id):
        step = steps[start % len(steps)]
        scratch = bytearray(bulk_id[start : start + step])
        received += [(kind, ack, bytes(body)) for kind, ack, body in decoder.feed(scratch)]
        scratch[:] = bytes(len(scratch))  # a socket's buffer is reused
        start += step
    assert received == sent


@pytest.mark.parametrize(
    "header", [(wire.BODY_BYTES_MAX + 1, wire.MESSAGE, 0), (0, wire.REFUSE + 1, 0)]
)
def test_a_bad_header_is_refused_before_its_body_is_awaited(header):
    with pytest.raises(wire.ProtocolError):
        wire.Decoder().feed(wire.HEADER.pack(*header))


class Pipe:
    """One direction of a connection. A reset replaces it, and what it held is lost."""

    scratch = memoryview(bytearray(16 * bulk.CHUNK_BYTES))  # reused, as a socket's buffer is

    def __init__(self):
        self.parts = deque()
        self.decoder = wire.Decoder()

    def write(self, data):
        view = memoryview(data)
        self.parts.append(view if isinstance(view.obj, bytes) else memoryview(bytes(view)))

    def read(self, size):
        room, filled = self.scratch[:size], 0
        while self.parts and filled < len(room):
            part = self.parts.popleft()
            count = min(len(part), len(room) - filled)
            room[filled : filled + count] = part[:count]
            filled += count
            if count < len(part):
                self.parts.appendleft(part[count:])
        return self.decoder.feed(room[:filled])


@functools.cache
def repeated(byte, size):
    """Cached, since fresh pages would be most of these tests' time."""
    return bytes([byte]) * size


@pytest.fixture(autouse=True)
def _free_the_payloads():
    yield
    repeated.cache_clear()


class End:
    def __init__(self):
        self.sent, self.received = [], []
        self.link = Link(new_packer(), self.received.append, Settings())
        self.connect()

    def connect(self):
        self.pipe = Pipe()
        self.link.attach(self.pipe, ("from", "to", 1))

    def send(self, lane, sizes):
        number = len(self.sent)
        payload = [repeated(number % 251, size) for size in sizes] if sizes else b"small"
        self.sent.append((lane, number, payload))
        self.link.send(self.sent[-1], lane)

    def read_from(self, other, size):
        frames = other.pipe.read(size)
        if frames and frames[0][0] == wire.HELLO:
            self.link.resume_from(unpack(frames[0][2])[-1])
        self.link.receive(frames)


def in_lane(messages, lane):
    return [message for message in messages if message[0] == lane]


class LinkedPair(RuleBasedStateMachine):
    side = st.integers(0, 1)
    buffer_sizes = st.lists(st.sampled_from([1, 70_000, bulk.CHUNK_BYTES * 9 + 1]), max_size=2)

    def __init__(self):
        super().__init__()
        self.ends = [End(), End()]

    @rule(side=side, lane=st.integers(0, 2), sizes=buffer_sizes)
    def send(self, side, lane, sizes):
        self.ends[side].send(lane, sizes)

    @rule(side=side, size=st.sampled_from([1, 13, 40, 100, 100_000, 10**7]))
    def deliver(self, side, size):
        self.ends[side].read_from(self.ends[1 - side], size)

    @rule(side=side)
    def acknowledge(self, side):
        self.ends[side].link.send_ack()

    @rule()
    def reset(self):
        for end in self.ends:
            end.connect()

    @invariant()
    def each_lane_has_had_a_prefix(self):
        for sender, receiver in (self.ends, self.ends[::-1]):
            for lane in range(3):
                got = [message[1] for message in in_lane(receiver.received, lane)]
                assert got == [message[1] for message in in_lane(sender.sent, lane)][: len(got)]

    def teardown(self):
        for _ in range(100):
            for ours, theirs in (self.ends, self.ends[::-1]):
                ours.read_from(theirs, 10**9)
                ours.link.send_ack()
        for sender, receiver in (self.ends, self.ends[::-1]):
            assert sorted(receiver.received, key=lambda message: message[1]) == sender.sent
            assert sender.link.drained
            assert sender.link.queued_bytes == 0


TestExactlyOnceAndInOrder = LinkedPair.TestCase


def test_a_large_message_holds_up_only_its_own_lane():
    sender, receiver = End(), End()
    sender.send("busy", [bulk.CHUNK_BYTES * CHUNKS_IN_FLIGHT_MAX * 4])
    sender.send("busy", [])
    sender.send("other", [])
    receiver.read_from(sender, 10**9)
    assert receiver.received == [sender.sent[2]]
