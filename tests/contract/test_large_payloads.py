"""However a large payload travels, each receiver gets a private, writable value as of the send."""

import gc
import os
import resource
import time
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from lifecycle.support import until

from monarch.actor import Actor, endpoint
from monarch.backends.node import segments
from monarch.backends.system import cgroups
from monarch.runtime import ids
from monarch.runtime.transport.link import Link
from monarch.runtime.transport.peering import Peer

SIZE = 2 << 20


class Keeper(Actor):
    def __init__(self):
        self.kept = []

    @endpoint
    def keep(self, value):
        self.kept.append(value)

    @endpoint
    def run(self, function, *args):
        return function(self.kept, *args)


def filled(number):
    return np.full(SIZE, number, np.uint8)


def summary(kept):
    return [it if isinstance(it, str) else (int(it.min()), int(it.max())) for it in kept]


def scribble(kept):
    kept[0][::4096] = 99


def segments_mapped(kept=None):
    return Path("/proc/self/maps").read_text().count("memfd:monarch-payload")


@pytest.mark.parametrize("shape", [{"gpus": 2}, {"hosts": 2, "gpus": 2}, {"gpus": 9}])
def test_kept_values_outlast_later_sends_and_each_others_writes(backend, shape):
    mesh = backend.proc_mesh(**shape).spawn("keeper", Keeper)
    array = filled(0)
    for number in range(1, 5):
        array[:] = number
        mesh.keep.broadcast(array)
        array[:] = 0
        mesh.keep.broadcast(f"after {number}")
        if number == 2:
            mesh.run.call(len).get()
    mesh.flatten("rank").slice(rank=0).run.call_one(scribble).get()
    first, *others = mesh.run.call(summary).get().values()
    expected = [it for n in range(1, 5) for it in ((n, n), f"after {n}")]
    assert others == [expected] * len(others)
    assert first == [(1, 99), *expected[1:]]


def test_replies_bytes_and_many_middling_arrays(backend):
    mesh = backend.proc_mesh(gpus=1).spawn("keeper", Keeper)
    state = {f"layer{n}": np.full(50_001, n, np.int16) for n in range(40)}
    blob = os.urandom(SIZE + 1)
    replies = [mesh.run.call_one(lambda _, *both: both, state, blob).get() for _ in range(3)]
    for number, (arrays, data) in enumerate(replies):
        assert type(data) is bytes and data == blob
        assert all((arrays[name] == state[name]).all() for name in state)
        arrays["layer7"] += number + 1
    assert [int(arrays["layer7"][-1]) for arrays, _ in replies] == [8, 9, 10]


def test_a_casts_payload_crosses_to_each_host_once(isolated_backend):
    mesh = isolated_backend.proc_mesh(hosts=2, gpus=3).spawn("keeper", Keeper).get()
    home, chunked, emit = mesh._home, Counter(), Link._emit

    def count(link, frame):
        peer = link._deliver.__self__
        assert isinstance(peer, Peer)
        if peer.mailbox.id == home.id and isinstance(frame, tuple):
            chunked[ids.host_of(peer.id)] += len(frame.data)
        emit(link, frame)

    # With no segments here, the hosts are as if on other machines.
    with mock.patch.object(Link, "_emit", count), mock.patch.object(home.backend, "segments", None):
        mesh.keep.call(filled(5)).get()
    assert [size // SIZE for size in chunked.values()] == [1, 1]
    assert mesh.run.call(summary).get().values() == [[(5, 5)]] * 6


def test_one_segment_serves_a_whole_cast_and_the_next_and_is_then_given_back(
    real_backend, monkeypatch
):
    mesh = real_backend.proc_mesh(gpus=3).spawn("keeper", Keeper)
    pool = mesh._home.backend.segments
    for _ in range(3):
        mapped = mesh.run.call(lambda kept, array: segments_mapped(), filled(1)).get().values()
        assert mapped == [1, 1, 1]
        until(lambda: mesh.run.call(segments_mapped).get().values() == [0, 0, 0])
        until(lambda: all(it.lease() is None and it.renew() for it in pool._segments))
    assert len(pool._segments) == 1
    monkeypatch.setattr(segments, "IDLE_S", 0.0)
    until(lambda: not pool._segments)


def test_the_pool_is_bounded_while_receivers_keep_everything(real_backend):
    mesh = real_backend.proc_mesh(gpus=1).spawn("keeper", Keeper)
    count = segments.SEGMENTS_MAX + 5
    for number in range(count):
        mesh.keep.call_one(filled(number)).get()
    assert len(mesh._home.backend.segments._segments) <= segments.SEGMENTS_MAX
    assert mesh.run.call_one(summary).get() == [(n, n) for n in range(count)]


def test_a_scrap_that_is_kept_does_not_keep_its_segment(real_backend):
    mesh = real_backend.proc_mesh(gpus=1).spawn("keeper", Keeper)
    scrap = np.ones(20_000, np.uint8)
    mesh.run.call_one(lambda kept, _, it: kept.append(it), filled(1), scrap).get()
    until(lambda: mesh.run.call_one(segments_mapped).get() == 0)
    assert mesh.run.call_one(summary).get() == [(1, 1)]


def hold_in_a_fork(kept, path):
    if os.fork() == 0:
        while not path.exists():
            time.sleep(0.01)
        path.with_suffix(".draft").write_text(str(summary(kept)))
        path.with_suffix(".draft").rename(path.with_suffix(".seen"))
        os._exit(0)
    kept.clear()
    gc.collect()


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_a_fork_keeps_its_value_when_its_parent_lets_go(real_backend, tmp_path):
    mesh, go = real_backend.proc_mesh(gpus=1).spawn("keeper", Keeper), tmp_path / "go"
    mesh.keep.call_one(filled(1)).get()
    mesh.run.call_one(hold_in_a_fork, go).get()
    until(lambda: mesh.run.call_one(segments_mapped).get() == 0)
    mesh.keep.call_one(filled(2)).get()
    go.touch()
    until(go.with_suffix(".seen").exists)
    assert go.with_suffix(".seen").read_text() == "[(1, 1)]"


def use_up_descriptors(kept):
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))


@pytest.mark.parametrize("short_of", ["memory at the sender", "open files at the receiver"])
def test_the_socket_serves_when_something_is_short(real_backend, monkeypatch, short_of):
    mesh = real_backend.proc_mesh(gpus=1).spawn("keeper", Keeper)
    mesh.run.call_one(lambda _, array: None, filled(0)[:10]).get()
    if "memory" in short_of:
        monkeypatch.setattr(cgroups, "free_memory_bytes", lambda: SIZE)
    else:
        mesh.run.call_one(use_up_descriptors).get()
    mesh.keep.call_one(filled(3)).get()
    assert mesh.run.call_one(summary).get() == [(3, 3)]
    assert mesh.run.call_one(lambda _: len(segments._mappings)).get() == 0


def test_an_offer_that_was_given_up_cannot_be_taken_for_a_later_payload(real_backend):
    pool = real_backend.proc_mesh(gpus=1)._home.backend.segments
    stale = pool.copy_in([memoryview(filled(1))], [SIZE]).ticket
    fresh = pool.copy_in([memoryview(filled(2))], [SIZE])
    assert stale[:2] == fresh.ticket[:2]
    assert pool.open(stale, [SIZE], False) is None
    assert pool.open(fresh.ticket, [SIZE], False)[0][0] == 2
