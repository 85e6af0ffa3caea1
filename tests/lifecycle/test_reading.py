"""A proc's waiting threads read its sockets. It must go on hearing whatever they then do."""

import asyncio
import contextlib
import os
import signal
import threading
import time

from lifecycle.actors import PATIENCE_S, Worker
from monarch.actor import Actor, context, endpoint, this_proc

released = threading.Event()


def release():
    released.set()


class Chatty(Actor):
    @endpoint
    async def echo(self, value):
        return value

    @endpoint
    async def chat_then_block(self, peer):
        """It blocks its loop at a moment when that holds the sockets."""
        readers = context().actor_instance.proc._home.backend.io.readers
        while readers.holder is not asyncio.get_running_loop():
            await peer.echo.call_one(1)
        this_proc().spawn("releaser", Worker).run.broadcast(release)
        return released.wait(PATIENCE_S)


def test_the_io_thread_takes_over_from_a_loop_that_blocks(real_backend):
    mesh = real_backend.proc_mesh(gpus=2).spawn("chatty", Chatty)
    assert mesh.slice(gpus=0).chat_then_block.call_one(mesh.slice(gpus=1)).get(2 * PATIENCE_S)


def count_from_threads(peer, threads, calls):
    def count():
        seen.extend(peer.bump.call_one().get(PATIENCE_S) for _ in range(calls))

    seen, started = [], [threading.Thread(target=count) for _ in range(threads)]
    for thread in started:
        thread.start()
    for thread in started:
        thread.join()
    return sorted(seen)


def test_threads_that_take_turns_to_read_each_get_their_replies(real_backend):
    mesh = real_backend.proc_mesh(gpus=2).spawn("workers", Worker)
    seen = mesh.slice(gpus=0).run.call_one(count_from_threads, mesh.slice(gpus=1), 4, 200)
    assert seen.get(PATIENCE_S) == list(range(1, 801))


def call_through_interrupts(peer, count):
    def interrupt():
        while not done.is_set():
            if armed.acquire(timeout=0.01):
                time.sleep(0.0002)
                os.kill(os.getpid(), signal.SIGINT)

    done, armed, answers = threading.Event(), threading.Semaphore(0), []
    threading.Thread(target=interrupt, daemon=True).start()
    for _ in range(count):
        futures = [peer.bump.call_one() for _ in range(20)]
        with contextlib.suppress(KeyboardInterrupt):
            armed.release()
            peer.run.call_one(time.sleep, 0.001).get()
            time.sleep(PATIENCE_S)
        answers += [future.get(PATIENCE_S) for future in futures]
    done.set()
    return answers


def test_an_interrupt_of_a_thread_that_is_reading_loses_no_message(real_backend):
    mesh = real_backend.proc_mesh(gpus=2).spawn("workers", Worker)
    answers = mesh.slice(gpus=0).run.call_one(call_through_interrupts, mesh.slice(gpus=1), 30)
    assert answers.get(PATIENCE_S) == list(range(1, 601))
