"""Large payloads, floods and long loops: memory stays within the stated limits."""

import asyncio
import itertools
import os
import time
import zlib

import pytest

from lifecycle.actors import PATIENCE_S, Sink, Worker, footprint
from lifecycle.support import enter, lost, until, values
from monarch import config
from monarch.actor import ActorError, Channel, QueueFullError

KIB, MIB = 2**10, 2**20


def test_pings_keep_flowing_during_a_large_echo(real_backend):
    procs = real_backend.proc_mesh(gpus=1)
    echoer, pinged = procs.spawn("echoer", Worker), procs.spawn("pinged", Worker).get()
    payload = os.urandom(MIB + 1) * 256

    def ping():
        """Gives both ends' CPU time, a clock which other load does not hurry."""
        return values(pinged.run, time.process_time)[0] + time.process_time()

    times_s, reply = [ping()], None
    echo = echoer.echo.call_one(payload)
    while reply is None:
        times_s.append(ping())
        try:
            reply = echo.get(0.001)
        except TimeoutError:
            pass
    assert zlib.crc32(reply) == zlib.crc32(payload)
    waits_s = [later - earlier for earlier, later in itertools.pairwise(times_s)]
    assert len(waits_s) >= 5
    assert max(waits_s) < 3


def test_a_message_past_the_cap_is_refused_with_both_sizes(backend):
    config.configure(max_message_bytes=1_000_000)
    actor = backend.proc_mesh(gpus=1).spawn("worker", Worker)
    sizes = r"(?s)(?=.*2,?000,?\d\d\d)(?=.*1,?000,?000)(?=.*max_message_bytes)"
    with pytest.raises(ValueError, match=sizes):
        actor.echo.call_one(bytes(2_000_000))
    with pytest.raises(ValueError, match=sizes):
        Channel.open()[0].send(bytes(2_000_000))
    with pytest.raises(ActorError, match=sizes):
        values(actor.run, bytes, 2_000_000)
    assert values(actor.echo, bytes(900_000)) == [bytes(900_000)]


async def flood(sink, size):
    """Sends until refused, and gives the number that were accepted."""
    for number in range(64 * MIB // size):
        try:
            sink.take.broadcast(number, bytes(size))
        except QueueFullError as error:
            assert "max_queued_bytes" in str(error)
            return number
        await asyncio.sleep(0.001)
    pytest.fail("the queue never filled")


@pytest.mark.parametrize("gpus", [1, 9], ids=["direct", "relayed"])
def test_an_async_flood_is_refused_and_nothing_accepted_is_dropped(backend, gpus):
    config.configure(max_queued_bytes="256KiB")
    sinks = backend.proc_mesh(gpus=gpus).spawn("sinks", Sink).get()
    _, gate = enter(sinks.slice(gpus=0).hold)
    accepted = asyncio.run(flood(sinks, 16 * KIB))
    assert accepted >= 15
    gate.send(None)
    assert values(sinks.taken) == [list(range(accepted))] * gpus


@pytest.mark.parametrize("size", [16 * KIB, MIB])
def test_a_sync_flood_waits_for_a_stalled_actor(backend, journal, size):
    limit = 16 * size
    config.configure(max_queued_bytes=limit)
    sink = backend.proc_mesh(gpus=1).spawn("sink", Sink)
    sender = backend.proc_mesh(gpus=1).spawn("sender", Worker).get()
    count = 16 + 128 * MIB // size // (1 if size == MIB else 4)

    def send_all():
        for number in range(count):
            sink.take.broadcast(number, bytes(size))
            journal.note(number)
        return sink.taken.call_one().get()

    _, gate = enter(sink.hold)
    sending = sender.run.call_one(send_all)
    until(lambda: len(journal.lines()) >= 15)
    with pytest.raises(TimeoutError):
        sending.get(0.5)
    sent = len(journal.lines())
    gate.send(None)
    assert sending.get(PATIENCE_S) == list(range(count))
    assert sent * size < 4 * limit + 16 * MIB  # the kernel's socket buffers hold some


def test_stop_gets_through_a_flood(backend):
    config.configure(max_queued_bytes="256KiB", stop_timeout="60s")
    sink = backend.proc_mesh(gpus=1, escalate=True).spawn("sink", Sink, 0.5).get()
    assert asyncio.run(flood(sink, 2 * KIB)) > 100
    sink.stop().get(PATIENCE_S)
    assert "stopped" in str(lost(sink.taken.call()))


def test_a_waiting_sender_is_released_when_the_receiver_dies(isolated_backend):
    config.configure(max_queued_bytes="256KiB")
    sink = isolated_backend.proc_mesh(gpus=1).spawn("sink", Sink)
    killer = isolated_backend.proc_mesh(gpus=1).spawn("killer", Worker)
    _, pid = enter(sink.hang)
    asyncio.run(flood(sink, 16 * KIB))
    killer.run.broadcast(lambda: os.kill(pid, 9))
    assert "SIGKILL" in str(lost(sink.taken.call()))


def use_a_port(procs, actor):
    port, receiver = Channel.open()
    actor.run.broadcast(port.send, "hello")
    receiver.recv().get()


LOOPS = {
    "calls": (500, lambda procs, actor: values(actor.bump)),
    "errors": (200, lambda procs, actor: actor.boom.call().exception()),
    "abandoned futures": (500, lambda procs, actor: actor.echo.call([[]])),
    "ports": (300, use_a_port),
    "abandoned ports": (300, lambda procs, actor: actor.run.call(Channel.open()[0].send, [])),
    # Each round outnumbers the 1,024 ended ids that a proc remembers.
    "actors": (1100, lambda procs, actor: procs.spawn("brief", Worker).stop().get()),
}


@pytest.mark.parametrize(("count", "step"), LOOPS.values(), ids=LOOPS)
@pytest.mark.long
def test_long_loops_level_off(real_backend, count, step):
    procs = real_backend.proc_mesh(gpus=1)
    actor = procs.spawn("worker", Worker)

    def run_round():
        for _ in range(count):
            step(procs, actor)
        return [*values(actor.run, footprint), footprint()]

    for before, after in zip(run_round(), run_round(), strict=True):
        objects, descriptors, threads = (b - a for a, b in zip(before, after, strict=True))
        assert objects < count / 2
        assert descriptors <= 2
        assert threads <= 2


def test_procs_that_end_leave_no_descriptors_or_threads(real_backend):
    def run_round():
        for _ in range(4):
            procs = real_backend.proc_mesh(gpus=1)
            lost(procs.spawn("worker", Worker).run.call(os._exit, 1))
            procs.stop().get()
        return footprint()[1:]

    for before, after in zip(run_round(), run_round(), strict=True):
        assert after - before <= 2


def test_a_reply_with_no_memory_to_land_in_fails_only_its_call(script):
    run = script("""
        import resource
        worker = proc_mesh(gpus=1).spawn("worker", Worker)
        worker.bump.call_one().get()
        in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (in_use + (150 << 20), -1))
        print(worker.run.call_one(bytes, 300 << 20).exception(PATIENCE_S))
        print(worker.bump.call_one().get(PATIENCE_S))
    """)
    code, out, _ = run.finish()
    assert code == 0
    assert "had no memory for a message of 314," in out
    assert out.endswith("\n2\n")
