"""What only real processes can show."""

import contextlib
import ctypes
import errno
import os
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from monarch.actor import proc_mesh
from monarch.backends.system import syscalls
from monarch.rdma import RDMABuffer, RDMATcpFallbackWarning
from monarch.runtime.transport.link import Link
from rdma.support import (
    MIB,
    PATIENCE_S,
    REAL_ROUTES,
    Remote,
    filled,
    noise,
    raw,
    read,
    status_bytes,
    tensor_of,
    values_in,
)


def on(*routes):
    return pytest.mark.parametrize("route", routes, indirect=True)


@contextlib.contextmanager
def holding_the_gil(owner, folder):
    entered, released = folder / "entered", folder / "released"
    os.mkfifo(entered)
    os.mkfifo(released)
    command = f"echo > '{entered}'; read line < '{released}'".encode()
    call = owner.actor.run.call_one(lambda _: ctypes.PyDLL(None).system(command))
    entered.read_text()
    try:
        yield
    finally:
        released.write_text("\n")
        call.get(PATIENCE_S)


@on("shm", "cma")
def test_transfers_finish_while_the_owner_holds_the_gil(owner, tmp_path):
    buffer = owner.lend(lambda: filled(3 * MIB))
    with holding_the_gil(owner, tmp_path):
        buffer.write_from(noise(3 * MIB), timeout=5).get()
        assert read(buffer) == noise(3 * MIB)


@on("tcp")
def test_a_read_that_timed_out_leaves_its_destination_alone(owner, tmp_path):
    buffer, destination = owner.lend(lambda: filled(3 * MIB, 1)), bytearray(3 * MIB)
    with holding_the_gil(owner, tmp_path), pytest.raises(TimeoutError, match="holder"):
        buffer.read_into(destination, timeout=0.05).get()
    assert values_in(read(buffer)) == {1}
    assert values_in(destination) == {0}


@on(*REAL_ROUTES)
def test_a_transfer_makes_no_second_copy(owner):
    size = 64 * MIB
    buffer, local = owner.lend(lambda: filled(size, 1)), filled(size)
    pids = [os.getpid(), owner.run(lambda _: os.getpid())]
    if buffer.backend == "shm":
        buffer.read_into(bytearray(1)).get()  # the mapping counts as resident, but is no copy
    for pid in pids:
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the peak
    before = [status_bytes("VmRSS", pid) for pid in pids]
    buffer.read_into(local).get()
    buffer.write_from(local).get()
    growth = [status_bytes("VmHWM", pid) - was for pid, was in zip(pids, before, strict=True)]
    assert max(growth) < size // 4
    assert local.min() == 1


@on("tcp")
def test_calls_pass_transfers(owner):
    buffer, local = owner.lend(lambda: filled(32 * MIB)), filled(32 * MIB)
    for transfer in buffer.read_into, buffer.write_from:
        futures = [transfer(local) for _ in range(12)]
        owner.run(lambda _: None)
        with pytest.raises(TimeoutError):
            futures[-1].get(0)
        futures[-1].get()


@on("tcp")
@pytest.mark.parametrize("direction", ["read", "write"])
def test_a_transfer_survives_resets(owner, direction):
    size = 24 * MIB
    expected, destination = noise(size), bytearray(size)
    if direction == "read":
        buffer = owner.lend(lambda: tensor_of(noise(size)))
    else:
        buffer = owner.lend(lambda: filled(size))
    per_chunk = "_advance" if direction == "read" else "_emit"
    original, resets = getattr(Link, per_chunk), []

    def resetting(link, *args):
        original(link, *args)
        resets.append(len(resets) % 7 == 3 and link.connection is not None)
        if resets[-1]:
            link.connection.reset()

    with mock.patch.object(Link, per_chunk, resetting):
        future = buffer.read_into(destination) if direction == "read" else buffer.write(expected)
        future.get(PATIENCE_S)
    assert any(resets)
    intact = (destination if direction == "read" else owner.bytes()) == expected
    assert intact


@on("shm")
@pytest.mark.parametrize("call", ["memfd_create", "posix_fallocate"])
def test_without_room_for_a_segment_another_route_is_taken(owner, call):
    def lend_without_room(data):
        with mock.patch.object(os, call, side_effect=OSError(errno.ENOSPC, "full"), create=True):
            return RDMABuffer(data)

    owner.lend(lambda: filled(1))
    buffer = owner.lend(lambda: filled(4, 1), lend_without_room)
    assert buffer.backend == "cma"
    buffer.write_from(b"ab").get()
    assert owner.bytes() == read(buffer) == b"ab\1\1"


@on("shm")
def test_a_procs_first_buffer_needs_no_segment_either(route):
    def lend_without_room(data):
        full = OSError(errno.ENOMEM, "full")
        with mock.patch.object(os, "memfd_create", side_effect=full, create=True):
            return RDMABuffer(data)

    procs = proc_mesh(gpus=1)
    assert read(Remote(procs).lend(lambda: bytearray(b"ab"), lend_without_room)) == b"ab"
    procs.stop().get()


@on("cma")
def test_where_direct_access_is_barred_sockets_serve_with_a_warning(route):
    procs = proc_mesh(gpus=1)
    buffer = Remote(procs).lend(lambda: bytearray(b"ab"))
    with mock.patch.object(syscalls, "cross_copy", side_effect=OSError(errno.EPERM, "barred")):
        with pytest.warns(RDMATcpFallbackWarning):
            assert read(buffer) == b"ab"
        assert buffer.backend == "tcp"
    procs.stop().get()


@on("shm")
def test_arrays_and_buffers_need_no_torch(route):
    procs = proc_mesh(gpus=1)
    owner, ours = Remote(procs), RDMABuffer(filled(4, 1))
    for make in lambda: bytearray(4), lambda: np.zeros(1, "f4"):
        buffer = owner.lend(make)
        owner.run(lambda holder: ours.read_into(holder.data).get())
        assert read(buffer) == raw(filled(4, 1))
    assert not owner.run(lambda _: "torch" in sys.modules)
    procs.stop().get()
