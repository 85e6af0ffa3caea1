"""Dropping, dying, and giving memory back."""

import contextlib
import gc
import os
import pickle
import random
import re
import signal
import threading
from pathlib import Path

import pytest
import torch

from monarch.actor import SupervisionError, proc_mesh
from monarch.rdma import RDMABuffer
from rdma.support import (
    MIB,
    PATIENCE_S,
    REAL_ROUTES,
    Remote,
    descriptors,
    filled,
    read,
    soon,
    status_bytes,
    values_in,
)

on_real_routes = pytest.mark.parametrize("route", REAL_ROUTES, indirect=True)


@pytest.fixture
def without_collector(owner):
    """Or memory that a cycle holds would come back by luck."""
    owner.run(lambda _: gc.disable())
    yield
    owner.run(lambda _: gc.enable())


def assert_transfers_fail(buffer, error, match):
    local = bytearray(b"x" * buffer.size())
    for future in buffer.read_into(local), buffer.write_from(local):
        with pytest.raises(error, match=match):
            future.get(PATIENCE_S)
    assert values_in(local) == {ord("x")}


@pytest.mark.parametrize("dropper", ["this handle", "a copy", "the owner"])
def test_a_drop_ends_every_copy_of_the_handle(owner, dropper):
    buffer = owner.lend(lambda: filled(2 * MIB))
    read(buffer)
    if dropper == "the owner":
        owner.run(lambda holder: holder.buffer.drop().get())
    else:
        (pickle.loads(pickle.dumps(buffer)) if dropper == "a copy" else buffer).drop().get()
    successor = owner.run(lambda _: RDMABuffer(filled(2 * MIB)))
    assert_transfers_fail(buffer, RuntimeError, "dropped")
    assert values_in(owner.bytes()) == values_in(read(successor)) == {0}
    assert buffer.drop().get() is None


def test_buffers_of_one_tensor_are_dropped_separately(owner):
    first = owner.lend(lambda: filled(2))
    second = owner.run(lambda holder: RDMABuffer(holder.data))
    first.write_from(b"a").get()
    first.drop().get()
    second.write_from(b"b", 1).get()
    assert owner.bytes() == read(second) == b"ab"


def test_a_buffer_keeps_its_memory_alive(owner):
    buffer = owner.run(lambda _: RDMABuffer(filled(MIB, 1)))
    owner.lend(lambda: filled(MIB, 2))
    assert values_in(read(buffer)) == {1}


def test_a_drop_frees_memory_without_the_garbage_collector(owner, without_collector):
    def lend_and_drop(_):
        def resizable():
            with contextlib.suppress(BufferError):
                data.clear()
            return not data

        data = bytearray(8)
        RDMABuffer(data).drop().get()
        return soon(resizable)

    assert owner.run(lend_and_drop)


def test_no_write_lands_after_a_drop(route, owner):
    def drop_and_clear(holder):
        holder.buffer.drop().get()
        holder.data.zero_()

    def write_until_refused(buffer):
        with contextlib.suppress(RuntimeError):
            while True:
                buffer.write_from(source).get(PATIENCE_S)
                writing.set()

    source = b"\1" * (8 * MIB)
    for _ in range(3):
        buffer, writing = owner.lend(lambda: filled(8 * MIB)), threading.Event()
        writer = threading.Thread(target=write_until_refused, args=(buffer,), daemon=True)
        writer.start()
        assert writing.wait(PATIENCE_S)
        owner.run(drop_and_clear)
        writer.join(PATIENCE_S)
        assert not writer.is_alive()
        assert not owner.run(lambda holder: bool(holder.data.any()))


def test_a_buffer_ends_with_its_actor(procs, owner):
    other = Remote(procs)
    kept, ended = owner.lend(lambda: filled(4, 1)), other.lend(lambda: filled(4))
    read(ended)
    other.actor.stop().get()
    assert_transfers_fail(ended, SupervisionError, "holder")
    assert ended.drop().get() is None
    assert read(kept) == b"\1" * 4


def test_a_killed_owner_is_named_and_leaves_nothing_behind(route):
    def segments():
        return set(os.listdir("/dev/shm"))

    before, procs = segments(), proc_mesh(gpus=1)
    victim = Remote(procs)
    if route == "shm":
        victim.actor.run.call_one(lambda _: filled(1)).get()  # imports torch, however slowly
    buffer = victim.lend((lambda: filled(MIB)) if route == "shm" else lambda: bytearray(MIB))
    read(buffer)
    os.kill(pid := victim.run(lambda _: os.getpid()), signal.SIGKILL)
    with pytest.raises(SupervisionError):
        victim.bytes()
    assert_transfers_fail(buffer, SupervisionError, "holder")
    assert buffer.drop().get() is None
    procs.stop().get()
    ours = f"monarch|torch_({pid}|{os.getpid()})_"  # other programs' torch uses the folder too
    assert [name for name in segments() - before if re.search(ours, name)] == []


@on_real_routes
def test_memory_and_descriptors_return_to_their_baseline(owner, without_collector):
    def lend(size, value):
        return owner.run(lambda _: RDMABuffer(torch.full((size,), value, dtype=torch.uint8)))

    def mapped_segments():
        return Path("/proc/self/maps").read_text().count("memfd:monarch-tensor")

    pid, sizes = owner.run(lambda _: os.getpid()), random.Random(0)
    read(first := lend(MIB, 0))
    owner.run(lambda _, buffer: buffer.drop().get(), first)  # opens its link to itself
    ours, theirs, mapped = descriptors(), descriptors(pid), mapped_segments()
    resident = status_bytes("VmRSS", pid)
    for value in range(200):
        buffer = lend(sizes.randrange(1, MIB), value)
        assert read(buffer).count(value) == buffer.size()
        if value % 2:
            buffer.drop()
        else:
            owner.actor.run.broadcast(lambda _, buffer: buffer.drop() and None, buffer)
    assert soon(lambda: descriptors(pid) <= theirs)
    assert soon(lambda: status_bytes("VmRSS", pid) < resident + 16 * MIB)
    assert soon(lambda: descriptors() <= ours and mapped_segments() <= mapped)
