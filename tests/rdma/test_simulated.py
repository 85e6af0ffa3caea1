"""Virtual time, and faults in mid-transfer. A chunk is 1 MiB, and takes a second between hosts."""

import contextlib
import time

import pytest

from monarch.actor import SupervisionError, proc_mesh, this_host
from monarch.rdma import RDMABuffer
from monarch.sim import Disconnect, Network, Simulation
from rdma.support import MIB, Remote, filled, noise, read, values_in

SIZE = 16 * MIB


@pytest.fixture
def sim():
    with Simulation(network=Network(bandwidth=(4 * MIB, MIB)), max_time=3600) as sim:
        yield sim


@pytest.fixture
def far(sim):
    return Remote(proc_mesh(gpus=1))


def test_a_transfer_takes_time_by_size_and_link(sim, far):
    near = Remote(this_host().spawn_procs(per_host={"gpus": 1}))
    for owner, mib_per_s in (near, 4), (far, 1):
        buffer = owner.lend(lambda: bytearray(SIZE))
        for mib in 2, 8:
            for transfer in buffer.read_into, buffer.write_from:
                start = sim.now
                transfer(bytearray(mib * MIB), 0).get()
                assert sim.now - start == pytest.approx(mib / mib_per_s, rel=0.05)


def test_a_busy_owner_serves_transfers(sim, far):
    buffer = far.lend(lambda: bytearray(b"ab"))
    far.actor.run.broadcast(lambda _: time.sleep(100))
    sim.sleep(1)
    assert read(buffer) == b"ab"
    assert sim.now < 10


def test_a_call_passes_a_transfer(sim, far):
    buffer = far.lend(lambda: bytearray(SIZE))
    for transfer in buffer.read_into, buffer.write_from:
        start, future = sim.now, transfer(bytearray(SIZE))
        sim.sleep(1)
        far.run(lambda _: None)
        assert sim.now - start < 10
        future.get()


def test_the_owners_crash_fails_a_read_part_way(sim, far):
    destination = bytearray(SIZE)
    future = far.lend(lambda: b"\1" * SIZE).read_into(destination)
    sim.sleep(2.5)
    sim.kill(far.procs)
    with pytest.raises(SupervisionError, match="holder"):
        future.get()
    arrived = destination.count(1)
    sim.sleep(60)
    assert 0 < arrived == destination.count(1) < SIZE


def test_a_writers_crash_leaves_a_partial_write_and_a_usable_buffer(sim, far):
    data = bytearray(SIZE)
    buffer = RDMABuffer(data)
    far.actor.run.broadcast(lambda _: buffer.write_from(b"\1" * SIZE).get())
    sim.sleep(2.5)
    sim.kill(far.procs)
    sim.sleep(60)
    written = data.count(1)
    assert 0 < written == data.index(0) < SIZE
    assert read(buffer).count(1) == written
    buffer.drop().get()


@pytest.mark.parametrize(("timeout", "error"), [(5, TimeoutError), (None, SupervisionError)])
def test_a_partition_fails_transfers_under_way(sim, timeout, error):
    data = bytearray(SIZE)
    owner = Remote(proc_mesh(gpus=1))
    buffer = owner.lend(lambda: bytearray(SIZE))
    futures = [buffer.write_from(b"\1" * SIZE, timeout=timeout), buffer.read_into(data, 0, timeout)]
    sim.sleep(2.5)
    sim.partition(owner.procs)
    for future in futures:
        with pytest.raises(error, match="holder"):
            future.get()


@pytest.mark.parametrize("fault", ["disconnect", "short partition"])
def test_a_transfer_outlasts_a_passing_fault(sim, far, fault):
    buffer, source, back = far.lend(lambda: bytearray(SIZE)), noise(SIZE), bytearray(SIZE)
    for transfer, local in (buffer.write_from, source), (buffer.read_into, back):
        future = transfer(local)
        sim.sleep(2.5)
        if fault == "disconnect":
            sim.inject(Disconnect({}))
        else:
            sim.partition(far.procs)
            sim.sleep(5)
            sim.heal()
        future.get()
    intact = far.bytes() == back == source
    assert intact
    assert len(sim.fired) == 2


def test_a_read_that_timed_out_stops_filling_its_destination(sim, far):
    destination = bytearray(SIZE)
    with pytest.raises(TimeoutError):
        far.lend(lambda: b"\1" * SIZE).read_into(destination, timeout=2.5).get()
    sim.sleep(60)
    assert destination.count(1) == 2 * MIB


def test_a_write_that_timed_out_stops_reading_its_source(sim, far):
    source = filled(SIZE, 1)
    with pytest.raises(TimeoutError):
        far.lend(lambda: bytearray(SIZE)).write_from(source, timeout=2.5).get()
    source.fill_(2)
    sim.sleep(60)
    assert far.run(lambda holder: values_in(holder.data)) <= {0, 1}


def test_a_drop_stops_a_write_part_way(sim, far):
    future = far.lend(lambda: bytearray(SIZE)).write_from(b"\1" * SIZE)
    sim.sleep(2.5)
    written = far.run(lambda holder: holder.buffer.drop().get() or holder.data.count(1))
    with pytest.raises(RuntimeError, match="dropped"):
        future.get()
    assert 0 < written == far.run(lambda holder: holder.data.count(1)) < SIZE


def test_a_read_never_sees_what_is_stored_after_a_drop(sim, far):
    data = filled(SIZE, 1)
    buffer = RDMABuffer(data)
    call = far.actor.run.call_one(lambda _: values_in(read_unless_dropped(buffer)))
    sim.sleep(2.5)
    buffer.drop().get()
    data.fill_(2)
    assert call.get() <= {1}


def read_unless_dropped(buffer):
    with contextlib.suppress(RuntimeError):
        return read(buffer)
    return b""


@pytest.mark.parametrize("end", ["lent", "source", "destination"])
def test_a_tensors_memory_is_not_freed_under_a_transfer(sim, far, end):
    tensor = filled(SIZE, 1)
    if end == "lent":
        buffer = RDMABuffer(tensor)
        future = far.actor.run.call_one(lambda _: buffer.write_from(bytes(SIZE)).get())
    else:
        buffer = far.lend(lambda: bytearray(SIZE))
        future = (buffer.write_from if end == "source" else buffer.read_into)(tensor)
    sim.sleep(2.5)
    # To resize it for real would, where this fails, corrupt the heap of the test run.
    resizable = tensor.untyped_storage().resizable()
    future.get()
    assert not resizable
