"""Listeners decode nothing from a peer without the token, and keep serving."""

import os
import pickle
import socket
import struct

import pytest
from lifecycle.actors import Worker

from monarch.actor import Actor, context, endpoint, proc_mesh
from monarch.backends.net import addresses, network
from monarch.backends.trust import handshake
from monarch.runtime import ids, messages
from monarch.runtime.proc import context as runtime_context
from monarch.runtime.transport import wire
from monarch.runtime.util.codec import new_packer


class Canary:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


class Victim(Actor):
    @endpoint
    def take(self, value):
        return value

    @endpoint
    def whereabouts(self):
        instance = runtime_context.running()
        detail = runtime_context.call_var.get()[messages.DETAIL]
        return instance.proc.id, instance.key, instance.proc.mailbox.address, detail


def receive_exactly(sock, size):
    data = b""
    while len(data) < size and (more := sock.recv(size - len(data))):
        data += more
    return data


def dial(address):
    return socket.create_connection(addresses.parse(address)[1], timeout=30)


def shake_hands(sock, token):
    ours = handshake.Handshake(token, handshake.MAILBOX)
    while ours.wanted:
        sock.sendall(ours.step(receive_exactly(sock, ours.wanted)))


def assert_hung_up(sock):
    try:
        while sock.recv(4096):
            pass
    except ConnectionResetError:
        pass
    sock.close()


@pytest.fixture
def job(real_backend, tmp_path):
    class Job:
        victim = proc_mesh(gpus=1).spawn("victim", Victim)
        proc, key, worker_address, detail = victim.whereabouts.call_one().get()
        controller = context().actor_instance._instance.proc
        token = controller.backend.network.token
        canary = tmp_path / "unpickled"
        listeners = (
            worker_address,
            ids.host_address(ids.host_of(proc)),
            controller.mailbox.address,
        )

        def call_with_canary(self):
            pack, stranger = new_packer(), ids.proc_id(self.controller.mailbox.host, "stranger", 0)
            payload = pickle.dumps(((Canary(self.canary),), {}))
            header = (messages.CALL, self.key, 0, 0, stranger, stranger, messages.NO_REPLY)
            call = (*header, ("take", *self.detail[1:]), payload)
            hello = wire.encode(wire.HELLO, 0, pack((stranger, self.proc, 1, 0)))
            return hello + wire.encode(wire.MESSAGE, 0, pack(call))

        def assert_unharmed(self):
            # A new actor's first message needs a new connection to the same listener.
            via, take = proc_mesh(gpus=1).spawn("via", Worker), self.victim.take
            assert via.run.call_one(lambda: take.call_one(1).get()).get() == 1
            assert not self.canary.exists()

    return Job()


def test_the_canary_works_for_a_peer_with_the_token(job):
    with dial(job.worker_address) as sock:
        shake_hands(sock, job.token)
        sock.sendall(job.call_with_canary() + wire.encode(wire.ACK_REQUEST, 0))
        decoder = wire.Decoder()
        arrivals = iter(lambda: sock.recv(4096), b"")
        assert any(ack == 1 for data in arrivals for _, ack, _ in decoder.feed(data))
    job.victim.take.call_one(0).get()
    assert job.canary.exists()


def test_a_wrong_token_garbage_and_oversized_frames_are_refused(job):
    for address in job.listeners:
        sock = dial(address)
        theirs = handshake.Handshake(b"not the token", handshake.MAILBOX)
        sock.sendall(theirs.step(receive_exactly(sock, theirs.wanted)) + job.call_with_canary())
        assert_hung_up(sock)

        for garbage in (job.call_with_canary(), b"GET / HTTP/1.1\r\n" * 10):
            sock = dial(address)
            sock.sendall(garbage)
            assert_hung_up(sock)

        for frame in (
            struct.pack("<IBQ", 2**31, wire.MESSAGE, 0),
            wire.encode(wire.HELLO, 0, b"?"),
        ):
            sock = dial(address)
            shake_hands(sock, job.token)
            sock.sendall(frame + job.call_with_canary())
            assert_hung_up(sock)
    job.assert_unharmed()


def test_idle_strangers_are_dropped_to_make_room(job):
    idle = []
    for _ in range(network.HANDSHAKES_MAX + 1):
        idle.append(dial(job.worker_address))
        idle[-1].recv(1)  # it has been accepted
    idle[0].settimeout(network.HANDSHAKE_TIMEOUT_S / 2)
    assert_hung_up(idle[0])
    job.assert_unharmed()
    for sock in idle:
        sock.close()


def test_a_dialler_refuses_a_listener_without_the_token():
    dialler, impostor = handshake.Handshake(b"token", 0), handshake.Handshake(b"other")
    answer = dialler.step(impostor.opening)
    with pytest.raises(handshake.Rejected):
        dialler.step(answer[-dialler.wanted :])  # its own proof, reflected


def test_a_recorded_answer_is_no_use_on_another_connection():
    first, second = handshake.Handshake(b"token"), handshake.Handshake(b"token")
    answer = handshake.Handshake(b"token", 0).step(first.opening)
    assert first.step(answer)
    with pytest.raises(handshake.Rejected):
        second.step(answer)
